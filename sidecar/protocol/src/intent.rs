//! What the user has asked for, as `bq_cdc._config` gives it.

use serde::{Deserialize, Serialize};

use crate::TableId;
use crate::poll::Polling;
use crate::position::Lsn;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intent {
    /// Holds every request that was committed before the database's epoch reached this value.
    pub epoch: u64,
    pub tables: Vec<TableIntent>,
    pub removals: Vec<Removal>,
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
    #[serde(default)]
    pub placement: Placement,
    /// Set for a source that is read again and again, and not followed in the WAL.
    #[serde(default)]
    pub polling: Option<Polling>,
    #[serde(default)]
    pub compact_every_s: Option<u64>,
}

/// Where a table lies in BigQuery, and how. For a history, all but `dataset` is about its compacted table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Placement {
    /// In place of the destination's.
    pub dataset: Option<String>,
    pub partition: Option<Partition>,
    /// By attnum. If empty, as much of the key as BigQuery allows.
    pub cluster: Vec<i16>,
    pub max_staleness_s: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    pub attnum: i16,
    pub granularity: Granularity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Granularity {
    Hour,
    Day,
    Month,
    Year,
}

/// A removed table whose objects in BigQuery are to be deleted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removal {
    pub id: TableId,
    pub write_mode: WriteMode,
    pub bq_name: String,
    pub source: String,
    pub dataset: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WriteMode {
    CurrentState,
    AppendOnly,
}

impl WriteMode {
    pub fn name(self) -> &'static str {
        match self {
            WriteMode::CurrentState => "current_state",
            WriteMode::AppendOnly => "append_only",
        }
    }
}
