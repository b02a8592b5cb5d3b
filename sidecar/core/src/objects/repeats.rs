//! `_etl_key` repeats the key, and `_etl_exact` the flagged values. So they take the policy tags of those columns.

use bq_cdc_bigquery_types::{Field, Table as Object, TableRef};
use bq_cdc_protocol::message::Problem;

use super::definition::BEQUEST;
use crate::googlesql::history::COMPACTED;
use crate::layout::{self, EXACT, KEY};
use crate::scheduler::Table;
use crate::state::TableState;

fn is_repeated(state: &TableState, own: &str, is_compacted: bool, field: &Field) -> bool {
    let columns = if is_compacted { &state.layout.shown } else { &state.layout.fields };
    let mapped = columns.iter().find(|it| it.name == field.name && it.bq_type.name() == field.type_name);
    let known = mapped.zip(state.run.as_ref()).and_then(|(mapped, run)| {
        let column = run.schema.column(mapped.attnum)?;
        Some((&run.schema, column, column.bq_type == mapped.bq_type))
    });
    match (own, known) {
        (KEY, _) => mapped.is_some_and(|mapped| state.keys().any(|key| key.contains(&mapped.attnum))),
        (_, Some((schema, column, true))) => !layout::is_always_exact(schema, column),
        _ => !["BOOL", "INT64", "STRING", "BYTES"].contains(&field.type_name.as_str()),
    }
}

/// Each of the two that the table has, with the tagged columns whose values it may hold.
fn all<'a>(table: &Table, name: &str, actual: &'a Object) -> Vec<(&'a Field, Vec<&'a Field>)> {
    let suffix = name.strip_prefix(&table.choices.bq_name).unwrap_or_default();
    let has_rows = actual.view.is_none() && !suffix.ends_with(BEQUEST);
    let own = actual.fields.iter().filter(|field| has_rows && [KEY, EXACT].contains(&field.name.as_str()));
    let tagged = |own: &Field| {
        let tagged = actual.fields.iter().filter(|it| it.is_protected() && !it.name.starts_with("_etl_"));
        let is_compacted = suffix.starts_with(COMPACTED);
        tagged.filter(|it| table.state(|state| is_repeated(state, &own.name, is_compacted, it))).collect()
    };
    own.map(|own| (own, tagged(own))).collect()
}

/// Those that lack a tag, each with the one that it is to get.
pub(super) fn to_tag(table: &Table, name: &str, actual: &Object) -> Vec<Field> {
    let tag = |(own, tagged): (&Field, Vec<&Field>)| {
        let mut own = Some(own.clone()).filter(|own| !own.is_protected())?;
        own.protect_like(tagged.first()?);
        Some(own)
    };
    all(table, name, actual).into_iter().filter_map(tag).collect()
}

/// A column has one tag at most, so one that repeats columns with different tags needs a tag of its own.
pub(super) fn check(table: &Table, name: &TableRef, actual: &Object) -> Result<(), Problem> {
    for (own, tagged) in all(table, &name.table, actual) {
        let (alike, others): (Vec<&Field>, Vec<_>) =
            tagged.into_iter().partition(|it| it.is_protected_like(own));
        if let (Some(one), Some(other)) = (alike.first(), others.first()) {
            let (own, one, other) = (&own.name, &one.name, &other.name);
            return Err(Problem::new(
                format!(
                    "{own} of {name} repeats values of {one} and {other}, which have different policy tags"
                ),
                format!(
                    "Give {own} a third tag, for those who may read all such columns. No change is lost meanwhile."
                ),
            ));
        }
    }
    Ok(())
}
