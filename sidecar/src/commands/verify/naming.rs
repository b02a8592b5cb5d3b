//! From the hashes of differing keys to their values.

use std::collections::HashMap;

use bq_cdc_core::verify::digest::{self, Digester, Name};
use bq_cdc_core::verify::replica::Replica;
use bq_cdc_core::verify::window::Difference;
use bq_cdc_protocol::schema::{Column, Schema, TABLEOID};
use bq_cdc_protocol::types::Type;
use serde_json::{Number, Value, json};

use super::call::{Asker, Stop, unreadable_answer};
use super::scan;
use crate::support::link::Link;

/// A JSON array for differences that are in the order of their hashes. Only a missing row takes
/// another scan of the source.
pub async fn keys(
    asker: Asker<'_>,
    link: &mut Link,
    schema: &Schema,
    replica: &Replica,
    differences: &[(u64, Difference)],
) -> Result<Value, Stop> {
    let hashes = |missing: bool| -> Vec<u64> {
        differences
            .iter()
            .filter(|found| (found.1 == Difference::Missing) == missing)
            .map(|found| found.0)
            .collect()
    };
    let (missing, present, mut names) = (hashes(true), hashes(false), HashMap::<u64, Name>::new());
    if !present.is_empty() {
        for cells in asker.ask(link, &digest::names_query(schema, replica, &present)).await? {
            let key =
                cells.first().and_then(|key| key.as_ref()?.parse().ok()).ok_or_else(unreadable_answer)?;
            names.insert(key, cells[1..].to_vec());
        }
    }
    if !missing.is_empty() {
        let name = move |digester: &mut Digester, image: &[u8]| {
            let key = digester.digest(image)?.0.key;
            missing.binary_search(&key).is_ok().then(|| Ok((key, digester.name(image)?))).transpose()
        };
        scan::rows(asker.sink, link, schema, name, |named| names.extend(named)).await?;
    }
    let mut named: Vec<_> =
        differences.iter().filter_map(|(key, difference)| Some((names.remove(key)?, difference))).collect();
    // Shorter texts first, which puts most integers in order.
    named.sort_by_cached_key(|(name, _)| {
        Vec::from_iter(name.iter().flatten().map(|text| (text.len(), text.clone())))
    });
    let entry = |(name, difference)| json!({ "key": object(schema, name), "difference": difference });
    Ok(named.into_iter().map(entry).collect())
}

/// Under the source's names for its columns.
fn object(schema: &Schema, name: Name) -> Value {
    let members = digest::naming_columns(schema).zip(name);
    let member = |(column, text): (&Column, Option<String>)| {
        let name = if column.attnum == TABLEOID { "tableoid" } else { &column.name };
        (name.to_owned(), text.map(|text| value(column.bq_type, &text)))
    };
    members.map(member).collect()
}

fn value(bq_type: Type, text: &str) -> Value {
    match bq_type {
        Type::Bool | Type::Int64 => text.parse().unwrap_or_default(),
        Type::Float64 => text.parse().ok().and_then(Number::from_f64).map_or(text.into(), Value::Number),
        Type::Time | Type::DateTime | Type::Timestamp => {
            text.trim_end_matches('0').trim_end_matches('.').into()
        }
        // Postgres has no place for it.
        _ => text.replace('\0', "\u{fffd}").into(),
    }
}
