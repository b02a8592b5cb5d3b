//! One read of a polled source, and what it means for the table's state.
//!
//! A read either begins a generation, which the view moves to once BigQuery has all of it, or
//! upserts into the present one. Its cursor is stored only after the last acknowledgement, so a
//! read that ends early, for whatever reason, is repeated as a whole. So is a reconciliation, until the read after it
//! has sent the rows that it found missing.

use std::sync::Arc;

use bq_cdc_protocol::poll::Mark;
use bq_cdc_protocol::position::Position;
use bq_cdc_protocol::scan::{self, Began, Scope};

use super::deduplicator::{Deduplicator, Known, Missed};
use super::polled_rows::{Earlier, PolledRows, with_key};
use super::reconciliation::{Finding, Reconciliation};
use crate::delivery::{Streams, Transport};
use crate::failure::Failure;
use crate::scheduler::Table;
use crate::state::{Beginning, Cursor, Polled, TableState};
use crate::time::Time;

pub struct Read {
    table: Arc<Table>,
    began: Began,
    source: scan::Polled,
    /// The calls of `bq_cdc.resync` that came before it.
    resyncs: i64,
    /// In microseconds.
    look_back: i64,
    cursor: Cursor,
    /// It upserts into the present generation.
    pub is_increment: bool,
    /// It is an increment that gets every row.
    reconciles: bool,
    /// When the read began that compared them: this one, or the one whose missed rows it sends.
    compared_at: i64,
    /// It replaces a whole table that nothing was wrong with, which is not worth an event.
    is_routine: bool,
}

impl Read {
    pub fn new(table: &Arc<Table>, began: Began, source: scan::Polled, resyncs: i64) -> Self {
        let is_increment = source.scale.is_some() && follow(table, &began, &source);
        let polling = table.intent().polling;
        let look_back_s = polling.map_or(0, |polling| polling.look_back_s);
        let is_in_doubt = |TableState { poll, .. }: &TableState| {
            poll.parts != source.parts
                || polling.is_some_and(|polling| poll.is_reconciliation_due(&polling, began.snapshot.time))
        };
        Self {
            table: Arc::clone(table),
            resyncs,
            look_back: look_back_s.saturating_mul(1_000_000) as i64,
            cursor: if is_increment {
                table.state(|state| state.poll.cursor.clone())
            } else {
                Cursor::default()
            },
            is_increment,
            reconciles: is_increment && table.state(is_in_doubt),
            compared_at: began.snapshot.time,
            is_routine: source.scale.is_none() && table.state(TableState::is_polled_up_to_date),
            began,
            source,
        }
    }

    fn start(&self) -> Option<i64> {
        self.cursor.from(self.source.scale?, self.look_back)
    }

    pub fn scope(&self) -> Scope {
        match self.is_increment {
            true => Scope::Since { from: self.start(), with_earlier: self.reconciles },
            false => Scope::Everything,
        }
    }

    /// Begins the generation of a read that is no increment. `seen` is the highest that BigQuery has.
    pub fn begin(&self, seen: Option<u64>) {
        let table = &self.table;
        let began = Began { schema: with_key(&self.began.schema), ..self.began.clone() };
        let at = Beginning {
            owner: &table.server().owner,
            slot_incarnation: 0,
            known_until: None,
            seen,
            delivered: began.snapshot.wal_end,
        };
        let generation = table.edit(|state| state.begin(&table.choices, began, &at));
        if !self.is_routine {
            table.log("copy_started", format!("Generation {generation} began."));
        }
    }

    /// The machine for the read's rows. `known` is what the last read returned, if it was complete.
    pub fn open<T: Transport>(
        &mut self,
        streams: &Arc<Streams<T>>,
        mut known: Known,
        now: Time,
    ) -> Result<PolledRows<T>, Failure> {
        let missed = known.missed.take().filter(|missed| missed.parts == self.source.parts);
        if let Some(missed) = missed.as_ref().filter(|_| self.reconciles) {
            self.compared_at = missed.found_at;
        }
        let is_true = self.is_increment && missed.is_none();
        let deduplicator = Deduplicator::new(if is_true { known } else { Known::default() });
        let mut rows =
            PolledRows::new(&self.table, streams, &self.began, self.is_increment, deduplicator, now)?;
        let compare = || {
            Earlier::Compare(Reconciliation::new(
                &self.began.schema,
                self.table.state(|state| state.copied_rows),
            ))
        };
        rows.earlier = self
            .reconciles
            .then(|| (missed.map_or_else(compare, |missed| Earlier::Send(missed.keys)), self.start()));
        Ok(rows)
    }

    /// BigQuery has all the rows. The table's objects have to be reconciled before [`Self::finish`].
    pub fn complete(&self) {
        self.table.edit(TableState::complete_physical);
    }

    /// Stores the cursor, and returns the rows that the next read need not send. `finding` is that
    /// of [`PolledRows::reconciliation`].
    pub fn finish<T: Transport>(
        mut self,
        rows: PolledRows<T>,
        highest: Option<Mark>,
        finding: Option<Finding>,
    ) -> Known {
        let ((deduplicator, count), scale, time) =
            (rows.finish(), self.source.scale, self.began.snapshot.time);
        if !self.is_increment && !self.is_routine {
            self.table.log("copy_complete", format!("{count} rows were copied."));
        }
        let is_enough = scale.is_none_or(|scale| self.cursor.advance(scale, self.look_back, time, highest));
        let mut known = if scale.is_some() { deduplicator.finish(self.start()) } else { Known::default() };
        let reason = finding.as_ref().and_then(Finding::reason);
        reason.iter().for_each(|reason| self.table.recopy(reason));
        if let Some(Finding::Differs { extra, missed }) = &finding {
            let (removed, sent) = (extra.len(), missed.len());
            let detail =
                format!("A reconciliation has removed {removed} rows, and found {sent} to send again.");
            self.table.log("repair", detail);
            known.missed = (sent > 0).then(|| Missed {
                keys: missed.clone(),
                parts: self.source.parts.clone(),
                found_at: time,
            });
        }
        let is_mended = reason.is_none() && known.missed.is_none();
        self.table.edit(|state| {
            let before = &state.poll;
            // The cursor is not to blame for what DDL has done.
            let has_missed = match &finding {
                Some(Finding::Differs { missed, .. }) => {
                    !missed.is_empty() && before.parts == self.source.parts
                }
                Some(Finding::Many { were_missed }) => *were_missed && before.parts == self.source.parts,
                Some(Finding::Equal) => false,
                Some(Finding::Unknown) | None => before.has_missed && before.resyncs == self.resyncs,
            };
            if !self.is_increment {
                state.finish_copy(count);
            }
            state.poll = Polled {
                read_at: (is_enough && is_mended).then_some(time),
                resyncs: self.resyncs,
                definition: self.source.definition.clone(),
                cursor: self.cursor.clone(),
                sequence: state.poll.sequence,
                parts: self.source.parts.clone(),
                reconciled_at: if self.is_increment && !self.reconciles {
                    state.poll.reconciled_at
                } else {
                    known.missed.is_none().then_some(self.compared_at)
                },
                has_missed,
            };
        });
        known
    }
}

/// Takes up a renamed or dropped column and changed comments. False if the source needs a new generation.
fn follow(table: &Table, began: &Began, source: &scan::Polled) -> bool {
    let outcome = table.edit(|state| {
        let Some(run) = state.sound_run().filter(|_| state.is_polled_up_to_date()) else { return Ok(()) };
        if let Some(new) = began.schema.columns.iter().find(|new| run.schema.column(new.attnum).is_none()) {
            // No cursor has moved for the values that it has in the rows that are there.
            return Err(format!("It gained the column \"{}\".", new.name));
        }
        let settled = Some((began.relation_info.clone(), &[][..]));
        state.describe(&table.choices, Position::default(), &began.schema, settled)?;
        match state.poll.definition == source.definition {
            true => Ok(()),
            false => Err("Its definition changed, or it was truncated or rewritten.".into()),
        }
    });
    if let Err(reason) = outcome {
        table.recopy(&reason);
    }
    table.state(TableState::is_polled_up_to_date)
}
