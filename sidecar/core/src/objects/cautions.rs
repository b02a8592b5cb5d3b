//! What users should know of how an object is set up in BigQuery, though rows go on. `bq_cdc.problems` shows it.

use bq_cdc_bigquery_types::{Field, Table as Object, TableRef};
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::schema::{Column, Schema};

use crate::layout::{self, EXACT, KEY};
use crate::scheduler::Table;

/// Takes in a look at one of the table's objects.
pub fn note(table: &Table, name: &str, object: Option<&Object>) {
    let reference = table.object(name);
    let cautions = object.into_iter().flat_map(|object| {
        [expiry(&reference, object), collation(&reference, object)]
            .into_iter()
            .flatten()
            .chain(copies(table, &reference, object))
    });
    table.caution(name, cautions.collect());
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

fn collation(name: &TableRef, object: &Object) -> Option<Problem> {
    let field = object.fields.iter().find(|field| field.is_collated() && object.view.is_none())?;
    Some(Problem::new(
        format!(
            "the column {} of {name} has a collation, so queries compare it without regard to case",
            field.name
        ),
        "For a mirror, call bq_cdc.resync. Delete a compacted table to have it rebuilt. Give a history another bq_name.",
    ))
}

/// Our own columns that repeat what a policy tag hides. A column has one tag at most, and a tag on these
/// would close whole views, so that choice is the user's.
fn copies(table: &Table, name: &TableRef, object: &Object) -> Vec<Problem> {
    type Repeats = fn(&Schema, &Column) -> bool;
    let own: [(&str, &str, Repeats); 2] = [
        (KEY, "its values", |schema, column| schema.key.contains(&column.attnum)),
        (EXACT, "those of its values that are flagged", |schema, column| {
            !layout::is_always_exact(schema, column)
        }),
    ];
    let caution = |(own, what, repeats): (&str, &str, Repeats)| {
        object.fields.iter().find(|field| field.name == own && !field.is_protected())?;
        let is_repeated = |field: &&Field| {
            table.state(|state| {
                let mapped =
                    state.layout.fields.iter().chain(&state.layout.shown).find(|it| it.name == field.name)?;
                let schema = &state.run.as_ref()?.schema;
                Some(repeats(schema, schema.column(mapped.attnum)?))
            }) == Some(true)
        };
        let tagged = object.fields.iter().filter(|field| field.is_protected()).find(is_repeated)?;
        let message = format!(
            "the column {} of {name} has a policy tag, but {own} has none and holds {what}",
            tagged.name
        );
        Some(Problem::new(message, format!("Put a policy tag on {own} too.")))
    };
    own.into_iter().filter_map(caution).collect()
}
