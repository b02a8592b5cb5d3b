//! What users should know of how an object is set up in BigQuery, though rows go on. `bq_cdc.problems` shows it.

use bq_cdc_bigquery_types::{Table as Object, TableRef};
use bq_cdc_protocol::message::Problem;

use crate::googlesql::history::Model;
use crate::scheduler::Table;

/// Takes in a look at one of the table's objects.
pub fn note(table: &Table, name: &str, object: Option<&Object>) {
    table.caution(name, Vec::from_iter(object.and_then(|object| expiry(&table.object(name), object))));
}

pub(super) fn note_soft_deletes(table: &Table, model: &Model) {
    let caution = (table.placement().has_soft_deletes != model.has_soft_deletes).then(|| {
        Problem::new(
            "its views have neither deleted rows nor _etl_deleted, since it has no key that is unique in the whole table",
            "Give it such a key, which brings both back, or give it deletes => 'hard' with bq_cdc.alter_table.",
        )
    });
    table.caution("deletes: soft", Vec::from_iter(caution));
}

pub fn expiry(name: &TableRef, object: &Object) -> Option<Problem> {
    let (what, flag) = match (object.expiry.table_ms, object.expiry.partition_ms) {
        (Some(_), _) => ("an expiry, at which BigQuery deletes it", "expiration"),
        (_, Some(_)) => {
            ("a partition expiry, by which BigQuery deletes its old rows", "time_partitioning_expiration")
        }
        _ => return None,
    };
    let TableRef { project, dataset, table } = name;
    let hint = format!("Unless that is meant, run: bq update --{flag}=0 '{project}:{dataset}.{table}'");
    Some(Problem::new(format!("the BigQuery table {name} has {what}"), hint))
}
