//! Answers the evaluator's questions: what a name means, and what rows it holds.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use prost::Message;
use serde_json::{Value as Json, json};

use crate::error::{ApiError, ApiResult, parse};
use crate::names::TableId;
use crate::schema::{self, Field, Mode, Type};
use crate::store::{Definition, Table};
use crate::value::{Cell, Cells, Value, time};
use crate::{Emulator, wire};

/// The tables of one statement. Each keeps the definition with which the statement was analyzed.
pub struct Sources<'a> {
    emulator: &'a Emulator,
    location: &'a OnceLock<String>,
    tables: HashMap<TableId, (Arc<Table>, Arc<Definition>)>,
}

impl<'a> Sources<'a> {
    pub fn new(emulator: &'a Emulator, location: &'a OnceLock<String>) -> Self {
        Self { emulator, location, tables: HashMap::new() }
    }

    /// A statement runs in one location, and sees no dataset of any other.
    pub fn enter(&self, project: &str, dataset: &str) -> ApiResult<()> {
        let found = self.emulator.catalog.lock().dataset(project, dataset)?.location.clone();
        let location = self.location.get_or_init(|| found.clone());
        if location.eq_ignore_ascii_case(&found) {
            return Ok(());
        }
        Err(ApiError::not_found(format!("Dataset {project}:{dataset} was not found in location {location}")))
    }

    pub fn answer(&mut self, question: &Json) -> ApiResult<(Json, Vec<u8>)> {
        let id: TableId = parse(&question["table"])?;
        self.enter(&id.project, &id.dataset)?;
        let columns = parse::<Option<Vec<usize>>>(&question["columns"])?.unwrap_or_default();
        if let Some(view) = id.table.strip_prefix("INFORMATION_SCHEMA.") {
            let (fields, rows) = information_schema(self.emulator, &id, view)?;
            let rows = project(wire::items(&rows), &fields, &columns)?;
            return Ok((json!({"fields": schema::to_json(&fields), "view": null}), rows));
        }
        if !self.tables.contains_key(&id) {
            let found = self.emulator.catalog.lock().table(&id);
            if found.is_err() && question["optional"] == true {
                return Ok((json!({"fields": null}), Vec::new()));
            }
            let table = found?;
            self.tables.insert(id.clone(), (table.clone(), table.definition()));
        }
        let (table, definition) = &self.tables[&id];
        if question["ask"] == "rows" {
            return Ok((json!({}), project(table.read()?.iter(), &definition.fields, &columns)?));
        }
        Ok((json!({"fields": schema::to_json(&definition.fields), "view": definition.view}), Vec::new()))
    }
}

/// The rows, cut down to the given columns.
fn project<'a>(
    rows: impl Iterator<Item = &'a [u8]>,
    fields: &[Field],
    columns: &[usize],
) -> ApiResult<Vec<u8>> {
    let wanted: Vec<bool> = (0..fields.len()).map(|column| columns.contains(&column)).collect();
    let (mut list, mut projected) = (Vec::new(), Vec::new());
    for row in rows {
        projected.clear();
        let mut cells = wire::items(row);
        for (field, wanted) in fields.iter().zip(&wanted) {
            let stored = cells.next().unwrap_or_default();
            if !wanted {
                continue;
            }
            if field.kind == Type::Record || (stored.is_empty() && field.is(Mode::Repeated)) {
                let mut cell = Cell::decode(stored).map_err(ApiError::internal)?;
                widen(&mut cell, field);
                wire::push_item(&mut projected, &cell.encode_to_vec());
            } else {
                wire::push_item(&mut projected, stored);
            }
        }
        wire::push_item(&mut list, &projected);
    }
    Ok(list)
}

/// Gives a value the fields that were added to its column after it was stored.
fn widen(cell: &mut Cell, field: &Field) {
    match &mut cell.value {
        None if field.is(Mode::Repeated) => cell.value = Some(Value::Array(Cells::default())),
        Some(Value::Array(array)) => array.cells.iter_mut().for_each(|element| widen(element, field)),
        Some(Value::Record(record)) => {
            record.cells.resize(field.fields.len(), Cell::default());
            record.cells.iter_mut().zip(&field.fields).for_each(|(cell, field)| widen(cell, field));
        }
        _ => {}
    }
}

fn information_schema(emulator: &Emulator, id: &TableId, view: &str) -> ApiResult<(Vec<Field>, Vec<u8>)> {
    let own_columns: &[(&str, Type)] = match view {
        "TABLES" => &[
            ("table_type", Type::String),
            ("creation_time", Type::Timestamp),
            ("upsert_stream_apply_watermark", Type::Timestamp),
        ],
        "TABLE_OPTIONS" => {
            &[("option_name", Type::String), ("option_type", Type::String), ("option_value", Type::String)]
        }
        _ => return Err(ApiError::unsupported(format!("INFORMATION_SCHEMA.{view}"))),
    };
    let common = ["table_catalog", "table_schema", "table_name"].map(|name| (name, Type::String));
    let fields = common.iter().chain(own_columns).map(|(name, kind)| Field::new(name, *kind)).collect();

    let text = |text: &str| Some(Value::String(text.to_owned()));
    let tables: Vec<_> =
        emulator.catalog.lock().dataset(&id.project, &id.dataset)?.tables.values().cloned().collect();
    let mut rows = Vec::new();
    for table in tables {
        let definition = table.definition();
        let mut push = |own: [Option<Value>; 3]| {
            let values = [text(&id.project), text(&id.dataset), text(&table.id.table)].into_iter().chain(own);
            wire::push_item(
                &mut rows,
                &Cells { cells: values.map(|value| Cell { value }).collect() }.encode_to_vec(),
            );
        };
        if view == "TABLES" {
            // Changes are applied as they arrive, so the watermark is the present.
            let watermark =
                time::timestamp(emulator.clock.now()).filter(|_| table.read().is_ok_and(|rows| rows.had_cdc));
            let kind = if definition.view.is_some() { "VIEW" } else { "BASE TABLE" };
            push([text(kind), time::timestamp(table.created), watermark]);
            continue;
        }
        if let Some(interval) = table.max_staleness.lock().as_deref() {
            push([text("max_staleness"), text("INTERVAL"), text(interval)]);
        }
        if let Some(description) = definition.resource.get("description") {
            push([text("description"), text("STRING"), text(&description.to_string())]);
        }
    }
    Ok((fields, rows))
}
