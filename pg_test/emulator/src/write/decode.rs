//! Turns the serialized rows of an append into changes. Rows are read as proto2: an absent field is NULL.

use std::sync::Arc;

use bytes::Bytes;
use chrono::{DateTime, Months};
use parking_lot::Mutex;
use prost::Message;

use super::Binding;
use super::change::{Action, Change, Sequence};
use super::convert::{self, Scalar};
use super::descriptor::{Form, Layout, Source, Target};
use crate::control::{Micros, SECOND};
use crate::schema::{Field, Mode, Type};
use crate::value::{Cell, Cells, Range, Value, time};
use crate::wire::{self, Wire};

/// The index of each bad row and what is wrong with it.
pub type RowErrors = Vec<(usize, String)>;

/// Whether a connection's rows are CDC rows, once it has sent any. It may not send both kinds.
pub type UsesCdc = Arc<Mutex<Option<bool>>>;

const BAD_CHANGE_TYPE: &str = "The given value is not a valid CHANGE_TYPE";

/// The rows of one accepted append.
pub enum Batch {
    Decoded { changes: Vec<Change>, key: Vec<usize>, at: Micros },
    Undecoded(Undecoded),
}

impl Batch {
    pub fn count(&self) -> usize {
        match self {
            Self::Decoded { changes, .. } => changes.len(),
            Self::Undecoded(undecoded) => undecoded.count,
        }
    }
}

/// The rows of one append as they came, with all that is needed to decode them later.
#[derive(Clone)]
pub struct Undecoded {
    pub binding: Arc<Binding>,
    pub rows: Bytes,
    pub count: usize,
    pub at: Micros,
    pub uses_cdc: UsesCdc,
}

impl Undecoded {
    pub fn decode(&self) -> Result<Batch, RowErrors> {
        Ok(Batch::Decoded { changes: self.changes()?, key: self.binding.definition.key.clone(), at: self.at })
    }

    pub fn changes(&self) -> Result<Vec<Change>, RowErrors> {
        let mut uses_cdc = *self.uses_cdc.lock();
        let window = partition_window(self.at);
        let (mut changes, mut errors) = (Vec::with_capacity(self.count), Vec::new());
        for (index, row) in wire::items(&self.rows).enumerate() {
            match change(&self.binding, row, &window) {
                Ok(change) => {
                    let is_cdc = change.action != Action::Insert;
                    if *uses_cdc.get_or_insert(is_cdc) == is_cdc {
                        changes.push(change);
                    } else {
                        errors.push((
                            index,
                            format!("{BAD_CHANGE_TYPE}: CDC and plain rows share a connection"),
                        ));
                    }
                }
                Err(message) => errors.push((index, message)),
            }
        }
        if !errors.is_empty() {
            return Err(errors);
        }
        *self.uses_cdc.lock() = uses_cdc;
        Ok(changes)
    }
}

/// The days, counted from 1970, that a partitioning column may be streamed into.
fn partition_window(now: Micros) -> std::ops::RangeInclusive<i64> {
    let today = DateTime::from_timestamp_micros(now).unwrap_or_default().date_naive();
    let day = |date: Option<chrono::NaiveDate>| i64::from(date.unwrap_or(today).to_epoch_days());
    day(today.checked_sub_months(Months::new(120)))..=day(today.checked_add_months(Months::new(12)))
}

fn change(binding: &Binding, bytes: &[u8], window: &std::ops::RangeInclusive<i64>) -> Result<Change, String> {
    let Parsed { row, change_type, sequence } = message(&binding.layout, bytes)?;
    let number = match sequence {
        None => Sequence::default(),
        Some(text) => {
            Sequence::parse(text).ok_or_else(|| format!("Invalid _CHANGE_SEQUENCE_NUMBER {text:?}"))?
        }
    };
    let action = match change_type {
        Some("UPSERT") => Action::Upsert(number),
        Some("DELETE") => Action::Delete(number),
        None | Some("INSERT") if sequence.is_none() => Action::Insert,
        other => return Err(format!("{BAD_CHANGE_TYPE}: {:?}", other.unwrap_or_default())),
    };
    let definition = &binding.definition;
    if !matches!(action, Action::Delete(_)) {
        check_required(&definition.fields, &row)?;
    }
    if action != Action::Insert
        && let Some(column) = definition.key.iter().find(|column| row.cells[**column].value.is_none())
    {
        return Err(format!("Primary key column {} cannot be NULL", definition.fields[*column].name));
    }
    if let Some(column) = definition.partition_column
        && let Some(instant) = row.cells[column].value.as_ref().and_then(time::instant)
        && !window.contains(&instant.div_euclid(time::DAY))
    {
        let name = &definition.fields[column].name;
        return Err(format!(
            "Field {name} is outside the streaming bounds of 10 years back and 1 year ahead"
        ));
    }
    Ok(Change { action, row: row.encode_to_vec().into() })
}

fn check_required(columns: &[Field], row: &Cells) -> Result<(), String> {
    match columns
        .iter()
        .zip(&row.cells)
        .find(|(column, cell)| cell.value.is_none() && column.is(Mode::Required))
    {
        Some((column, _)) => Err(format!("Missing required field: {}", column.name)),
        None => Ok(()),
    }
}

struct Parsed<'a> {
    row: Cells,
    change_type: Option<&'a str>,
    sequence: Option<&'a str>,
}

fn message<'a>(layout: &'a Layout, bytes: &'a [u8]) -> Result<Parsed<'a>, String> {
    let mut cells = vec![Cell::default(); layout.columns.len()];
    let (mut change_type, mut sequence) = (None, None);
    for field in wire::fields(bytes) {
        let (number, wire) = field?;
        // Protobuf would skip it, and the writer would never learn that it lost a value.
        let index = layout.sources.binary_search_by_key(&number, |source| source.number);
        let source =
            &layout.sources[index.map_err(|_| format!("Field number {number} is not in the descriptor"))?];
        match source.target {
            Target::ChangeType => change_type = Some(text(source, wire).ok_or(BAD_CHANGE_TYPE)?),
            Target::Sequence => sequence = Some(text(source, wire).ok_or("Invalid _CHANGE_SEQUENCE_NUMBER")?),
            Target::Column(index) => fill(&mut cells[index], source, &layout.columns[index], wire)?,
        }
    }
    for source in layout.sources.iter().filter(|source| source.required) {
        let is_set = match source.target {
            Target::ChangeType => change_type.is_some(),
            Target::Sequence => sequence.is_some(),
            Target::Column(index) => cells[index].value.is_some(),
        };
        if !is_set {
            return Err(format!("Field number {} is required by the descriptor and missing", source.number));
        }
    }
    for (cell, column) in cells.iter_mut().zip(&layout.columns) {
        if column.is(Mode::Repeated) {
            cell.value.get_or_insert(Value::Array(Cells::default()));
        }
    }
    Ok(Parsed { row: Cells { cells }, change_type, sequence })
}

fn text<'a>(source: &'a Source, wire: Wire<'a>) -> Option<&'a str> {
    match (&source.form, wire) {
        (Form::Enum(names), Wire::Varint(number)) => names.get(&(number as i32)).map(String::as_str),
        (Form::Scalar, Wire::Delimited(bytes)) => str::from_utf8(bytes).ok(),
        _ => None,
    }
}

fn fill(cell: &mut Cell, source: &Source, column: &Field, wire: Wire<'_>) -> Result<(), String> {
    if !column.is(Mode::Repeated) {
        cell.value = Some(value(source, column, wire)?);
    } else if let Value::Array(array) = cell.value.get_or_insert(Value::Array(Cells::default())) {
        match (wire, convert::packed_wire_type(source.proto)) {
            (Wire::Delimited(mut packed), Some(wire_type)) => {
                while !packed.is_empty() {
                    let element = wire::take(&mut packed, wire_type).ok_or(wire::MALFORMED)?;
                    array.cells.push(value(source, column, element)?.into());
                }
            }
            _ => array.cells.push(value(source, column, wire)?.into()),
        }
    }
    Ok(())
}

fn value(source: &Source, column: &Field, wire: Wire<'_>) -> Result<Value, String> {
    let value = match (&source.form, wire) {
        (Form::Nested(layout), Wire::Delimited(bytes)) => {
            let row = message(layout, bytes)?.row;
            check_required(&layout.columns, &row)?;
            if column.kind == Type::Range { range(row) } else { Some(Value::Record(row)) }
        }
        (Form::SecondsAndNanos, Wire::Delimited(bytes)) => seconds_and_nanos(column, bytes),
        (Form::Enum(_), _) if column.kind == Type::String => text(source, wire)
            .and_then(|name| convert::value(column, source.proto, Scalar::Bytes(name.as_bytes()))),
        _ => convert::scalar(source.proto, wire)
            .and_then(|scalar| convert::value(column, source.proto, scalar)),
    };
    // BigQuery's messages quote values too, so a writer that logs them must expect that.
    value.ok_or_else(|| {
        let shown = match wire {
            Wire::Delimited(bytes) => {
                format!("{:?}", String::from_utf8_lossy(&bytes[..bytes.len().min(100)]))
            }
            Wire::Varint(bits) | Wire::Fixed64(bits) => (bits as i64).to_string(),
            Wire::Fixed32(bits) => bits.to_string(),
        };
        let kind = format!("{:?}", column.kind).to_uppercase();
        format!("Invalid {kind} value for field {}: {shown}", column.name)
    })
}

fn seconds_and_nanos(column: &Field, bytes: &[u8]) -> Option<Value> {
    let span = prost_types::Duration::decode(bytes).ok()?;
    let micros = span.seconds.checked_mul(SECOND)?.checked_add((span.nanos / 1000).into())?;
    if column.kind == Type::Timestamp { time::timestamp(micros) } else { time::interval(0, 0, micros) }
}

fn range(bounds: Cells) -> Option<Value> {
    let [start, end]: [Cell; 2] = bounds.cells.try_into().ok()?;
    let instant = |cell: &Cell| cell.value.as_ref().and_then(time::instant);
    let ordered = instant(&start).zip(instant(&end)).is_none_or(|(start, end)| start < end);
    ordered.then(|| Value::Range(Range { start: Some(start.into()), end: Some(end.into()) }))
}
