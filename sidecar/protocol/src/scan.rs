//! The one conversation in which a table's rows are read, for a copy, a poll and `bq_cdc.verify`.
//!
//! The sidecar gives each [`Order`], and a copier or a user's session answers. It first has the table
//! described under a snapshot, and then has one [`Scope`] after another read.

use serde::{Deserialize, Serialize};

use crate::message::Problem;
use crate::poll::{Mark, Scale};
use crate::position::{Ctid, Lsn, Snapshot};
use crate::schema::{Leaf, RelationInfo, Schema};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Take a snapshot in place of any earlier one. Answered by [`Answer::Began`].
    Begin(Predecessor),
    /// Answered by any number of [`Answer::Rows`], then [`Answer::Done`].
    Read(Scope),
    /// Other copiers are making progress: keep the snapshot.
    Stay,
    Leave,
}

/// Of the generation that a copy replaces, if there is one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Predecessor {
    /// Its [`RelationInfo::type_fingerprints`].
    pub fingerprints: Vec<(u32, u32)>,
    /// One of those has changed since, though it may have been changed back.
    pub have_changed: bool,
    /// It ended at a [`crate::rows::Note::Unidentified`], so there is no copy until that cannot recur.
    pub lacked_identity: bool,
    /// Its copy ended with [`SNAPSHOT_TOO_OLD`], as the next would.
    pub outlived_snapshot: bool,
}

/// The reason of an [`Answer::Void`].
pub const SNAPSHOT_TOO_OLD: &str = "Its snapshot outlived old_snapshot_threshold.";

/// Which rows to read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    Everything,
    /// Those of one partition after `after` and before block `end`; under fresh snapshots if `under` is `None`.
    Blocks {
        generation: u64,
        leaf: Leaf,
        after: Ctid,
        end: u32,
        under: Option<Export>,
    },
    /// Those whose cursor is at least `from`, or NULL; all if there is no bound yet. BigQuery has earlier
    /// rows, so one that fails the row filter is sent as a delete.
    Since {
        from: Option<i64>,
        /// Also the other rows that pass the filter, to be compared.
        with_earlier: bool,
    },
}

/// A snapshot that a copier keeps alive for the others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    pub name: String,
    /// Names recur after a restart, so an imported snapshot is compared with this.
    pub snapshot: Snapshot,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Began(Box<Began>),
    /// The payload is [`crate::rows`] entries. Their ordinal is their [`Ctid`], or their cursor in a polled source.
    Rows,
    Done(Reached),
    /// Another transaction is in the way; ask again. It is named once that has lasted.
    Busy(Option<Problem>),
    /// The snapshot's rows cannot be read any more, for the reason given.
    Void(String),
    /// The table cannot be read until someone acts.
    Failed(Problem),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Began {
    /// Of a polled source, only its time and the end of the WAL are known.
    pub snapshot: Snapshot,
    /// Set for a copy of `append_only`, which is read under this one snapshot.
    pub export: Option<String>,
    pub schema: Schema,
    pub relation_info: RelationInfo,
    /// Empty for a polled source.
    pub leaves: Vec<Leaf>,
    /// `bq_cdc.copy_range_size`.
    pub range_blocks: u32,
    /// The sidecar may not have heard of the last call of `bq_cdc.resync` yet.
    pub resyncs: i64,
    /// Set for a poll.
    pub polled: Option<Polled>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Polled {
    /// A digest of what else can change the rows while their cursor stands still, such as a view's query.
    pub definition: String,
    /// The same for all that it is made of, such as partitions and further views. A change there may alter no row.
    pub parts: String,
    /// `None` for `full`.
    pub scale: Option<Scale>,
    /// `bq_cdc.max_copy_stall`.
    pub max_stall_s: u64,
}

/// Where a read has ended. Each scope fills in what it knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reached {
    /// No row sent is newer than this.
    pub end_lsn: Lsn,
    /// `None` if no row had a cursor that can be gone on from.
    pub highest: Option<Mark>,
}
