//! Writes rows by their plan, straight into a request.

use std::cell::RefCell;

use bq_cdc_bigquery_types::MAX_REQUEST_BYTES;
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::rows::{Cell, Reader};
use bytes::Bytes;
use serde_json::{Map, json};

use super::convert::{convert, untranslatable};
use super::key::{extend_key, narrowed};
use super::plan::{Own, Plan, Planned};
use super::request::{self, ROWS, Request, Tally, VALUE_GONE};
use super::value::Value;
use super::{Batch, Change, Stamp, time, wire};

/// A request ends with the row that takes it past this. Google advises over a megabyte.
const REQUEST_BYTES: usize = 1 << 20;
/// A row that comes out this much larger than twice its cells needs memory of its own.
const GROWTH_BYTES: usize = 256 << 10;

/// Buffers that are used again.
#[derive(Default)]
struct Scratch {
    /// The request, which is then copied out at its exact size.
    rows: Vec<u8>,
    text: Vec<u8>,
    now: i64,
    /// See [`Request::hours`].
    hours: Option<(i64, i64)>,
    // These are of one row.
    /// The size of the request at which the row is given up.
    limit: usize,
    key: Vec<u8>,
    exact: Map<String, serde_json::Value>,
    exact_bytes: usize,
    flags: Tally,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

impl Plan {
    /// Takes the rows of one request from the batch. `now` is in microseconds since 2000.
    ///
    /// It ends before a row that grows far past its cells, unless that is the first and `may_grow`.
    pub fn encode(&self, batch: &mut Batch, now: i64, may_grow: bool) -> Result<Request, FrameError> {
        let mut scratch = Scratch { now, ..SCRATCH.take() };
        let mut request = Request::default();
        while let Some((stamp, cells)) = batch.first().filter(|_| scratch.rows.len() < REQUEST_BYTES) {
            let start = wire::open(&mut scratch.rows, ROWS);
            let usual = start + 2 * cells.len() + GROWTH_BYTES;
            scratch.limit =
                if may_grow && request.count == 0 { MAX_REQUEST_BYTES } else { usual.min(MAX_REQUEST_BYTES) };
            self.row(stamp, cells, &mut scratch)?;
            if scratch.limit < MAX_REQUEST_BYTES && scratch.rows.len() >= scratch.limit {
                wire::abandon(&mut scratch.rows, start);
                (scratch.flags, request.is_outgrown) = (Tally::default(), true);
                break;
            } else if scratch.rows.len() < MAX_REQUEST_BYTES - 8 {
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
        request.hours = scratch.hours.take();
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
        if stamp.change == Change::Removed {
            scratch.rows.extend_from_slice(cells);
            self.finish_row(stamp, cells, &mut scratch.rows);
            return Ok(());
        }
        scratch.key.clear();
        scratch.exact_bytes = 0;
        // A mirror finds the row to delete by its key alone.
        let only_key = self.is_mirror() && matches!(stamp.change, Change::Delete | Change::UpdateDelete);
        let (mut reader, columns) = (Reader(cells), if cells.is_empty() { &[] } else { &self.columns[..] });
        for (index, column) in columns.iter().enumerate() {
            let number = index as u32 + 1;
            let cell = if only_key && !column.is_key {
                reader.cell(column.width).map(|_| None)?
            } else if let Some(cell) = column.shortcut.write(&mut reader, number, &mut scratch.rows) {
                Some(cell)
            } else {
                self.cell(column, number, reader.cell(column.width)?, scratch)
            };
            if let Some(cell) = cell.filter(|_| column.is_key && self.surrogate_key.is_some()) {
                extend_key(&mut scratch.key, column.narrowed_to.map_or(cell, |least| narrowed(cell, least)));
            }
        }
        if !reader.0.is_empty() {
            return Err(FrameError::Malformed("a row has more cells than its schema has columns"));
        }
        let Scratch { rows: row, key, exact, text, .. } = scratch;
        if !exact.is_empty() {
            text.clear();
            // It fails only at the cap, and then the row is too large.
            let _ = serde_json::to_writer(wire::Capped(text), &std::mem::take(exact));
            wire::bytes(row, self.exact, text);
        }
        if let Some(number) = self.surrogate_key {
            wire::head(row, number, self.key_prefix.len() + key.len());
            row.extend_from_slice(self.key_prefix.as_bytes());
            row.extend_from_slice(key);
        }
        self.finish_row(stamp, cells, row);
        Ok(())
    }

    #[inline(always)]
    fn finish_row(&self, stamp: &Stamp, cells: &[u8], row: &mut Vec<u8>) {
        wire::integer(row, self.last_attnum.0, self.last_attnum.1.into());
        match &self.own {
            Own::History(history) => history.write(row, stamp, &self.anchor, cells),
            Own::Mirror(mirror) => mirror.write(row, stamp, &self.anchor),
        }
    }

    /// Writes any cell, and gives its bytes if it has a value.
    #[inline(never)]
    fn cell<'a>(
        &self,
        column: &Planned,
        number: u32,
        cell: Cell<'a>,
        scratch: &mut Scratch,
    ) -> Option<&'a [u8]> {
        let Scratch { rows: row, text, exact, exact_bytes, flags, now, limit, hours, .. } = scratch;
        // At most its key will be sent, and its other values could grow without bound.
        if row.len() + *exact_bytes >= *limit && !column.is_key && !column.is_tableoid {
            return None;
        }
        let (cell, (value, flag)) = match cell {
            Cell::Null => return None,
            Cell::Value(cell)
                if column.partitions
                    && let Some(flag) = time::unstreamable(column.kind, cell, *now) =>
            {
                (cell, (Value::Null, Some(flag)))
            }
            Cell::Value(cell) => {
                if let Some(hour) = column.partitions.then(|| time::hour(cell)).flatten() {
                    *hours =
                        Some(hours.map_or((hour, hour), |(first, last)| (first.min(hour), last.max(hour))));
                }
                (cell, convert(column.kind, column.bq_type, cell, text))
            }
            Cell::Untranslatable(cell) => (cell, untranslatable(column.kind, cell, text)),
            Cell::Unchanged => {
                wire::bytes(row, self.unchanged, column.name.as_bytes());
                flags.add(&column.source_name, VALUE_GONE, 1);
                return None;
            }
            Cell::Oversize(bytes) => {
                exact.insert(column.name.clone(), json!({ "omitted_bytes": bytes }));
                flags.add(&column.source_name, "too_large", 1);
                return None;
            }
        };
        match value {
            Value::Null => {}
            Value::Integer(value) => wire::integer(row, number, value),
            Value::Float(value) => wire::double(row, number, value),
            Value::Text(value) => wire::bytes(row, number, value),
        }
        if let Some(flag) = flag {
            flags.add(&column.source_name, flag.reason, 1);
            *exact_bytes += flag.exact.len();
            exact.insert(column.name.clone(), flag.exact.into());
        }
        Some(cell)
    }
}
