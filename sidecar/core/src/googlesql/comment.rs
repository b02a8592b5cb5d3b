//! A note in the first line of a view's query, for a later state of its table that has lost the present one.
//!
//! It is only data: nothing read from BigQuery becomes SQL, but for numbers and the quoted names of what exists.

use serde::Serialize;
use serde::de::DeserializeOwned;

const OPENING: &str = "-- bq_cdc ";

pub fn write(note: &impl Serialize, query: &str) -> String {
    format!("{OPENING}{}\n{query}", serde_json::json!(note))
}

pub fn read<T: DeserializeOwned>(query: &str) -> Option<T> {
    serde_json::from_str(query.lines().next()?.strip_prefix(OPENING)?).ok()
}
