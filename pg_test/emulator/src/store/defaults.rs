//! What a new table takes from its dataset, and what expiry then does to it.

use serde_json::{Value as Json, json};

use super::table::Table;
use crate::control::Micros;
use crate::error::integer;

fn positive(json: &Json) -> Option<i64> {
    integer(json).filter(|milliseconds| *milliseconds > 0)
}

/// `table` and `dataset` are resources. An empty collation of the table counts as none, which is the stricter reading.
pub fn inherit_collation(table: &mut Json, dataset: &Json) {
    if table["view"].is_null() && table["defaultCollation"].as_str().is_none_or(str::is_empty) {
        table["defaultCollation"] = dataset["defaultCollation"].clone();
    }
}

/// A table that takes an expiry for its partitions takes none for itself.
pub fn inherit_expiry(table: &mut Json, dataset: &Json, created: Micros) {
    let partitioning = &table["timePartitioning"];
    if let Some(lifetime) = positive(&dataset["defaultPartitionExpirationMs"])
        && !partitioning.is_null()
    {
        if partitioning["expirationMs"].is_null() {
            table["timePartitioning"]["expirationMs"] = json!(lifetime.to_string());
        }
    } else if let Some(lifetime) = positive(&dataset["defaultTableExpirationMs"])
        && table["expirationTime"].is_null()
    {
        table["expirationTime"] = json!((created / 1000 + lifetime).to_string());
    }
}

/// Deletes the rows of the partitions that have expired. False if the table itself has.
pub fn outlives(table: &Table, now: Micros) -> bool {
    let definition = table.definition();
    if let Some(lifetime) = definition.partition_lifetime()
        && let Ok(mut rows) = table.read()
    {
        let oldest = definition.partition_at(now - lifetime * 1000);
        let is_old = |row| definition.partition_of(row).is_some_and(|partition| Some(partition) < oldest);
        let expired: Vec<_> =
            rows.numbered().filter(|(_, row)| is_old(row)).map(|(number, _)| number).collect();
        if !expired.is_empty() {
            rows.mutate(expired, Vec::new());
        }
    }
    definition.expires_ms().is_none_or(|at| now / 1000 < at)
}
