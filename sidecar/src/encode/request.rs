//! The rows of one append, and what becomes of a row that BigQuery will not take.

use bq_cdc_protocol::message::{Flagged, Totals};
use bq_cdc_protocol::position::{Lsn, Position};
use bytes::Bytes;

use super::plan::Plan;
use super::{Change, Stamp, wire};

/// The field of `ProtoRows` that holds the rows.
const ROWS: u32 = 1;

/// What some rows add to a table's counts.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub flagged: Vec<Flagged>,
    pub totals: Totals,
}

impl Tally {
    #[cold]
    pub fn add(&mut self, column: &str, reason: &str, count: u64) {
        match self
            .flagged
            .iter_mut()
            .find(|flagged| flagged.column_name == column && flagged.reason == reason)
        {
            Some(flagged) => flagged.count += count,
            None => self.flagged.push(Flagged { column_name: column.into(), reason: reason.into(), count }),
        }
    }

    #[inline]
    pub fn count(&mut self, stamp: &Stamp) {
        match stamp.change {
            Change::Copied { .. } | Change::Resync { .. } | Change::UpdateDelete => return,
            Change::Insert => self.totals.inserts += 1,
            Change::UpdateInsert => self.totals.updates += 1,
            Change::Delete => self.totals.deletes += 1,
            Change::Truncate => self.totals.truncates += 1,
        }
        self.totals.last_commit = Some((Lsn(stamp.position.major), stamp.time));
    }

    pub fn merge(&mut self, other: Tally) {
        self.totals += other.totals;
        for flagged in other.flagged {
            self.add(&flagged.column_name, &flagged.reason, flagged.count);
        }
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    /// The body of a `ProtoRows` message. Empty if a mirror has had to leave out every row.
    pub rows: Bytes,
    pub count: u64,
    pub last: Position,
    pub tally: Tally,
}

impl Request {
    /// Replaces the rows at these indexes, in ascending order, by placeholders.
    /// False if nothing is left to take from them, so the fault is not in their values.
    pub fn replace_refused(&mut self, plan: &Plan, refused: &[usize]) -> bool {
        let mut builder = RequestBuilder::with_capacity(self.rows.len());
        builder.tally = self.tally.clone();
        for (index, row) in wire::fields(&self.rows).enumerate() {
            match refused.binary_search(&index) {
                Ok(_) => builder.push_placeholder(self.last, plan, row.contents, "refused"),
                Err(_) => builder.push(self.last, Some(row.contents), Tally::default()),
            }
        }
        let changed = builder.rows != self.rows;
        if changed {
            *self = Request { count: self.count, ..builder.finish() };
        }
        changed
    }
}

pub(super) struct RequestBuilder {
    rows: Vec<u8>,
    count: u64,
    last: Position,
    pub tally: Tally,
}

impl RequestBuilder {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { rows: Vec::with_capacity(bytes), count: 0, last: Position::default(), tally: Tally::default() }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline]
    pub fn push(&mut self, position: Position, row: Option<&[u8]>, tally: Tally) {
        if let Some(row) = row {
            wire::bytes(&mut self.rows, ROWS, row);
        }
        (self.count, self.last) = (self.count + 1, position);
        for flagged in tally.flagged {
            self.tally.add(&flagged.column_name, &flagged.reason, flagged.count);
        }
    }

    /// Keeps the row's place with its key and our own columns. If that is all it has already,
    /// the key goes too; a mirror has no place for a row without one, and no offsets to keep.
    #[cold]
    pub fn push_placeholder(&mut self, position: Position, plan: &Plan, row: &[u8], reason: &str) {
        let note = format!(r#"{{"_etl_row":"{reason}"}}"#);
        let was_placeholder = wire::fields(row)
            .any(|field| field.number == plan.exact && field.contents.starts_with(br#"{"_etl_row""#));
        let is_kept = |field: &wire::Written| match plan.columns.get(field.number as usize - 1) {
            Some(column) => column.is_key && !was_placeholder,
            None => field.number != plan.exact,
        };
        let mut placeholder: Vec<u8> =
            wire::fields(row).filter(is_kept).flat_map(|field| field.whole).copied().collect();
        wire::bytes(&mut placeholder, plan.exact, note.as_bytes());
        let is_dropped = was_placeholder && plan.is_mirror();
        if !was_placeholder || is_dropped {
            self.tally.add("", if is_dropped { "key_refused" } else { reason }, 1);
        }
        self.push(position, (!is_dropped).then_some(&placeholder), Tally::default());
    }

    pub fn finish(mut self) -> Request {
        self.tally.totals.bytes = self.rows.len() as u64;
        Request { rows: self.rows.into(), count: self.count, last: self.last, tally: self.tally }
    }
}
