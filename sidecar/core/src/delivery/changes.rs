//! Applies a table's share of the stream: rows go to the writer, and notes to the state.

use std::collections::VecDeque;
use std::sync::Arc;

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::{Problem, Totals};
use bq_cdc_protocol::names;
use bq_cdc_protocol::position::{Commit, Lsn, Moment, Position, Snapshot};
use bq_cdc_protocol::rows::{Action as RowAction, Entry, Note, Reader};
use bq_cdc_protocol::schema::{RelationInfo, Schema};
use bytes::Bytes;

use super::recovery::Scope;
use super::streams::{Streams, Transport};
use super::writer::{Action, Step, Writer, Writes};
use crate::encode::{Change, Stamp, Tally, changes_key, leaf_of};
use crate::failure::{Failure, Pending};
use crate::scheduler::{Feed, Item, Memory, Orders, Parcel, Table};
use crate::state::backlog::Written;
use crate::state::{Damage, Run, TableState, generation_of};
use crate::time::Time;

/// Segments that are done once so many requests are acknowledged.
struct Receipt {
    requests: u64,
    memory: Vec<Option<Memory>>,
}

/// The transaction being read, and its generation.
#[derive(Clone, Copy)]
struct Within {
    commit: Commit,
    generation: u64,
}

pub struct Changes<T: Transport> {
    table: Arc<Table>,
    streams: Arc<Streams<T>>,
    /// `None` until the first generation begins.
    writer: Option<Writer<T>>,
    /// The newest generation that has been taken up.
    generation: Option<u64>,
    /// The generations whose commits are written.
    handovers: Vec<(u64, Snapshot)>,
    /// A mirror's last TRUNCATE.
    since: Position,
    /// The partitions that rows are expected from, in order. `None` if they may be from any.
    leaves: Option<Vec<u32>>,
    /// Those include one that is expected only of the commit being read.
    has_doubted: bool,
    /// No copy or repair relies on the stream for the rows that move past it.
    is_settled: bool,
    /// See [`Table::vouched`].
    vouched: Option<Moment>,
    /// Of the rows that come next.
    schema: Option<Schema>,
    /// The schemas in the segments being applied that BigQuery may not have seen.
    upcoming: Vec<Schema>,
    /// The segments being applied, and what is left to read of them.
    batch: Vec<Parcel>,
    unread: VecDeque<Bytes>,
    within: Option<Within>,
    /// The state or the placement has changed in a way that BigQuery's objects must follow.
    must_reconcile: bool,
    /// A mirror's table that a TRUNCATE has called for, and that BigQuery has not been asked to make.
    unmade: Option<String>,
    placements: u64,
    receipts: VecDeque<Receipt>,
    written: Written,
}

impl<T: Transport> Writes<T> for Changes<T> {
    fn writer(&mut self) -> Option<&mut Writer<T>> {
        self.writer.as_mut()
    }
}

impl<T: Transport> Changes<T> {
    /// The table's objects have been reconciled under these orders.
    pub fn new(table: &Arc<Table>, streams: &Arc<Streams<T>>, orders: Orders) -> Self {
        Self {
            table: Arc::clone(table),
            streams: Arc::clone(streams),
            writer: None,
            generation: None,
            handovers: Vec::new(),
            since: Position::default(),
            leaves: None,
            has_doubted: false,
            is_settled: false,
            vouched: None,
            schema: None,
            upcoming: Vec::new(),
            batch: Vec::new(),
            unread: VecDeque::new(),
            within: None,
            must_reconcile: false,
            unmade: None,
            placements: orders.placements,
            receipts: VecDeque::new(),
            written: Written::default(),
        }
    }

    /// Takes up the newest generation, and recovers the lanes of its run.
    pub fn poll_open(&mut self, now: Time) -> Step<()> {
        let (generation, run) = self.table.state(|state| {
            (state.generation, state.run.as_ref().map(|run| (run.lane_set, run.first_generation)))
        });
        if let (None, Some((set, first_generation))) = (&self.writer, run) {
            let scope = Scope::Changes { first_generation };
            self.writer = Some(Writer::new(&self.table, &self.streams, set, scope, now)?);
        }
        let Some(writer) = &mut self.writer else { return Ok(()) };
        if std::mem::replace(&mut self.generation, generation) != generation {
            writer.forget_plan();
        }
        writer.poll_recover()
    }

    fn read_handovers(&mut self) {
        (self.handovers, self.since) = self.table.state(|state| {
            let handovers = state.written_run(self.table.choices.mode).map(|run| run.handovers.clone());
            let since = state.physical.as_ref().map(|physical| physical.since);
            (handovers.unwrap_or_default(), since.unwrap_or_default())
        });
        self.is_settled = self.table.state(|state| state.complete_generation().is_some());
        self.vouched = self.table.vouched();
        self.leaves = self.table.state(|state| {
            let run =
                state.sound_run().filter(|run| run.names_partitions && !self.table.choices.keep_detached)?;
            Some(run.relation_info.leaves.clone())
        });
    }

    pub fn has_room(&self) -> bool {
        self.writer.as_ref().is_none_or(Writer::has_room)
    }

    /// Takes this item of the feed, and those that are waiting: none when idle, and many under load. `watch` sees
    /// each item first. [`Self::poll`] must be done with the last. False if the feed has ended.
    pub fn gather(
        &mut self,
        first: Item,
        feed: &Feed,
        mut watch: impl FnMut(&Item),
    ) -> Result<bool, Failure> {
        let (enough, mut bytes) = (self.writer.as_ref().map_or(0, Writer::round_bytes), 0);
        if matches!(first, Item::End) {
            return Ok(false);
        }
        let mut next = Some(first);
        while let Some(item) = next.take_if(|item| !matches!(item, Item::End)) {
            watch(&item);
            match item {
                Item::Joined(note) => self.unread.push_back(note),
                Item::Segment(parcel) => {
                    bytes += parcel.entries.len();
                    self.unread.push_back(parcel.entries.clone());
                    self.batch.push(parcel);
                }
                Item::Following | Item::End => {}
            }
            next = if bytes < enough { feed.try_next() } else { None };
        }
        self.read_handovers();
        self.upcoming = self.schemas_in(&self.batch)?;
        Ok(true)
    }

    /// Applies the segments, in as few requests as their schemas allow, and acknowledges those that are
    /// in BigQuery.
    pub fn poll(&mut self, feed: &Feed, now: Time) -> Step<()> {
        self.acknowledge(feed);
        self.poll_open(now)?;
        if !self.unread.is_empty()
            && !self.batch.is_empty()
            && self.table.is_mirror()
            && self.table.take_fencing_turn(now)
        {
            return Err(Pending::Action(Action::RenewEpoch));
        }
        while let Some(entries) = self.unread.front().cloned() {
            self.read(&entries, now)?;
            self.unread.pop_front();
            self.within = None;
        }
        self.send(now)?;
        let placements = self.table.orders().placements;
        self.must_reconcile |= std::mem::replace(&mut self.placements, placements) != placements;
        if self.must_reconcile {
            // The rows first, so that a view moves to a table that has them.
            self.drain()?;
            (self.must_reconcile, self.unmade) = (false, None);
            return Err(Pending::Action(Action::Reconcile));
        }
        if !self.batch.is_empty() {
            let requests = self.writer.as_ref().map_or(0, Writer::submitted);
            let memory = self.batch.drain(..).map(|segment| segment.memory).collect();
            self.receipts.push_back(Receipt { requests, memory });
            self.acknowledge(feed);
        }
        if self.table.blocking_commit().is_some() && self.awaited_lsn().is_none() {
            self.table.set_blocking_commit(None);
            self.table.set_problem(None);
        }
        Ok(())
    }

    /// [`Self::poll`] wants to be called once the table's acknowledged LSN is here, past the commit that blocked it.
    pub fn awaited_lsn(&self) -> Option<Lsn> {
        let commit = self.table.blocking_commit()?;
        let takes_changes = self.table.state(|state| state.written_run(self.table.choices.mode).is_some());
        (takes_changes && self.table.acknowledged_lsn() <= commit).then_some(Lsn(commit.0 + 1))
    }

    /// The feed has ended. Waits for what is in flight, and leaves the lanes so that they need no recovery.
    pub fn poll_finish(&mut self, feed: &Feed, now: Time) -> Step<()> {
        self.drain()?;
        self.acknowledge(feed);
        self.writer.as_mut().map_or(Ok(()), |writer| writer.poll_finish(false, now))
    }

    fn acknowledge(&mut self, feed: &Feed) {
        let acknowledged = self.writer.as_ref().map_or(0, Writer::acknowledged);
        while let Some(receipt) = self.receipts.pop_front_if(|receipt| receipt.requests <= acknowledged) {
            feed.acknowledge(receipt.memory.len());
        }
    }

    /// Tells a history's compaction of the commits, which must come before their rows are sent.
    fn note_backlog(&mut self) {
        let (table, written) = (&self.table, std::mem::take(&mut self.written));
        if written.is_empty() {
            return;
        }
        let mut in_flight = table.in_flight.lock();
        in_flight.add(&written, table.acknowledged_lsn());
        // An edit copies the table's whole state, and few batches need one.
        let before = table.state(|state| state.compaction.backlog);
        let mut after = before;
        after.note(&written);
        if after != before || table.state(|state| state.compaction.shortcuts.misses(&written)) {
            table.edit(|state| {
                state.compaction.backlog.note(&written);
                state.compaction.shortcuts.note(&written);
            });
        }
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

    /// Reads the first of the unread segments. An entry that has to wait is left to be read again.
    fn read(&mut self, entries: &Bytes, now: Time) -> Step<()> {
        let mut reader = Reader(entries);
        loop {
            let left = reader.0.len();
            let Some(entry) = reader.entry()? else { return Ok(()) };
            // A mirror that has just gone stale takes no more of the transaction.
            let applied = match (entry, self.within.filter(|_| !self.handovers.is_empty())) {
                (Entry::Row { action, ordinal, old, new }, Some(within)) => {
                    self.row(within, entries, action, ordinal, [old, new])?;
                    continue;
                }
                (Entry::Begin(mut commit), _) => {
                    // The clock has been set back. Readers have been told that they have all up to that time.
                    if let Some(vouched) = self.vouched.filter(|vouched| vouched.lsn <= commit.lsn) {
                        commit.time = commit.time.max(vouched.time + 1);
                    }
                    if std::mem::take(&mut self.has_doubted) {
                        self.read_handovers();
                    }
                    let generation = generation_of(&self.handovers, &commit);
                    self.within = generation.map(|generation| Within { commit, generation });
                    continue;
                }
                (Entry::Row { .. } | Entry::Truncate { .. }, None) => continue,
                (Entry::Truncate { ordinal }, Some(within)) => self.truncate(within, entries, ordinal, now),
                (Entry::Note { ordinal, note }, within) => self.note(within, ordinal, note, now),
            };
            if applied.is_err() {
                self.unread[0] = entries.slice(entries.len() - left..);
                return applied;
            }
        }
    }

    #[inline]
    fn row(
        &mut self,
        within: Within,
        frame: &Bytes,
        action: RowAction,
        ordinal: u64,
        [old, new]: [&[u8]; 2],
    ) -> Result<(), FrameError> {
        let schema = self.schema.as_ref().ok_or(FrameError::Malformed("a row comes before its schema"))?;
        if action == RowAction::WholeUpdate && self.table.is_mirror() && self.is_settled && old == new {
            return Ok(());
        }
        let leaf = leaf_of(schema, if new.is_empty() { old } else { new });
        let mut has_old = action == RowAction::Delete || !old.is_empty();
        if has_old && self.table.is_mirror() {
            let Some(differs) = changes_key(schema, old, new) else {
                self.revise(within, |_| {
                    Err("A row was changed while the replica identity did not cover the key.".into())
                });
                return Ok(());
            };
            // An upsert replaces the row, so the old one matters only if it had another key.
            has_old = differs;
        }
        if let Some((leaf, leaves)) = leaf.zip(self.leaves.as_ref())
            && let Err(place) = leaves.binary_search(&leaf)
        {
            self.doubt_partition(within, ordinal, (leaf, place));
        }
        let is_update = matches!(action, RowAction::Update | RowAction::WholeUpdate);
        if has_old {
            self.push(
                within,
                if is_update { Change::UpdateDelete } else { Change::Delete },
                ordinal,
                frame,
                old,
            );
        }
        if action != RowAction::Delete {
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

    /// The partition is then expected at `place` among the others, until the end of these entries of the commit.
    #[cold]
    fn doubt_partition(&mut self, within: Within, ordinal: u64, (leaf, place): (u32, usize)) {
        if self.is_newest(within)
            && let Err(reason) = self.table.edit(|state| state.doubt_partition(&within.commit, ordinal, leaf))
        {
            self.revise(within, |_| Err(reason));
        } else if let Some(leaves) = &mut self.leaves {
            leaves.insert(place, leaf);
            self.has_doubted = true;
        }
    }

    /// Calls for a repair of what `find` gives, in one step with what that does to the state.
    fn repair(
        &mut self,
        within: Within,
        ordinal: u64,
        find: impl FnOnce(&mut TableState) -> Result<Damage, String>,
    ) {
        self.revise(within, |state| {
            let damage = find(state)?;
            state.call_for_repair(&within.commit, Some(ordinal), damage)
        });
        // To compaction, its rows are this commit's. After a crash they are due although `find` gives nothing.
        let is_due = |run: &Run| run.repairs.iter().any(|repair| repair.at.major == within.commit.lsn.0);
        if !self.table.is_mirror() && self.table.state(|state| state.run.as_ref().is_some_and(is_due)) {
            self.written.add(within.generation, &within.commit, false);
        }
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
        if !self.table.is_mirror() {
            self.written.add(generation, &commit, change == Change::Truncate);
        }
        if let Some(writer) = self.writer.as_mut().filter(|_| stamp.position >= self.since) {
            writer.push(stamp, frame, cells);
        }
    }

    fn truncate(&mut self, within: Within, frame: &Bytes, ordinal: u64, now: Time) -> Step<()> {
        let at = Position::change(within.commit.lsn, ordinal, Position::OLD);
        if !self.table.is_mirror() {
            let keeps_detached = self.table.choices.keep_detached;
            self.revise(within, |state| {
                state.note_break(within.commit.time);
                if keeps_detached {
                    state.truncate_history(at);
                }
                Ok(())
            });
            self.push(within, Change::Truncate, ordinal, frame, &[]);
            return Ok(());
        }
        // Earlier rows are moot, unless their partition has been detached since.
        if self.table.state(TableState::has_detached_rows) {
            self.send(now)?;
            self.drain()?;
        }
        let (table, before) = (Arc::clone(&self.table), self.since);
        self.revise(within, |state| state.truncate(&table.choices, at));
        if self.since != before {
            let name = table.state(|state| state.physical.as_ref().map(|physical| physical.name.clone()));
            if let Some(unmade) = std::mem::replace(&mut self.unmade, name) {
                table.edit(|state| state.predecessors.forget(&unmade));
            }
            let last_commit = Some((within.commit.lsn, within.commit.time));
            let totals = Totals { truncates: 1, last_commit, ..Default::default() };
            table.count(Tally { totals, ..Default::default() });
            if let Some(writer) = &mut self.writer {
                writer.discard();
                writer.forget_plan();
            }
        }
        Ok(())
    }

    fn note(&mut self, within: Option<Within>, ordinal: u64, note: Note, now: Time) -> Step<()> {
        let may_change_rows = !matches!(note, Note::Schema(_) | Note::Stop(_) | Note::Differing(_));
        if let Some(within) = within.filter(|_| may_change_rows && !self.table.is_mirror()) {
            let described = match &note {
                Note::Altered { schema, relation_info, .. } => Some((schema, relation_info)),
                _ => None,
            };
            self.table.edit(|state| state.pass_over(&within.commit, described));
        }
        let (schema, relation_info, fresh) = match (note, within) {
            (Note::Schema(schema), _) => (schema, None, Vec::new()),
            (Note::Altered { schema, relation_info, fresh }, _) => (schema, Some(relation_info), fresh),
            (Note::Stop(problem), Some(within)) => return Err(self.stop(within, problem).into()),
            (Note::Recopy(reason), Some(within)) => {
                self.send(now)?;
                self.revise(within, |_| Err(reason));
                return Ok(());
            }
            (Note::Emptied(left), Some(within)) => {
                self.repair(within, ordinal, |_| Ok(Damage { left, ..Damage::default() }));
                return Ok(());
            }
            (Note::Differing(keys), Some(within)) => {
                self.repair(within, ordinal, |_| Ok(Damage { keys, ..Damage::default() }));
                return Ok(());
            }
            (Note::Unidentified, Some(within)) if self.is_newest(within) => return self.lose_identity(now),
            (
                Note::Stop(_) | Note::Recopy(_) | Note::Emptied(_) | Note::Differing(_) | Note::Unidentified,
                _,
            ) => {
                return Ok(());
            }
        };
        if self.schema.as_ref() != Some(&schema) {
            self.send(now)?;
            if let Some(writer) = &mut self.writer {
                writer.forget_plan();
            }
        }
        if let Some(within) = within {
            let (table, before) = (Arc::clone(&self.table), self.stored_schema());
            let at = Position::change(within.commit.lsn, ordinal, Position::OLD);
            let settled = relation_info.map(|relation_info| (relation_info, &fresh[..]));
            self.repair(within, ordinal, |state| {
                if let Some((RelationInfo { leaves, .. }, _)) = &settled {
                    state.trust_partitions(&within.commit, leaves);
                }
                state.describe(&table.choices, at, &schema, settled)
            });
            if let Some((old, new)) = before.zip(self.stored_schema()) {
                warn_of_look_alikes(&table, &old, &new);
            }
        }
        self.schema = Some(schema);
        Ok(())
    }

    fn stored_schema(&self) -> Option<Schema> {
        self.table.state(|state| state.run.as_ref().map(|run| run.schema.clone()))
    }

    /// The table waits before the commit, unless the user has given it up. That a new copy is due is no
    /// such sign: a new filter calls for one too, and the decoder may not have tried that filter yet.
    fn stop(&self, within: Within, problem: Problem) -> Failure {
        let table = &self.table;
        if !table.is_mirror() && within.commit.lsn < table.intent().resynced_at {
            table.edit(TableState::end_run);
            table.log("gap", format!("The changes up to the next copy are left out: {}", problem.message));
        } else {
            table.set_blocking_commit(Some(within.commit.lsn));
        }
        problem.into()
    }

    /// Ends the run, since no later change could make its views right. The copier then says what to do.
    fn lose_identity(&mut self, now: Time) -> Step<()> {
        self.send(now)?;
        self.drain()?;
        let cause = "an update or a delete had no old row";
        self.table.edit(TableState::lose_identity);
        self.table.log("gap", format!("The changes up to the next copy are left out: {cause}."));
        Err(Problem::new(cause, "It is copied again once it has a replica identity.").into())
    }

    fn is_newest(&self, within: Within) -> bool {
        self.handovers.last().is_some_and(|&(newest, _)| newest == within.generation)
    }

    /// Changes the state for something that happened in the newest generation, or calls for
    /// another if `change` gives a reason. What happened in an older one is in the newer copy.
    fn revise(&mut self, within: Within, change: impl FnOnce(&mut TableState) -> Result<(), String>) {
        if !self.is_newest(within) {
            return;
        }
        match self.table.edit_and_compare(change) {
            (Ok(()), differs) => self.must_reconcile |= differs,
            (Err(reason), _) => {
                self.table.edit(|state| state.diverge(within.commit.time));
                self.table.recopy(&reason);
            }
        }
        self.read_handovers();
    }

    fn send(&mut self, now: Time) -> Step<()> {
        self.note_backlog();
        if self.writer.as_ref().is_some_and(|writer| writer.has_rows() && !writer.has_plan()) {
            // A history's TRUNCATE can come before any schema, and has no cells.
            let schema = self.schema.clone().or_else(|| self.stored_schema());
            let schema = schema.ok_or(FrameError::Malformed("rows have no schema"))?;
            self.unmade = None;
            return Err(Pending::Action(Action::Plan(Box::new(schema), std::mem::take(&mut self.upcoming))));
        }
        self.writer.as_mut().map_or(Ok(()), |writer| writer.poll_send(now))
    }

    fn drain(&self) -> Step<()> {
        self.writer.as_ref().map_or(Ok(()), Writer::poll_drain)
    }
}

/// `add_table` warns of the columns that it finds. This is for those that come later.
fn warn_of_look_alikes(table: &Table, old: &Schema, new: &Schema) {
    for column in new.columns.iter().filter(|column| old.columns.iter().all(|old| old.name != column.name)) {
        let (typed, Some(latin)) = (&column.name, names::latin_twin(&column.name)) else { continue };
        let [typed, latin] = [typed, &latin].map(|name| format!("\"{}\"", name.replace('"', "\"\"")));
        let detail =
            format!("The name {typed} has a Cyrillic letter that looks Latin, and loads as {latin}.");
        table.log(
            "look_alike",
            format!("{detail} To mend it: ALTER TABLE ... RENAME COLUMN {typed} TO {latin};"),
        );
    }
}
