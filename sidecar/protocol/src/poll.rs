//! Sources that are read again and again, and not followed in the WAL.
//!
//! Each read is a [`crate::scan`] with a copier of its own, which leaves when that is over.

pub use bq_cdc_spec::Capture;
pub use bq_cdc_spec::placement::Polling;
use serde::{Deserialize, Serialize};

use crate::TableId;
use crate::position::Lsn;

/// Stands for NULL among a cursor's values.
pub const NO_CURSOR: i64 = i64::MIN;

/// Whether a read from this bound on has to send a row with this cursor.
pub fn is_due(cursor: i64, from: Option<i64>) -> bool {
    cursor == NO_CURSOR || Some(cursor) >= from
}

/// What a cursor's values are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scale {
    /// Microseconds since 2000.
    Time,
    Number,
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
    /// Asks instead for an empty answer once they have every commit before this, and Postgres has their state.
    pub until: Option<Lsn>,
}
