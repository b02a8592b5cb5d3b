//! Compares a polled mirror with its source, to find what no cursor does.
//!
//! It rides on one read, which gets every row and sends those past the cursor as any other read would. Nothing
//! else writes to the table, so BigQuery must then have exactly that read's rows, however busy the source is.

use std::collections::HashMap;

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::schema::Schema;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    Equal,
    Differs {
        /// `None` if they are too many to count.
        rows: Option<u64>,
        /// Whether some of them are in the source, so that the cursor should have found them.
        were_missed: bool,
    },
    /// BigQuery could not be asked.
    Unknown,
}

impl Reconciliation {
    pub(super) fn new(schema: &Schema) -> Self {
        Self { schema: schema.clone(), sketch: Sketch::new(sketch::width_for(0)), winners: HashMap::new() }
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
        let is_placeholder = |&(Digest { key, row }, count): &(Digest, i64)| key == row && count > 0;
        let keys = contents.rows.chunk_by(|one, other| one.0.key == other.0.key);
        let differing: Vec<_> =
            keys.filter(|rows| rows.len() == 1 || !rows.iter().any(is_placeholder)).collect();
        match differing.is_empty() && contents.is_complete {
            true => Finding::Equal,
            false => Finding::Differs {
                rows: contents.is_complete.then_some(differing.len() as u64),
                were_missed: differing.iter().copied().flatten().any(|&(_, count)| count < 0),
            },
        }
    }
}

impl Finding {
    /// Why the table has to be read again, if it has.
    pub(super) fn reason(self) -> Option<String> {
        Some(match self {
            Self::Equal => return None,
            Self::Differs { rows: Some(1), .. } => "A reconciliation found a row that differs.".into(),
            Self::Differs { rows: Some(rows), .. } => {
                format!("A reconciliation found {rows} rows that differ.")
            }
            Self::Differs { rows: None, .. } => "A reconciliation found many rows that differ.".into(),
            Self::Unknown => "A reconciliation was due, and BigQuery could not be queried.".into(),
        })
    }
}
