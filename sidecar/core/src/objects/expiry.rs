//! Tells an expiry that an object has taken from its dataset from one that a user has set on it.
//!
//! BigQuery has no way to create a table without its dataset's defaults. So an inherited expiry is removed by a
//! patch before the table has a row, or else the next time that the table is looked at.

use bq_cdc_bigquery_types::{Dataset, Expiry, Table as Object};

/// On a partitioned table: it was made by a release that removes the default, so an expiry of its rows is a user's.
pub const LABEL: (&str, &str) = ("bq_cdc_expiry", "own");
/// The times of a table's creation and of its expiry need not be from the same instant.
const SLACK_MS: i64 = 60_000;

/// What to remove from an object that has just been made.
pub fn all(Object { expiry, .. }: &Object) -> Expiry {
    Expiry {
        clears_table: expiry.table_ms.is_some(),
        clears_partitions: expiry.partition_ms.is_some(),
        ..Expiry::default()
    }
}

/// What to remove from any other.
pub fn inherited(Object { expiry, labels, .. }: &Object, dataset: &Dataset) -> Expiry {
    let lifetimes = expiry.table_ms.zip(dataset.default_table_expiration_ms);
    let is_default =
        expiry.partition_ms.is_some() && expiry.partition_ms == dataset.default_partition_expiration_ms;
    Expiry {
        clears_table: lifetimes.is_some_and(|(own, default)| (own - default).abs() < SLACK_MS),
        clears_partitions: is_default && !(expiry.has_rows && labels.contains_key(LABEL.0)),
        ..Expiry::default()
    }
}
