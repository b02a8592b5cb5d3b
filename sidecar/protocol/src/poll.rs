//! Sources that are read again and again, and not followed in the WAL.
//!
//! Each read has a copier of its own. That opens with [`FromReader::Described`], is told what to
//! [`Read`], sends the rows and leaves.

pub use bq_cdc_spec::Capture;
pub use bq_cdc_spec::placement::Polling;
use serde::{Deserialize, Serialize};

use crate::TableId;
use crate::message::Problem;
use crate::position::Lsn;
use crate::schema::{RelationInfo, Schema};

/// Stands for NULL among a cursor's values.
pub const NO_CURSOR: i64 = i64::MIN;

/// What a cursor's values are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scale {
    /// Microseconds since 2000.
    Time,
    Number,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// Its key is empty if a `full` source has none.
    pub schema: Schema,
    pub makeup: RelationInfo,
    /// A digest of what else can change the rows while their cursor stands still, such as a view's query.
    pub definition: String,
    /// `None` for `full`.
    pub scale: Option<Scale>,
    /// The read sees all that was committed before this time, in microseconds since 2000.
    pub time: i64,
    pub wal_end: Lsn,
    /// `bq_cdc.max_copy_stall`.
    pub max_stall_s: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Read {
    /// Only rows whose cursor is at least this, or NULL.
    pub from: Option<i64>,
    /// BigQuery has earlier rows, so one that fails the row filter is sent as a delete.
    pub is_increment: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromReader {
    Described(Box<Description>),
    /// The payload is [`crate::rows`] entries: inserts and deletes, whose ordinal is their cursor.
    Rows,
    /// `None` if no row had a cursor that can be gone on from.
    Done(Option<Mark>),
    /// Someone holds a conflicting lock.
    Busy,
    /// The source had more rows, both before and after, than it gave.
    Short,
    Failed(Problem),
}

/// The highest cursor of a read, and a time by which the source had given it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub cursor: i64,
    pub time: i64,
}

/// All that a user's session says: these tables need a read that begins at `since` or later.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demand {
    pub tables: Vec<TableId>,
    pub since: i64,
}
