//! What the user has asked for, as `bq_cdc._config` gives it.

pub use bq_cdc_spec::placement::{Partition, Placement};
pub use bq_cdc_spec::{Granularity, WriteMode};
use serde::{Deserialize, Serialize};

use crate::TableId;
use crate::erasure::Erasure;
use crate::poll::Polling;
use crate::position::Lsn;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intent {
    /// Holds every request that was committed before the database's epoch reached this value.
    pub epoch: u64,
    pub tables: Vec<TableIntent>,
    /// Oldest first.
    pub errands: Vec<Errand>,
    /// Likewise.
    pub erasures: Vec<Erasure>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Destination {
    pub project: String,
    pub dataset: String,
    pub location: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableIntent {
    pub id: TableId,
    pub write_mode: WriteMode,
    pub bq_name: String,
    /// Identifies the source table in the labels of its BigQuery tables.
    pub source: String,
    /// A mirror keeps the rows of partitions that leave the table.
    pub keep_detached: bool,
    pub paused: bool,
    /// Raised by each request for a new copy.
    pub resyncs: i64,
    /// Where `bq_cdc.resync` was last called. The user gives up the commits before it that cannot be sent.
    pub resynced_at: Lsn,
    pub placement: Placement,
    /// Set for a source that is read again and again, and not followed in the WAL.
    pub polling: Option<Polling>,
    pub compact_every_s: Option<u64>,
    pub retain_s: Option<u64>,
    /// Set, to where it was written, for a table that has been removed or moved. It gets only the commits before that.
    pub departure: Option<Destination>,
    pub is_dropped: bool,
    /// The last generation of a history that was removed from its place with all its changes, and until when that knows
    /// its source, in microseconds since 2000. One whose data was deleted has no generation.
    pub ending: Option<(Option<u64>, i64)>,
    /// For a table that has no state yet, its source's row of `bq_cdc.protections`.
    pub protections: Option<String>,
}

impl TableIntent {
    /// Whether a copier could read it.
    pub fn has_source(&self) -> bool {
        !self.is_dropped && self.departure.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrandKind {
    /// Deletes those that are this server's.
    Delete,
    /// Takes over those of this source.
    Claim,
    /// Takes over those of any source of another server.
    Adopt,
}

/// Something to do once to all the objects that a table has, or had, under one name in BigQuery.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Errand {
    pub id: TableId,
    pub kind: ErrandKind,
    pub write_mode: WriteMode,
    pub bq_name: String,
    pub source: String,
    pub project: String,
    pub dataset: String,
}

impl Errand {
    pub fn is_about(&self, project: &str, dataset: &str, bq_name: &str) -> bool {
        self.project == project && self.dataset == dataset && self.bq_name == bq_name
    }
}
