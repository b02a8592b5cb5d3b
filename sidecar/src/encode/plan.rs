//! How rows of one schema are written to one BigQuery table.

use std::cell::RefCell;
use std::time::SystemTime;

use bq_cdc_bigquery::{Descriptor, MAX_REQUEST_BYTES, TableRef, Wire, WireField};
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::WriteMode;
use bq_cdc_protocol::rows::{Cell, Reader};
use bq_cdc_protocol::schema::{Kind, Schema};
use bq_cdc_protocol::types::Type;
use bytes::Bytes;
use serde_json::{Map, json};

use super::own::{self, History, Mirror};
use super::request::{self, ROWS, Request, Tally};
use super::value::{self, Value};
use super::{Batch, Change, Stamp, time, wire};
use crate::layout::{self, Layout};

/// A request ends with the row that takes it past this. Google advises over a megabyte.
const REQUEST_BYTES: usize = 1 << 20;

pub(super) struct Planned {
    kind: Kind,
    bq_type: Type,
    width: Option<usize>,
    source_name: String,
    name: String,
    pub is_key: bool,
    partitions: bool,
}

enum Own {
    History(History),
    Mirror(Mirror),
}

pub struct Plan {
    pub table: TableRef,
    pub descriptor: Descriptor,
    /// Their field numbers count from one.
    pub(super) columns: Vec<Planned>,
    own: Own,
    pub(super) exact: u32,
    unchanged: u32,
    /// The field, and the schema's value for it.
    last_attnum: (u32, i16),
    surrogate_key: Option<u32>,
    key_prefix: String,
}

/// Buffers that are used again.
#[derive(Default)]
struct Scratch {
    /// The request, which is then copied out at its exact size.
    rows: Vec<u8>,
    text: Vec<u8>,
    key: Vec<u8>,
    /// Of one row.
    flags: Tally,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

impl Plan {
    /// `None` if the layout has no field for one of the columns.
    pub fn new(
        table: TableRef,
        mode: WriteMode,
        source: &str,
        schema: &Schema,
        layout: &Layout,
    ) -> Option<Self> {
        let (mut fields, mut columns) = (Vec::new(), Vec::new());
        let mut add = |name: &str, wire, repeated| {
            fields.push(WireField { name: name.into(), wire, repeated });
            fields.len() as u32
        };
        for column in &schema.columns {
            let field = layout.field(column, mode)?;
            add(&field.name, layout::wire(field.bq_type), false);
            let (kind, is_key) = (column.kind, schema.key.contains(&column.attnum));
            columns.push(Planned {
                kind,
                bq_type: column.bq_type,
                width: kind.width(),
                source_name: column.name.clone(),
                name: field.name.clone(),
                is_key,
                partitions: layout.partition == Some(column.attnum),
            });
        }
        let own: Vec<_> = layout::own_columns(mode)
            .iter()
            .map(|own| (own.name, add(own.name, layout::wire(own.bq_type), own.repeated)))
            .collect();
        let number = |name| own.iter().find(|(own, _)| *own == name).map(|&(_, number)| number);
        let key_prefix = layout::key_prefix(mode, schema);
        let surrogate_key = key_prefix.is_some().then(|| add(layout::KEY, Wire::String, false));
        let own = match mode {
            WriteMode::CurrentState => Own::Mirror(Mirror {
                change_type: add("_CHANGE_TYPE", Wire::String, false),
                sequence_number: add("_CHANGE_SEQUENCE_NUMBER", Wire::String, false),
            }),
            WriteMode::AppendOnly => Own::History(History {
                change_type: number(layout::CHANGE_TYPE)?,
                sequence_number: number(layout::SEQUENCE_NUMBER)?,
                sort_keys: number(layout::SORT_KEYS)?,
                source_timestamp: number(layout::SOURCE_TIMESTAMP)?,
                uuid: number(layout::UUID)?,
                copy_complete: number(layout::COPY_COMPLETE)?,
                salt: own::digest(source.as_bytes()),
            }),
        };
        let (exact, unchanged) = (number(layout::EXACT)?, number(layout::UNCHANGED)?);
        Some(Self {
            table,
            descriptor: Descriptor::new(&fields),
            columns,
            own,
            exact,
            unchanged,
            last_attnum: (number(layout::LAST_ATTNUM)?, schema.last_attnum),
            surrogate_key,
            key_prefix: key_prefix.unwrap_or_default(),
        })
    }

    pub(super) fn is_mirror(&self) -> bool {
        matches!(self.own, Own::Mirror(_))
    }

    /// Takes the rows of one request from the batch.
    pub fn encode(&self, batch: &mut Batch) -> Result<Request, FrameError> {
        let mut scratch = SCRATCH.take();
        let mut request = Request::default();
        while let Some((stamp, cells)) = batch.first().filter(|_| scratch.rows.len() < REQUEST_BYTES) {
            let start = wire::open(&mut scratch.rows, ROWS);
            self.row(stamp, cells, &mut scratch)?;
            if scratch.rows.len() < MAX_REQUEST_BYTES - 8 {
                wire::close(&mut scratch.rows, start);
            } else {
                let row = wire::abandon(&mut scratch.rows, start);
                scratch.flags = Tally::default();
                if request.count > 0 {
                    break;
                }
                request::placeholder(&mut scratch.rows, self, &row, "too_large", &mut request.tally);
            }
            if !scratch.flags.flagged.is_empty() {
                request.tally.merge(std::mem::take(&mut scratch.flags));
            }
            request.tally.count(stamp);
            (request.count, request.last) = (request.count + 1, stamp.position);
            batch.advance();
        }
        request.tally.totals.bytes = scratch.rows.len() as u64;
        if scratch.rows.capacity() + scratch.text.capacity() > 4 * REQUEST_BYTES {
            request.rows = scratch.rows.into_boxed_slice().into();
        } else {
            request.rows = Bytes::copy_from_slice(&scratch.rows);
            scratch.rows.clear();
            SCRATCH.set(scratch);
        }
        Ok(request)
    }

    #[inline]
    fn row(&self, stamp: &Stamp, cells: &[u8], scratch: &mut Scratch) -> Result<(), FrameError> {
        let Scratch { rows: row, text, key, flags: tally } = scratch;
        key.clear();
        key.extend_from_slice(self.key_prefix.as_bytes());
        // A mirror finds the row to delete by its key alone.
        let only_key = self.is_mirror() && matches!(stamp.change, Change::Delete | Change::UpdateDelete);
        let (mut reader, mut exact) = (Reader(cells), Map::new());
        for (number, column) in (1..).zip(&self.columns).take_while(|_| !cells.is_empty()) {
            let (cell, (value, flag)) = match reader.cell(column.width)? {
                _ if only_key && !column.is_key => continue,
                Cell::Null => continue,
                Cell::Value(cell)
                    if column.partitions
                        && let Some(flag) = time::unstreamable(column.kind, cell, SystemTime::now()) =>
                {
                    (cell, (Value::Null, Some(flag)))
                }
                Cell::Value(cell) => (cell, value::convert(column.kind, column.bq_type, cell, text)),
                Cell::Untranslatable(cell) => (cell, value::untranslatable(column.kind, cell, text)),
                Cell::Unchanged => {
                    wire::bytes(row, self.unchanged, column.name.as_bytes());
                    tally.add(&column.source_name, "unchanged_value_gone", 1);
                    continue;
                }
                Cell::Oversize(bytes) => {
                    exact.insert(column.name.clone(), json!({ "omitted_bytes": bytes }));
                    tally.add(&column.source_name, "too_large", 1);
                    continue;
                }
            };
            match value {
                Value::Null => {}
                Value::Integer(value) => wire::integer(row, number, value),
                Value::Float(value) => wire::double(row, number, value),
                Value::Text(value) => wire::bytes(row, number, value),
            }
            if let Some(flag) = flag {
                tally.add(&column.source_name, flag.reason, 1);
                exact.insert(column.name.clone(), flag.exact.into());
            }
            if column.is_key && self.surrogate_key.is_some() {
                let start = key.len();
                key.resize(start + 2 * cell.len() + 1, b'/');
                let _ = const_hex::encode_to_slice(cell, &mut key[start..][..2 * cell.len()]);
            }
        }
        if !reader.0.is_empty() {
            return Err(FrameError::Malformed("a row has more cells than its schema has columns"));
        }
        if !exact.is_empty() {
            wire::bytes(row, self.exact, serde_json::Value::Object(exact).to_string().as_bytes());
        }
        if let Some(number) = self.surrogate_key {
            wire::bytes(row, number, key);
        }
        wire::integer(row, self.last_attnum.0, self.last_attnum.1.into());
        match &self.own {
            Own::History(history) => history.write(row, stamp, cells),
            Own::Mirror(mirror) => mirror.write(row, stamp),
        }
        Ok(())
    }
}

/// The values of an image's key columns. `None` if it lacks one.
pub fn keys_of<'a>(schema: &Schema, image: &'a [u8]) -> Option<Vec<&'a [u8]>> {
    let (mut reader, mut keys) = (Reader(image), Vec::with_capacity(schema.key.len()));
    for column in &schema.columns {
        match reader.cell(column.kind.width()).ok()? {
            _ if !schema.key.contains(&column.attnum) => continue,
            Cell::Value(value) | Cell::Untranslatable(value) => keys.push(value),
            _ => break,
        }
        if keys.len() == schema.key.len() {
            return Some(keys);
        }
    }
    None
}
