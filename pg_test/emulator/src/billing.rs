//! The bytes that Google would bill on demand.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::control::Micros;
use crate::definition::Definition;
use crate::error::ApiResult;
use crate::names::TableId;
use crate::schema::{Field, Type};
use crate::store::Table;
use crate::value::{Cell, Value};
use crate::wire;

const MIB: u64 = 1 << 20;
/// For each table that a statement reads.
const LEAST_BILLED: u64 = 10 * MIB;

/// A statement's bytes, by table.
#[derive(Default)]
pub struct Bill(HashMap<TableId, u64>);

/// Of a statement, or summed over those of a script.
#[derive(Clone, Copy, Default)]
pub struct Charge {
    pub processed: u64,
    pub billed: u64,
}

/// The logical bytes of a table: by partition, those of each column.
pub struct Sizes(pub BTreeMap<Option<i64>, Vec<u64>>);

/// One reading of a table.
#[derive(Deserialize)]
pub struct Scan {
    columns: Vec<usize>,
    /// `None` is all of them.
    partitions: Option<Vec<Option<i64>>>,
}

/// A background job that has applied CDC changes.
#[derive(Clone, Serialize)]
pub struct Merge {
    table: String,
    /// In seconds since 1970.
    at: f64,
    bytes_processed: u64,
    bytes_billed: u64,
}

impl Bill {
    pub fn add(&mut self, table: &TableId, bytes: u64) {
        *self.0.entry(table.clone()).or_default() += bytes;
    }

    pub fn charge(&self) -> Charge {
        let billed: u64 = self.0.values().map(|&bytes| bytes.max(LEAST_BILLED)).sum();
        Charge { processed: self.0.values().sum(), billed: billed.next_multiple_of(MIB) }
    }
}

impl std::ops::Add for Charge {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { processed: self.processed + other.processed, billed: self.billed + other.billed }
    }
}

fn size(cell: &Cell, field: &Field) -> u64 {
    match &cell.value {
        None => 0,
        Some(Value::Boolean(_)) => 1,
        Some(Value::String(text)) if field.kind == Type::Geography => {
            16 + 24 * text.split(',').count() as u64
        }
        Some(Value::String(text)) => 2 + text.len() as u64,
        Some(Value::Bytes(bytes)) => 2 + bytes.len() as u64,
        Some(Value::Json(text)) => text.len() as u64,
        Some(Value::Numeric(_) | Value::Interval(_) | Value::Range(_)) => 16,
        Some(Value::BigNumeric(_)) => 32,
        Some(Value::Array(array)) => array.cells.iter().map(|element| size(element, field)).sum(),
        Some(Value::Record(record)) => {
            record.cells.iter().zip(&field.fields).map(|(cell, field)| size(cell, field)).sum()
        }
        Some(_) => 8,
    }
}

impl Sizes {
    pub fn of<'a>(definition: &Definition, rows: impl Iterator<Item = &'a [u8]>) -> Self {
        let (mut sizes, fields) = (BTreeMap::new(), &definition.fields);
        for row in rows {
            let columns = sizes.entry(definition.partition_of(row)).or_insert_with(|| vec![0; fields.len()]);
            for ((sum, field), cell) in columns.iter_mut().zip(fields).zip(wire::items(row)) {
                *sum += Cell::decode(cell).map_or(0, |cell| size(&cell, field));
            }
        }
        Self(sizes)
    }

    pub fn now(table: &Table) -> ApiResult<Self> {
        Ok(Self::of(&table.definition(), table.read()?.iter()))
    }

    pub fn total(&self) -> u64 {
        self.0.values().flatten().sum()
    }

    /// A column of a partition counts once, however many of the scans read it.
    pub fn read_by(&self, scans: &[Scan]) -> u64 {
        let in_partition = |(partition, columns): (&Option<i64>, &Vec<u64>)| {
            let reads = |scan: &&Scan| scan.partitions.as_ref().is_none_or(|some| some.contains(partition));
            let scans = Vec::from_iter(scans.iter().filter(reads));
            let is_read =
                |(column, _): &(usize, &u64)| scans.iter().any(|scan| scan.columns.contains(column));
            columns.iter().enumerate().filter(is_read).map(|(_, bytes)| bytes).sum::<u64>()
        };
        self.0.iter().map(in_partition).sum()
    }
}

/// Bills the background job that is due for a table with `max_staleness`. There is one at the end of each such interval
/// in which changes have come, and `is_changing` says that some are coming now.
pub fn merge_if_due(merges: &Mutex<Vec<Merge>>, table: &Table, now: Micros, is_changing: bool) {
    let (mut due, staleness) = (table.merge_due.lock(), table.staleness());
    if let Some(at) = due.take_if(|at| *at <= now)
        && let Ok(sizes) = Sizes::now(table)
    {
        let Charge { processed, billed } = Bill([(table.id.clone(), sizes.total())].into()).charge();
        let merge = Merge {
            table: table.id.dotted(),
            at: at as f64 / 1e6,
            bytes_processed: processed,
            bytes_billed: billed,
        };
        merges.lock().push(merge);
    }
    if is_changing && staleness > 0 {
        due.get_or_insert(now + staleness - (now - table.created) % staleness);
    }
}
