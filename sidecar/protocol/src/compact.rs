//! The conversation of `bq_cdc.compact`: one [`Request`], then a [`Reply`] for each table as it ends.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::TableId;
use crate::message::Problem;
use crate::position::Lsn;

/// How often the sidecar shows that it is still there.
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// Safe to repeat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub tables: Vec<TableId>,
    /// The caller has seen the configuration of this epoch, and the commits before `until`.
    pub epoch: u64,
    pub until: Lsn,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Working,
    Ended(TableId, Outcome),
}

/// A row of the function's result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub verdict: Verdict,
    /// Inserted, updated and deleted. BigQuery does not count those of a table that is made anew.
    pub rows: Option<u64>,
    pub problem: Option<Problem>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Compacted,
    Unchanged,
    /// The base table has all that the history has, but that lacks some of the caller's commits.
    Partial,
    Failed,
}

impl From<Problem> for Outcome {
    fn from(problem: Problem) -> Self {
        Self { verdict: Verdict::Failed, rows: None, problem: Some(problem) }
    }
}
