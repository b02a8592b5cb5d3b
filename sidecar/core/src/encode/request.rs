//! The rows of one append, and what becomes of a row that BigQuery will not take.

use bq_cdc_protocol::message::{Flagged, Totals};
use bq_cdc_protocol::position::{Lsn, Position};
use bytes::Bytes;

use super::plan::Plan;
use super::{Change, Stamp, wire};

/// The field of `ProtoRows` that holds the rows.
pub(super) const ROWS: u32 = 1;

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
            Change::Copied | Change::Resync | Change::Repaired | Change::Removed | Change::UpdateDelete => {
                return;
            }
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

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The next row is left out, because it grows far past its cells.
    pub is_outgrown: bool,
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
        let (mut rows, mut tally) = (Vec::with_capacity(self.rows.len()), self.tally.clone());
        for (index, row) in wire::fields(&self.rows).enumerate() {
            match refused.binary_search(&index) {
                Ok(_) => placeholder(&mut rows, plan, row.contents, "refused", &mut tally),
                Err(_) => rows.extend_from_slice(row.whole),
            }
        }
        let changed = rows != self.rows;
        if changed {
            tally.totals.bytes = rows.len() as u64;
            (self.rows, self.tally) = (rows.into(), tally);
        }
        changed
    }
}

/// Keeps the row's place with its key, its partition and our own columns. If that is all it has already,
/// the key goes too; a mirror has no place for a row without one, and no offsets to keep.
#[cold]
pub(super) fn placeholder(rows: &mut Vec<u8>, plan: &Plan, row: &[u8], reason: &str, tally: &mut Tally) {
    let note = format!(r#"{{"_etl_row":"{reason}"}}"#);
    let was_placeholder = wire::fields(row)
        .any(|field| field.number == plan.exact && field.contents.starts_with(br#"{"_etl_row""#));
    let is_kept = |field: &wire::Written| match plan.columns.get(field.number as usize - 1) {
        Some(column) => column.is_tableoid || column.is_key && !was_placeholder,
        None => field.number != plan.exact,
    };
    let mut placeholder: Vec<u8> =
        wire::fields(row).filter(is_kept).flat_map(|field| field.whole).copied().collect();
    wire::bytes(&mut placeholder, plan.exact, note.as_bytes());
    if was_placeholder && plan.is_mirror() {
        return tally.add("", "key_refused", 1);
    } else if !was_placeholder {
        tally.add("", reason, 1);
    }
    wire::bytes(rows, ROWS, &placeholder);
}
