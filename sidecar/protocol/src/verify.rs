//! The conversations of `bq_cdc.verify` and `bq_cdc.preview`.
//!
//! The user's session sends a [`Request`], then carries out each [`Order`] until one ends the
//! conversation. It keeps the time, and hangs up when that is over.

use serde::{Deserialize, Serialize};

use crate::TableId;
use crate::message::Problem;
use crate::position::Snapshot;
use crate::schema::Schema;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub table: TableId,
    /// How many rows to show. `None` asks for a comparison.
    pub preview: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Take a snapshot in place of any earlier one. Answered by [`FromSource::Began`].
    Begin,
    /// Answered by any number of [`FromSource::Rows`], then [`FromSource::Scanned`].
    Scan,
    /// What the sidecar is waiting for, and what to do if that takes too long.
    Waiting(Problem),
    /// A row of a preview, in JSON.
    Row(String),
    /// The end. A preview has no verdict.
    Done(Option<Verdict>),
    Failed(Problem),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromSource {
    Began(Box<Began>),
    /// The payload is [`crate::rows`] entries: inserts in the schema of [`Began`].
    Rows,
    Scanned,
    /// The snapshot's rows cannot be read any more, for the reason given.
    Void(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Began {
    pub snapshot: Snapshot,
    pub schema: Schema,
    /// OIDs of the relations that hold the rows, in order.
    pub leaves: Vec<u32>,
    pub blocks: u64,
    /// The sidecar may not have heard of the last call of `bq_cdc.resync` yet.
    pub resyncs: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub matches: bool,
    pub source_rows: i64,
    pub bigquery_rows: i64,
    pub set_aside: u64,
    /// `None` if they are too many to count.
    pub differing_rows: Option<u64>,
    /// A JSON array.
    pub differing_keys: String,
}
