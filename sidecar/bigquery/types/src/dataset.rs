//! What bq_cdc reads of a dataset.

use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::table::{TableRef, number};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Dataset {
    pub location: String,
    #[serde(default, deserialize_with = "read_number")]
    pub default_table_expiration_ms: Option<i64>,
    #[serde(default, deserialize_with = "read_number")]
    pub default_partition_expiration_ms: Option<i64>,
    #[serde(default, deserialize_with = "read_number")]
    max_time_travel_hours: Option<i64>,
    #[serde(default)]
    access: Vec<Value>,
}

impl Dataset {
    /// For how long its tables can be read as they were.
    pub fn time_travel_hours(&self) -> i64 {
        self.max_time_travel_hours.unwrap_or(7 * 24)
    }

    /// Whether the routine may read its tables on behalf of callers who may not.
    pub fn has_authorized(&self, routine: &TableRef) -> bool {
        let reference =
            json!({ "projectId": routine.project, "datasetId": routine.dataset, "routineId": routine.table });
        self.access.iter().any(|entry| entry["routine"] == reference)
    }
}

fn read_number<'de, D: Deserializer<'de>>(input: D) -> Result<Option<i64>, D::Error> {
    Ok(number(&Value::deserialize(input)?))
}
