//! Applies the changes of a DML statement, all or none, within BigQuery's limits.

use std::collections::HashSet;
use std::sync::Arc;

use prost::Message;
use serde::Deserialize;
use serde_json::Value as Json;

use super::sources::{Seen, Sources};
use super::statement::Purpose;
use crate::billing::Sizes;
use crate::definition::{Definition, MAX_PARTITIONS};
use crate::error::{ApiError, ApiResult, parse};
use crate::job::Changed;
use crate::names::TableId;
use crate::schema::{Field, Mode};
use crate::value::{Cell, Cells, Value, decimal};
use crate::wire;

pub const MAX_PARTITIONS_PER_JOB: usize = 4000;

/// What one clause does.
#[derive(Deserialize)]
struct Step {
    /// The numbers of the rows. `None` is a new one.
    rows: Vec<Option<usize>>,
    /// The columns that are set. `None` deletes the rows.
    columns: Option<Vec<usize>>,
}

/// `data` has the values for each row that a step sets. `None` means that the statement saw old rows.
pub fn apply(
    sources: &mut Sources<'_>,
    id: &TableId,
    order: &Json,
    data: &[u8],
) -> ApiResult<Option<Changed>> {
    let Seen { table, definition, mutations } = sources.seen(id)?;
    {
        let mut catalog = sources.emulator.catalog.lock();
        if !Arc::ptr_eq(&catalog.table(id)?, &table) {
            return Ok(None);
        }
        if sources.purpose != Purpose::Tamper {
            catalog.admit_dml(id, sources.emulator.clock.now())?;
        }
    }
    let mut rows = table.read()?;
    if rows.mutations != mutations {
        return Ok(None);
    }
    let mut values = wire::items(data);
    let (mut changed, mut removed, mut added) = (Changed::default(), HashSet::new(), Vec::new());
    for Step { rows: numbers, columns } in parse::<Vec<Step>>(&order["steps"])? {
        for number in numbers {
            removed.extend(number);
            let Some(columns) = &columns else {
                changed.deleted += 1;
                continue;
            };
            *(if number.is_some() { &mut changed.updated } else { &mut changed.inserted }) += 1;
            let old = number.and_then(|number| rows.get(number)).unwrap_or_default();
            let mut row = Cells::decode(old).map_err(ApiError::internal)?;
            row.cells.resize(row.cells.len().max(definition.fields.len()), Cell::default());
            let new = Cells::decode(values.next().unwrap_or_default()).map_err(ApiError::internal)?;
            for (column, cell) in columns.iter().zip(new.cells) {
                row.cells[*column] = cell;
            }
            added.push(fit_row(&definition.fields, row)?);
        }
    }
    if sources.purpose != Purpose::Tamper && order["type"] != "TRUNCATE_TABLE" {
        let new = || added.iter().map(|row| &**row);
        let old = removed.iter().filter_map(|number| rows.get(*number));
        check_partitions(&definition, old.chain(new()), MAX_PARTITIONS_PER_JOB)?;
        let kept = rows.numbered().filter(|(number, _)| !removed.contains(number)).map(|(_, row)| row);
        check_partitions(&definition, kept.chain(new()), MAX_PARTITIONS)?;
    }
    if order["rewrites"] == true {
        let changed =
            removed.iter().filter_map(|number| rows.get(*number)).chain(added.iter().map(|row| &**row));
        let changed: HashSet<_> = changed.map(|row| definition.partition_of(row)).collect();
        let is_billed =
            |row: &&[u8]| !definition.is_partitioned() || changed.contains(&definition.partition_of(row));
        sources.bill.add(id, Sizes::of(&definition, rows.iter().filter(is_billed)).total());
    }
    rows.mutate(removed, added);
    Ok(Some(changed))
}

pub fn check_partitions<'a>(
    definition: &Definition,
    rows: impl Iterator<Item = &'a [u8]>,
    most: usize,
) -> ApiResult<()> {
    if !definition.is_partitioned() {
        return Ok(());
    }
    let count = rows.map(|row| definition.partition_of(row)).collect::<HashSet<_>>().len();
    if count <= most {
        return Ok(());
    }
    let message =
        format!("Too many partitions produced by query, allowed {most}, query produces {count} partitions");
    Err(ApiError::new(400, "resourcesExceeded", message))
}

/// The row as its columns store it, encoded.
pub fn fit_row(fields: &[Field], mut row: Cells) -> ApiResult<Box<[u8]>> {
    fields.iter().zip(&mut row.cells).try_for_each(|(field, cell)| fit(field, cell))?;
    Ok(row.encode_to_vec().into())
}

fn fit(field: &Field, cell: &mut Cell) -> ApiResult<()> {
    let refuse =
        |what: &str| Err(ApiError::invalid_query(format!("{what}; error in writing field {}", field.name)));
    let is_too_long = |length: usize| field.max_length.is_some_and(|most| length as i64 > most);
    match &mut cell.value {
        None if field.is(Mode::Required) => return refuse("Required field cannot be null"),
        None if field.is(Mode::Repeated) => cell.value = Some(Value::Array(Cells::default())),
        Some(Value::Array(array)) if array.cells.iter().any(|element| element.value.is_none()) => {
            return refuse("Array cannot have a null element");
        }
        Some(Value::Array(array)) => array.cells.iter_mut().try_for_each(|element| fit(field, element))?,
        Some(Value::Record(record)) => {
            field.fields.iter().zip(&mut record.cells).try_for_each(|(field, cell)| fit(field, cell))?;
        }
        Some(Value::String(text)) if is_too_long(text.chars().count()) => {
            return refuse("The value is too long");
        }
        Some(Value::Bytes(bytes)) if is_too_long(bytes.len()) => return refuse("The value is too long"),
        Some(Value::Numeric(bytes) | Value::BigNumeric(bytes)) => match decimal::from_bytes(field, bytes) {
            None => return refuse("The value is out of range"),
            rounded => cell.value = rounded,
        },
        _ => {}
    }
    Ok(())
}
