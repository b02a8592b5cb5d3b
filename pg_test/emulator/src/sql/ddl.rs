//! Applies a DDL statement that the analyzer has accepted.

use std::sync::atomic::Ordering;

use prost::Message;
use serde_json::{Value as Json, json};

use super::dml;
use super::options::Options;
use crate::control::{Grant, Micros};
use crate::emulator::Emulator;
use crate::error::{ApiError, ApiResult, parse, require};
use crate::names::TableId;
use crate::store::{Catalog, Edit, Routine, RowPolicy};
use crate::value::Cells;
use crate::{schema, wire};

const MAX_VIEW_CHARACTERS: usize = 256 << 10;

pub fn check_view_length(query: &str) -> ApiResult<()> {
    require(query.chars().count() <= MAX_VIEW_CHARACTERS, || "The view's query is too large.".into())
}

/// `order` describes the statement. `data` has a row with the values of its options, then any rows to store.
pub fn apply(emulator: &Emulator, id: &TableId, order: &Json, data: &[u8]) -> ApiResult<()> {
    let mut rows = wire::items(data);
    let options = Options::new(&order["options"], rows.next().unwrap_or_default())?;
    let (kind, now): (&str, _) = (parse(&order["type"])?, emulator.clock.now());
    let catalog = &mut *emulator.catalog.lock();
    let exists = match kind {
        "CREATE_SCHEMA" => catalog.dataset(&id.project, &id.dataset).is_ok(),
        _ if kind.ends_with("_FUNCTION") => catalog.routine(id).is_ok(),
        _ => catalog.table(id).is_ok(),
    };
    if order["conditional"] == true && exists == kind.starts_with("CREATE") {
        return Ok(());
    }
    let replace = exists && order["replace"] == true;
    match kind {
        "CREATE_SCHEMA" => catalog.insert_dataset(&id.project, &id.dataset, &json!({}), now).map(drop),
        "CREATE_VIEW" => {
            check_view_length(parse(&order["query"])?)?;
            let mut body = options.without_staleness()?;
            body["view"] = json!({"query": order["query"], "useLegacySql": false});
            body["schema"] = json!({"fields": order["fields"]});
            if replace {
                catalog.edit_table(id, &Edit { body: &body, replace, if_match: None }, now).map(drop)
            } else {
                catalog.insert_table(id, &body, now).map(drop)
            }
        }
        "CREATE_TABLE" | "CREATE_TABLE_AS_SELECT" => {
            create_table(catalog, id, &order["resource"], options, rows, replace, now)
        }
        "CREATE_TABLE_FUNCTION" => {
            Routine::check_width(parse(&order["width"])?)?;
            let routine = Routine {
                arguments: schema::from_json(&order["fields"])?,
                body: parse(&order["query"])?,
                description: parse(&options.without_staleness()?["description"])?,
                created: now,
                modified: now,
            };
            catalog.put_routine(id, routine, replace).map(drop)
        }
        "CREATE_ROW_ACCESS_POLICY" => {
            let policy =
                RowPolicy { predicate: parse(&order["query"])?, grantees: parse(&order["members"])? };
            catalog.table(id)?.access.lock().put_policy(parse(&order["name"])?, policy, replace)
        }
        "GRANT" => parse::<Vec<&str>>(&order["members"])?.into_iter().try_for_each(|member| {
            emulator
                .permissions
                .grant(member, Grant { role: parse(&order["role"])?, dataset: Some(id.dataset.clone()) })
        }),
        "DROP_TABLE_FUNCTION" => catalog.delete_routine(id),
        "ALTER_TABLE" if !order["new_name"].is_null() => {
            rename(catalog, id, parse(&order["new_name"])?, emulator.settings().rename_inherits_expiry, now)
        }
        _ => alter_or_drop(catalog, kind, id, &order["fields"], options, now),
    }
}

fn create_table<'a>(
    catalog: &mut Catalog,
    id: &TableId,
    resource: &Json,
    options: Options,
    rows: impl Iterator<Item = &'a [u8]>,
    replace: bool,
    now: Micros,
) -> ApiResult<()> {
    let mut body = options.resource;
    for (key, value) in resource.as_object().into_iter().flatten() {
        body[key] = value.clone();
    }
    let definition = catalog.define(id, &body, now)?;
    if replace && !catalog.table(id)?.definition().has_layout_of(&definition) {
        return Err(ApiError::invalid(
            "Cannot replace a view, or a table with a different partitioning spec or clustering. \
             Instead, DROP it, and then recreate it.",
        ));
    }
    let fit = |row| dml::fit_row(&definition.fields, Cells::decode(row).map_err(ApiError::internal)?);
    let rows = rows.map(fit).collect::<ApiResult<Vec<_>>>()?;
    dml::check_partitions(&definition, rows.iter().map(|row| &**row), dml::MAX_PARTITIONS_PER_JOB)?;
    let table = catalog.put_table(id, definition, rows, replace, now)?;
    *table.max_staleness.lock() = options.max_staleness.flatten();
    Ok(())
}

fn rename(catalog: &mut Catalog, id: &TableId, name: &str, inherits: bool, now: Micros) -> ApiResult<()> {
    let table = catalog.table(id)?;
    let definition = catalog.redefine(&table, inherits)?;
    let is_streamed = table.streamed_rows.load(Ordering::Relaxed) > 0;
    if definition.view.is_some() || !definition.key.is_empty() || is_streamed {
        let message =
            format!("Cannot rename {id}, because it is a view, has a primary key or has streaming data");
        return Err(ApiError::invalid_query(message));
    }
    let rows = table.read()?.iter().map(Box::from).collect();
    let renamed =
        catalog.put_table(&TableId::new(&id.project, &id.dataset, name), definition, rows, false, now)?;
    *renamed.max_staleness.lock() = table.max_staleness.lock().clone();
    *renamed.access.lock() = table.access.lock().clone();
    catalog.delete_table(id).map(drop)
}

fn alter_or_drop(
    catalog: &mut Catalog,
    kind: &str,
    id: &TableId,
    added: &Json,
    options: Options,
    now: Micros,
) -> ApiResult<()> {
    let table = catalog.table(id)?;
    let definition = table.definition();
    if definition.view.is_some() != (kind == "DROP_VIEW") {
        let actual = if definition.view.is_some() { "a view" } else { "a table" };
        return Err(ApiError::invalid_query(format!("{id} is {actual}, which {kind} does not apply to")));
    }
    if kind != "ALTER_TABLE" {
        return catalog.delete_table(id).map(drop);
    }
    let mut body = Json::from(definition.resource.clone());
    for (key, value) in options.resource.as_object().into_iter().flatten() {
        body[key] = value.clone();
    }
    let fields = [definition.fields.clone(), schema::from_json(added)?].concat();
    body["schema"] = json!({"fields": schema::to_json(&fields)});
    catalog.edit_table(id, &Edit { body: &body, replace: true, if_match: None }, now)?;
    if let Some(interval) = options.max_staleness {
        *table.max_staleness.lock() = interval;
    }
    Ok(())
}
