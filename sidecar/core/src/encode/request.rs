//! The rows of one append, and what becomes of a row that BigQuery will not take.

use bq_cdc_protocol::message::{Flagged, Totals};
use bq_cdc_protocol::position::{Lsn, Position};
use bytes::Bytes;

use super::plan::Plan;
use super::{Change, Stamp, wire};

/// The field of `ProtoRows` that holds the rows.
pub(super) const ROWS: u32 = 1;
pub(super) const VALUE_GONE: &str = "unchanged_value_gone";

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

    /// The last commit and its time, if one of the rows lacks a value that an earlier row has.
    pub fn lacks_values_until(&self) -> Option<(Lsn, i64)> {
        self.flagged.iter().find(|flagged| flagged.reason == VALUE_GONE)?;
        self.totals.last_commit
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
    /// The body of a `ProtoRows` message.
    pub rows: Bytes,
    pub count: u64,
    pub last: Position,
    pub tally: Tally,
    /// The first and the last hour since 2000 among the times that its rows are partitioned by.
    pub hours: Option<(i64, i64)>,
}

impl Request {
    /// The request with placeholders for the rows at these indexes, in ascending order.
    /// `None` if one of them is a placeholder already, so the fault is not in the values that can go.
    pub fn with_placeholders(&self, plan: &Plan, refused: &[usize]) -> Option<Self> {
        let (mut rows, mut tally) = (Vec::with_capacity(self.rows.len()), self.tally.clone());
        let is_note = |field: wire::Written| {
            field.number == plan.exact && field.contents.starts_with(br#"{"_etl_row""#)
        };
        for (index, row) in wire::fields(&self.rows).enumerate() {
            match refused.binary_search(&index) {
                Ok(_) if wire::fields(row.contents).any(is_note) => return None,
                Ok(_) => placeholder(&mut rows, plan, row.contents, "refused", &mut tally),
                Err(_) => rows.extend_from_slice(row.whole),
            }
        }
        tally.totals.bytes = rows.len() as u64;
        (rows != self.rows).then(|| Self { rows: rows.into(), tally, ..self.clone() })
    }
}

/// Keeps the row's place with its key, its partition and our own columns.
#[cold]
pub(super) fn placeholder(rows: &mut Vec<u8>, plan: &Plan, row: &[u8], reason: &str, tally: &mut Tally) {
    let is_kept = |field: &wire::Written| match plan.columns.get(field.number as usize - 1) {
        Some(column) => column.is_tableoid || column.is_key,
        None => field.number != plan.exact,
    };
    let mut placeholder: Vec<u8> =
        wire::fields(row).filter(is_kept).flat_map(|field| field.whole).copied().collect();
    wire::bytes(&mut placeholder, plan.exact, format!(r#"{{"_etl_row":"{reason}"}}"#).as_bytes());
    tally.add("", reason, 1);
    wire::bytes(rows, ROWS, &placeholder);
}
