//! Applies a table's share of the stream: rows go to the lane, and notes to the state.

use std::collections::VecDeque;
use std::sync::Arc;

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::{Problem, Totals, WriteMode};
use bq_cdc_protocol::position::{Commit, Position, Snapshot};
use bq_cdc_protocol::rows::{Action, Entry, Note, Reader};
use bq_cdc_protocol::schema::Schema;
use bytes::Bytes;

use super::state::generation_of;
use super::target::Target;
use super::{Table, TableState};
use crate::budget::Memory;
use crate::compact;
use crate::encode::{Change, Plan, Stamp, Tally, changes_key};
use crate::failure::Failure;
use crate::lane::{Scope, Writer};
use crate::router::{Feed, Parcel};

/// Segments that are done once so many requests are acknowledged.
struct Receipt {
    requests: u64,
    memory: Vec<Option<Memory>>,
}

pub struct Changes {
    pub table: Arc<Table>,
    pub target: Arc<Target>,
    /// `None` until the first generation begins.
    pub writer: Option<Writer>,
    /// The generations whose commits are written.
    handovers: Vec<(u64, Snapshot)>,
    /// A mirror's last TRUNCATE.
    since: Position,
    /// Of the rows that come next.
    schema: Option<Schema>,
    /// The schemas in the segments being applied that BigQuery may not have seen.
    upcoming: Vec<Schema>,
    plan: Option<Arc<Plan>>,
    /// The state has changed in a way that BigQuery's objects must follow.
    misaligned: bool,
    receipts: VecDeque<Receipt>,
    written: compact::Written,
}

/// The transaction being read, and its generation.
#[derive(Clone, Copy)]
struct Within {
    commit: Commit,
    generation: u64,
}

impl Changes {
    pub async fn open(table: &Arc<Table>, target: &Arc<Target>) -> Result<Self, Failure> {
        let (writer, handovers, since, schema, upcoming, plan, receipts) = Default::default();
        let (table, target) = (Arc::clone(table), Arc::clone(target));
        let mut changes = Self {
            table,
            target,
            writer,
            handovers,
            since,
            schema,
            upcoming,
            plan,
            misaligned: false,
            receipts,
            written: Default::default(),
        };
        changes.follow_generation().await?;
        Ok(changes)
    }

    /// Takes up a generation that has begun.
    pub async fn follow_generation(&mut self) -> Result<(), Failure> {
        let run =
            self.table.journal.state(|state| state.run.as_ref().map(|run| (run.lane, run.first_generation)));
        if let (None, Some((lane, first_generation))) = (&self.writer, run) {
            self.writer = Some(Writer::open(&self.table, lane, Scope::Changes { first_generation }).await?);
        }
        self.plan = None;
        self.read_handovers();
        Ok(())
    }

    fn read_handovers(&mut self) {
        (self.handovers, self.since) = self.table.journal.state(|state| {
            let run = state.written_run(self.table.choices.mode);
            let since = state.physical.as_ref().map(|physical| physical.since);
            (run.map(|run| run.handovers.clone()).unwrap_or_default(), since.unwrap_or_default())
        });
    }

    fn is_mirror(&self) -> bool {
        self.table.choices.mode == WriteMode::CurrentState
    }

    /// Tells the router which segments are in BigQuery, and frees their memory.
    pub fn acknowledge(&mut self, feed: &Feed) {
        let acknowledged = self.writer.as_ref().map_or(0, |writer| writer.counts().1);
        while let Some(receipt) = self.receipts.pop_front_if(|receipt| receipt.requests <= acknowledged) {
            feed.acknowledge(receipt.memory.len());
        }
    }

    /// Applies segments, in as few requests as their schemas allow.
    pub async fn apply(&mut self, segments: Vec<Parcel>) -> Result<(), Failure> {
        self.read_handovers();
        self.upcoming = self.schemas_in(&segments)?;
        for segment in &segments {
            self.table.taps.offer(&segment.entries);
            self.read(&segment.entries).await?;
        }
        self.send().await?;
        if std::mem::take(&mut self.misaligned) {
            // The rows first, so that a view moves to a table that has them.
            self.drain().await?;
            self.target.align().await?;
        }
        if !self.is_mirror() {
            compact::note(&self.table, std::mem::take(&mut self.written));
        }
        let requests = self.writer.as_ref().map_or(0, |writer| writer.counts().0);
        self.receipts.push_back(Receipt {
            requests,
            memory: segments.into_iter().map(|segment| segment.memory).collect(),
        });
        Ok(())
    }

    fn schemas_in(&self, segments: &[Parcel]) -> Result<Vec<Schema>, FrameError> {
        let (mut schemas, mut is_written) = (Vec::new(), false);
        for mut reader in segments.iter().map(|segment| Reader(&segment.entries)) {
            while let Some(entry) = reader.entry()? {
                match entry {
                    Entry::Begin(commit) => is_written = generation_of(&self.handovers, &commit).is_some(),
                    Entry::Note { note: Note::Schema(schema) | Note::Altered { schema, .. }, .. }
                        if is_written =>
                    {
                        schemas.push(schema)
                    }
                    _ => {}
                }
            }
        }
        Ok(schemas)
    }

    async fn read(&mut self, entries: &Bytes) -> Result<(), Failure> {
        let (mut reader, mut within) = (Reader(entries), None);
        while let Some(entry) = reader.entry()? {
            // A mirror that has just gone stale takes no more of the transaction.
            within = within.filter(|_| !self.handovers.is_empty());
            match (entry, within) {
                (Entry::Begin(commit), _) => {
                    within = generation_of(&self.handovers, &commit)
                        .map(|generation| Within { commit, generation });
                }
                (Entry::Row { action, ordinal, old, new }, Some(within)) => {
                    self.row(within, entries, action, ordinal, [old, new])?
                }
                (Entry::Truncate { ordinal }, Some(within)) => {
                    self.truncate(within, entries, ordinal).await?
                }
                (Entry::Note { ordinal, note }, within) => self.note(within, ordinal, note).await?,
                (Entry::Row { .. } | Entry::Truncate { .. }, None) => {}
            }
        }
        Ok(())
    }

    #[inline]
    fn row(
        &mut self,
        within: Within,
        frame: &Bytes,
        action: Action,
        ordinal: u64,
        [old, new]: [&[u8]; 2],
    ) -> Result<(), FrameError> {
        let schema = self.schema.as_ref().ok_or(FrameError::Malformed("a row comes before its schema"))?;
        let mut has_old = action == Action::Delete || !old.is_empty();
        if has_old && self.is_mirror() {
            let Some(differs) = changes_key(schema, old, new) else {
                self.revise(within, |_| {
                    Err("A row was changed while the replica identity did not cover the key.".into())
                });
                return Ok(());
            };
            // An upsert replaces the row, so the old one matters only if it had another key.
            has_old = differs;
        }
        let is_update = action == Action::Update;
        if has_old {
            self.push(
                within,
                if is_update { Change::UpdateDelete } else { Change::Delete },
                ordinal,
                frame,
                old,
            );
        }
        if action != Action::Delete {
            self.push(
                within,
                if is_update { Change::UpdateInsert } else { Change::Insert },
                ordinal,
                frame,
                new,
            );
        }
        Ok(())
    }

    #[inline]
    fn push(
        &mut self,
        Within { commit, generation }: Within,
        change: Change,
        ordinal: u64,
        frame: &Bytes,
        cells: &[u8],
    ) {
        let part = if matches!(change, Change::Insert | Change::UpdateInsert) {
            Position::NEW
        } else {
            Position::OLD
        };
        let stamp = Stamp {
            change,
            position: Position::change(commit.lsn, ordinal, part),
            generation,
            time: commit.time,
        };
        if !self.is_mirror() {
            self.written.add(generation, &commit, change == Change::Truncate);
        }
        if let Some(writer) = self.writer.as_mut().filter(|_| stamp.position >= self.since) {
            writer.push(stamp, frame, cells);
        }
    }

    async fn truncate(&mut self, within: Within, frame: &Bytes, ordinal: u64) -> Result<(), Failure> {
        if !self.is_mirror() {
            self.push(within, Change::Truncate, ordinal, frame, &[]);
            return Ok(());
        }
        // Earlier rows are moot, unless their partition has been detached since.
        if self.table.choices.keep_detached {
            self.send().await?;
            self.drain().await?;
        }
        let (at, table) =
            (Position::change(within.commit.lsn, ordinal, Position::OLD), Arc::clone(&self.table));
        let before = self.since;
        self.revise(within, |state| state.truncate(&table.choices, at));
        if self.since != before {
            let totals = Totals {
                truncates: 1,
                last_commit: Some((within.commit.lsn, within.commit.time)),
                ..Default::default()
            };
            table.journal.count(Tally { totals, ..Default::default() });
            self.writer.iter_mut().for_each(Writer::discard);
            self.plan = None;
        }
        Ok(())
    }

    async fn note(&mut self, within: Option<Within>, ordinal: u64, note: Note) -> Result<(), Failure> {
        let (schema, makeup, fresh) = match note {
            Note::Schema(schema) => (schema, None, Vec::new()),
            Note::Altered { schema, makeup, fresh } => (schema, Some(makeup), fresh),
            Note::Stop(problem) => return within.map_or(Ok(()), |within| Err(self.stop(within, problem))),
            Note::Recopy(reason) => {
                self.send().await?;
                within.inspect(|&within| self.revise(within, |_| Err(reason)));
                return Ok(());
            }
        };
        if self.schema.as_ref() != Some(&schema) {
            self.send().await?;
            self.plan = None;
        }
        if let Some(within) = within {
            let (at, table) =
                (Position::change(within.commit.lsn, ordinal, Position::OLD), Arc::clone(&self.table));
            let described = || table.journal.state(|state| state.run.as_ref().map(|run| run.schema.clone()));
            let before = described();
            self.revise(within, |state| {
                state.describe(&table.choices, at, &schema, makeup.map(|makeup| (makeup, &fresh[..])))
            });
            before.zip(described()).inspect(|(old, new)| table.warn_of_look_alikes(old, new));
        }
        self.schema = Some(schema);
        Ok(())
    }

    /// The table waits before the commit, unless the user has given it up. That a new copy is due is no
    /// such sign: a new filter calls for one too, and the decoder may not have tried that filter yet.
    fn stop(&self, within: Within, problem: Problem) -> Failure {
        let journal = &self.table.journal;
        if !self.is_mirror() && within.commit.lsn < self.table.intent().resynced_at {
            journal.edit(|state| state.run = None);
            journal.log("gap", format!("The changes up to the next copy are left out: {}", problem.message));
        } else {
            journal.set_obstacle(Some(within.commit.lsn));
        }
        problem.into()
    }

    /// Changes the state for something that happened in the newest generation, or calls for
    /// another if `change` gives a reason. What happened in an older one is in the newer copy.
    fn revise(&mut self, within: Within, change: impl FnOnce(&mut TableState) -> Result<(), String>) {
        if self.handovers.last().is_none_or(|&(newest, _)| newest != within.generation) {
            return;
        }
        match self.table.journal.edit_and_compare(change) {
            (Ok(()), differs) => self.misaligned |= differs,
            (Err(reason), _) => self.table.recopy(&reason),
        }
        self.read_handovers();
    }

    async fn send(&mut self) -> Result<(), Failure> {
        let Some(writer) = self.writer.as_mut().filter(|writer| writer.has_rows()) else { return Ok(()) };
        let plan = match &self.plan {
            Some(plan) => plan,
            None => {
                // A history's TRUNCATE can come before any schema, and has no cells.
                let stored =
                    || self.table.journal.state(|state| state.run.as_ref().map(|run| run.schema.clone()));
                let schema = self
                    .schema
                    .clone()
                    .or_else(stored)
                    .ok_or(FrameError::Malformed("rows have no schema"))?;
                self.plan.insert(self.target.plan(&schema, &std::mem::take(&mut self.upcoming)).await?)
            }
        };
        writer.send(plan).await
    }

    pub async fn drain(&mut self) -> Result<(), Failure> {
        match &mut self.writer {
            Some(writer) => writer.drain().await,
            None => Ok(()),
        }
    }
}
