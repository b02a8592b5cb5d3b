//! Who may read a table, as far as that is set on the table itself.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A row access policy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowPolicy {
    pub id: String,
    /// GoogleSQL.
    pub predicate: String,
    pub grantees: BTreeSet<String>,
}

impl RowPolicy {
    /// The id of the one that hints tell users to give the sidecar.
    pub const SIDECARS: &str = "bq_cdc";
}

/// A table's IAM policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grants {
    pub etag: Option<String>,
    /// They are passed on as they are.
    pub bindings: Vec<Value>,
}
