//! The workers' conversations on the socket. Every conversation opens with a [`Hello`] from Postgres.
//!
//! A *session* is one connection of a database's recorder. The decoder and the copiers join it by
//! its token, and everything that the sidecar knows of the database ends with it.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::TableId;
use crate::erasure::Confirmation;
use crate::intent::{Destination, Intent};
use crate::position::{Lsn, Moment, Position};
use crate::schema::Schema;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub session: u64,
    pub role: Role,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// Then [`FromRecorder`] and [`Report`].
    Recorder(Box<Start>),
    /// Then [`FromDecoder`], for the commits from `start` on.
    Decoder { start: Lsn },
    /// A second decoder, for the tables that are behind. It is told a [`Replay`], and then sends
    /// [`FromDecoder`] until the sidecar hangs up.
    Replayer,
    /// Then the messages of [`crate::scan`]. `export` names the snapshot that this copier keeps alive.
    Copier { table: TableId, export: Option<String> },
    /// A user's session, with the messages of [`crate::check`]. It needs no session of the recorder.
    Check,
    /// A user's session, with the messages of [`crate::verify`].
    Verify,
    /// A user's session, with the messages of [`crate::compact`].
    Compact,
    /// A user's session, with the messages of [`crate::poll`].
    Poll,
    /// Then the messages of [`crate::events`]. It needs no session of the recorder.
    Subscriber,
}

/// A fault, in words for the person on call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub message: String,
    pub hint: String,
}

impl Problem {
    pub fn new(message: impl fmt::Display, hint: impl Into<String>) -> Self {
        Self { message: message.to_string(), hint: hint.into() }
    }
}

/// What the sidecar needs to take up a database's work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub database: String,
    pub destination: Option<Destination>,
    /// Counts the slots that this database has had. Positions of different slots cannot be compared.
    pub slot_incarnation: Option<i64>,
    /// Everything before this is delivered and recorded.
    pub confirmed: Lsn,
    /// Where the WAL ended when the server last started.
    pub booted: Lsn,
    /// Names the timeline and the standbys that may take over without a new copy. Empty if none may.
    pub standby_set: String,
    /// Names this server in the labels of the objects that it owns. Empty for one that release 0.1.0 set up.
    pub owner: String,
    /// The same wherever an OID means the same partition.
    pub catalog: String,
    pub intent: Intent,
    pub stored: Vec<StoredTable>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredTable {
    pub id: TableId,
    /// The sidecar's own JSON document.
    pub state: Option<String>,
    pub lanes: Vec<LaneState>,
}

/// How far an ordered sequence of rows has got into BigQuery: one row of `bq_cdc.lanes`.
///
/// Every row up to `watermark` is there, and so are the `skip` rows after it. Whatever `stream`
/// holds from `next_offset` on comes after those.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneState {
    pub lane: i64,
    /// How many lanes share the rows that this one has a part of.
    pub width: u16,
    /// The committed stream; `None` before the first append, and for `current_state`.
    pub stream_name: Option<String>,
    pub next_offset: u64,
    pub watermark: Option<Position>,
    pub skip: u64,
    /// Nothing was unanswered when the writer stopped, so the stream ends at `next_offset`.
    pub settled: bool,
    /// The lane's copy range is complete.
    pub done: bool,
    /// Summed over the lanes that share the rows: how many they have passed.
    pub row_count: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromRecorder {
    Intent(Intent),
    /// The last report is committed.
    Stored,
    /// The slot retains too much: tables that hold it below this position must give up their place.
    Evict(Lsn),
    Standing(Standing),
    /// A user is waiting for progress to be stored.
    Hurry,
    Moment(Moment),
}

/// What `bq_cdc.status` says, for the sidecar's metrics. The amounts are unknown without a slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub lag: Option<Duration>,
    pub lag_bytes: Option<u64>,
    pub retained_wal: Option<u64>,
    /// A worker fails or hangs.
    pub has_problem: bool,
}

/// State to store in one transaction. The sidecar sends the next only after [`FromRecorder::Stored`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// With this report stored, no commit before this position is needed again.
    pub delivered: Lsn,
    /// BigQuery has rows that this server never wrote: it is a disk snapshot, restored or cloned.
    pub forked: bool,
    pub tables: Vec<TableReport>,
    /// How many copiers each table could keep busy, for the tables that want any.
    pub copiers: Vec<(TableId, usize)>,
    /// Some table waits for a replayer.
    pub wants_replayer: bool,
    /// The [`Intent::errands`] that are done.
    pub done: Vec<TableId>,
    /// The tables with a [`TableIntent::departure`] that have nothing more to deliver.
    pub departed: Vec<TableId>,
    /// What `_bq_cdc_sync` now has as these tables' `synced_through`. It takes no commit.
    pub synced: Vec<(TableId, Option<i64>)>,
    /// Those that belong to no table.
    pub events: Vec<Event>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableReport {
    pub id: TableId,
    pub state: Option<String>,
    pub status: Option<TableStatus>,
    pub lanes: Vec<LaneState>,
    pub retired_lanes: Vec<i64>,
    pub flagged: Vec<Flagged>,
    pub events: Vec<Event>,
    pub erased: Vec<Confirmation>,
    /// Since the last report.
    pub totals: Totals,
}

impl TableReport {
    /// Whether this may have made the table ready.
    pub fn is_turn(&self) -> bool {
        self.state.is_some() || self.status.as_ref().is_some_and(|status| status.phase == Phase::Streaming)
    }
}

/// What BigQuery has acknowledged. The counts are of the source's changes, without copied rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub inserts: u64,
    pub updates: u64,
    pub deletes: u64,
    pub truncates: u64,
    /// Of all rows as they were sent, before any compression.
    pub bytes: u64,
    /// The newest commit with a row among them, and its time in microseconds since 2000.
    pub last_commit: Option<(Lsn, i64)>,
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.inserts += other.inserts;
        self.updates += other.updates;
        self.deletes += other.deletes;
        self.truncates += other.truncates;
        self.bytes += other.bytes;
        self.last_commit = self.last_commit.max(other.last_commit);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableStatus {
    pub phase: Phase,
    pub problem: Option<Problem>,
    pub copied_rows: u64,
    /// The share of the copy's blocks that is in BigQuery, from 0 to 1.
    pub copied_share: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Pending,
    Copying,
    Streaming,
}

/// Further values that BigQuery could not take as they were.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flagged {
    /// Empty if the whole row is meant.
    pub column_name: String,
    pub reason: String,
    pub count: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub event: String,
    pub detail: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromDecoder {
    Following {
        /// From here on, changes of exactly these tables are sent.
        tables: Vec<TableId>,
        /// The last changes of these have been sent.
        departed: Vec<TableId>,
    },
    /// The payload is the segments' [`crate::rows`] entries, end to end.
    Changes {
        /// With this frame, every commit before this position has been sent.
        decoded: Lsn,
        /// The [`Intent::epoch`] that the sidecar must know before it acts on these rows.
        epoch: u64,
        segments: Vec<Segment>,
    },
    /// The lock that stopped this table has ended, so a replay is worth trying now.
    Unblocked(TableId),
}

/// One table's entries in a frame.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    pub table: TableId,
    pub bytes: u32,
    pub rows: u32,
    pub last_commit: Lsn,
    /// The last among the entries, so that a table can join the stream after this segment.
    pub schema: Option<Schema>,
}

/// Send the commits of these tables from `start` on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replay {
    pub start: Lsn,
    pub tables: Vec<TableId>,
}
