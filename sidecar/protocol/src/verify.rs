//! The conversations of `bq_cdc.verify` and `bq_cdc.preview`.
//!
//! The user's session sends a [`Request`], then carries out each [`Order`] until one ends the
//! conversation. It keeps the time, and hangs up when that is over.

use serde::{Deserialize, Serialize};

use crate::TableId;
use crate::message::Problem;
use crate::scan;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub table: TableId,
    /// How many rows to show. `None` asks for a comparison.
    pub preview: Option<u32>,
    /// What differs is to be mended.
    pub repair: bool,
    /// The session hangs up by then, and no query need run longer.
    pub timeout_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Answered as a copier would.
    Scan(scan::Order),
    /// What the sidecar is waiting for, and what to do if that takes too long.
    Waiting(Problem),
    /// A row of a preview, in JSON.
    Row(String),
    /// The end. A preview has no verdict.
    Done(Option<Verdict>),
    Failed(Problem),
}

/// A repair is for so many keys at most, since they are stored with the table's state.
pub const MAX_REPAIRED_KEYS: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    /// The session has to ask for a new copy.
    Copy,
    /// The session has to write these hashes of keys to the WAL, for a [`crate::rows::Note::Differing`].
    Rows(Vec<u64>),
    /// The polled table's next read is one.
    Reconciliation,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub matches: bool,
    /// Set if that was asked for, and some of the differences can be mended.
    pub remedy: Option<Remedy>,
    pub source_rows: i64,
    pub bigquery_rows: i64,
    pub set_aside: u64,
    /// `None` if they are too many to count.
    pub differing_rows: Option<u64>,
    /// A JSON array.
    pub differing_keys: String,
}
