//! Compares a polled mirror with its source, to find what no cursor does.
//!
//! It rides on one read, which gets every row and sends those past the cursor as any other read would. Nothing
//! else writes to the table, so BigQuery must then have exactly that read's rows, however busy the source is.

use std::collections::HashMap;

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::schema::Schema;
use bq_cdc_protocol::verify::MAX_REPAIRED_KEYS;

use super::deduplicator::MAX_KEYS;
use crate::scheduler::Table;
use crate::state::TableState;
use crate::verify::digest::{self, Digest, Digester};
use crate::verify::replica::Replica;
use crate::verify::sketch::{self, Sketch};

pub struct Reconciliation {
    schema: Schema,
    /// It has each row of the source with a count of minus one.
    sketch: Sketch,
    /// By key, the cursor and the hash of the row that counts. A view can have a key twice.
    winners: HashMap<u64, (i64, u64)>,
}

/// A query has room for the hashes of so many keys.
const MAX_MENDED_KEYS: usize = 4 * MAX_REPAIRED_KEYS;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    Equal,
    /// By the hashes of their keys, in order: the rows that the source does not have, and those that the
    /// cursor should have found.
    Differs {
        extra: Vec<u64>,
        missed: Vec<u64>,
    },
    /// Too many differ to mend them one by one.
    Many {
        were_missed: bool,
    },
    /// BigQuery could not be asked.
    Unknown,
}

impl Reconciliation {
    /// It can name some 4% of `rows`, and at least a thousand.
    pub(super) fn new(schema: &Schema, rows: u64) -> Self {
        Self {
            schema: schema.clone(),
            sketch: Sketch::new(sketch::width_for(rows / 4)),
            winners: HashMap::new(),
        }
    }

    /// Takes in rows of the source, each with its cursor.
    pub(super) fn subtract(&mut self, rows: &[(i64, &[u8])]) -> Result<(), FrameError> {
        let mut digester = Digester::new(&self.schema);
        for &(cursor, cells) in rows {
            let (digest, has_room) = (digester.digest(cells)?.0, self.winners.len() < MAX_KEYS);
            match self.winners.get_mut(&digest.key) {
                Some((highest, _)) if cursor < *highest => continue,
                Some(winner) => {
                    let (_, row) = std::mem::replace(winner, (cursor, digest.row));
                    self.sketch.add(Digest { row, ..digest }, 1);
                }
                None => self.winners.extend(has_room.then_some((digest.key, (cursor, digest.row)))),
            }
            self.sketch.add(digest, -1);
        }
        Ok(())
    }

    /// For [`Self::judge`]. `None` if the table has lost its generation.
    pub fn query(&self, table: &Table) -> Option<String> {
        let replica = Replica::of(table, &table.state(TableState::clone), &[], Lsn(0))?;
        Some(self.sketch.query(&digest::query(&self.schema, &replica)))
    }

    pub fn judge(&self, answer: &[Vec<Option<String>>]) -> Finding {
        let mut sketch = self.sketch.clone();
        if sketch.add_answer(answer).is_none() {
            return Finding::Unknown;
        }
        let mut contents = sketch.read();
        contents.rows.sort_unstable();
        // BigQuery would refuse the row behind a placeholder again.
        let is_placeholder = |&(digest, count): &(Digest, i64)| digest.is_placeholder() && count > 0;
        let (mut extra, mut missed) = (Vec::new(), Vec::new());
        for rows in contents.rows.chunk_by(|one, other| one.0.key == other.0.key) {
            match rows.iter().any(|&(_, count)| count < 0) {
                true if rows.iter().any(is_placeholder) => {}
                true => missed.push(rows[0].0.key),
                false => extra.push(rows[0].0.key),
            }
        }
        match extra.len() + missed.len() {
            0 if contents.is_complete => Finding::Equal,
            ..=MAX_MENDED_KEYS if contents.is_complete => Finding::Differs { extra, missed },
            _ => Finding::Many { were_missed: !missed.is_empty() },
        }
    }
}

impl Finding {
    /// Why the table has to be copied again, if it has.
    pub(super) fn reason(&self) -> Option<&'static str> {
        match self {
            Self::Equal | Self::Differs { .. } => None,
            Self::Many { .. } => Some("A reconciliation found many rows that differ."),
            Self::Unknown => Some("A reconciliation was due, and BigQuery could not be queried."),
        }
    }
}
