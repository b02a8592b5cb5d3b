//! The conversation of `bq_cdc.check`: a [`Request`], then the sidecar's version as a `String`,
//! then a list of [`Finding`]s.

use serde::{Deserialize, Serialize};

use crate::intent::{Destination, WriteMode};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub destination: Option<Destination>,
    /// Those that single tables go to, beside the destination's.
    pub other_datasets: Vec<String>,
    /// See [`crate::message::Start::owner`].
    pub owner: String,
    pub tables: Vec<Placed>,
    /// `bq_cdc.plan` asks only whether the tables' names are free.
    pub is_plan: bool,
    /// Of Pub/Sub, by their full names.
    pub subscriptions: Vec<String>,
}

/// A table that is replicated, or is about to be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placed {
    pub table_name: String,
    pub dataset: String,
    pub bq_name: String,
    pub write_mode: WriteMode,
    /// See [`crate::intent::TableIntent::source`].
    pub source: String,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Warning,
    Error,
}

/// One row of the answer. A check that could not be made has none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub name: String,
    pub status: Status,
    pub detail: String,
    pub fix: Option<String>,
}

impl Finding {
    pub fn ok(name: &str, detail: impl Into<String>) -> Self {
        Self { name: name.into(), status: Status::Ok, detail: detail.into(), fix: None }
    }

    pub fn warning(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Status::Warning, ..Self::error(name, detail, fix) }
    }

    pub fn error(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { name: name.into(), status: Status::Error, detail: detail.into(), fix: Some(fix.into()) }
    }
}
