//! One table, as its machines see it: what the user has chosen, its record, and its place in the slot.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery_types::TableRef;
use bq_cdc_protocol::TableId;
use bq_cdc_protocol::erasure::{Confirmation, Erasure};
use bq_cdc_protocol::intent::{Destination, Granularity, Placement, TableIntent, WriteMode};
use bq_cdc_protocol::message::{Event as Logged, LaneState, Problem, StoredTable, TableStatus, Totals};
use bq_cdc_protocol::position::{Lsn, Moment};
use event_listener::{Event, EventListener};
use parking_lot::Mutex;

use super::memory::Share;
use super::record::{Orders, Record, Ticket};
use super::routes::{Feed, Router};
use super::shared::Server;
use super::wait::until;
use crate::encode::Tally;
use crate::failure::Failure;
use crate::state::backlog::InFlight;
use crate::state::{Choices, TableState};
use crate::time::Time;

/// How often a mirror that takes changes raises its fencing epoch. BigQuery allows 1,500 changes of a table a day.
const FENCE_EVERY: Duration = Duration::from_secs(300);
/// One table's label speaks for its whole database, so they take turns.
const FENCE_ANY_EVERY: Duration = Duration::from_secs(10);

/// The subjects of cautions that are not about one object. No table's name has a colon. `bq_cdc.check` shows those of limits.
const LIMIT_OF_PARTITIONS: &str = "limit: partitions";
pub(crate) const LIMIT_OF_COLUMNS: &str = "limit: columns";
pub(crate) const NEW_COLUMN: &str = "wait: column";

pub struct Table {
    pub id: TableId,
    pub choices: Choices,
    /// Identifies the source in the labels of the table's objects.
    pub source: String,
    /// With the table's own dataset, if it has one.
    pub destination: Destination,
    /// False if its stored state cannot be read. It then holds the slot, and nothing may be written.
    pub is_readable: bool,
    /// Held while a history's backlog is noted or claimed.
    pub(crate) in_flight: Mutex<InFlight>,
    /// Its shares of the memory.
    pub(crate) changes_memory: Arc<Share>,
    pub copy_memory: Arc<Share>,
    pub(super) record: Mutex<Record>,
    /// Notified of every change to the record but the progress of its lanes.
    pub(super) changed: Event,
    router: Arc<Router>,
}

impl Table {
    pub(super) fn new(
        intent: &TableIntent,
        stored: Option<StoredTable>,
        destination: Destination,
        router: Arc<Router>,
    ) -> Self {
        let (json, lanes) = stored.map_or((None, Vec::new()), |stored| (stored.state, stored.lanes));
        let (state, problem) =
            match TableState::from_json(json.as_deref(), &lanes, intent.protections.as_deref()) {
                Ok(state) => (state, None),
                Err(problem) => (TableState::default(), Some(problem)),
            };
        let table = Self {
            id: intent.id,
            choices: Choices {
                mode: intent.write_mode,
                bq_name: intent.bq_name.clone(),
                keep_detached: intent.keep_detached,
            },
            source: intent.source.clone(),
            destination,
            is_readable: problem.is_none(),
            in_flight: Mutex::default(),
            changes_memory: router.shared.budget.share_for_changes(),
            copy_memory: router.shared.budget.share_for_copy(),
            record: Mutex::new(Record::new(intent.clone(), state, lanes)),
            changed: Event::new(),
            router,
        };
        table.set_problem(problem);
        table
    }

    pub fn server(&self) -> &Server {
        &self.router.shared.server
    }

    pub fn is_mirror(&self) -> bool {
        self.choices.mode == WriteMode::CurrentState
    }

    /// An object in the table's dataset.
    pub fn object(&self, name: &str) -> TableRef {
        let Destination { project, dataset, .. } = &self.destination;
        TableRef { project: project.clone(), dataset: dataset.clone(), table: name.into() }
    }

    /// What users query: a mirror's view, or the history itself.
    pub fn public_table(&self) -> TableRef {
        self.object(&self.choices.bq_name)
    }

    /// With the options that can change in place.
    pub fn intent(&self) -> TableIntent {
        self.record.lock().intent.clone()
    }

    /// The requests of `bq_cdc.erase` that Postgres does not know to be done.
    pub fn erasures(&self) -> Arc<[Erasure]> {
        Arc::clone(&self.record.lock().erasures)
    }

    pub(super) fn set_erasures(&self, erasures: Vec<Erasure>) {
        if *self.erasures() != erasures {
            self.signal(|record| record.erasures = erasures.into());
        }
    }

    pub(crate) fn confirm_erasures(&self, erased: impl Iterator<Item = Confirmation>) {
        self.change(|record| record.pending.erased.extend(erased));
    }

    /// The options of the layout in BigQuery, as far as its limits allow them.
    pub fn placement(&self) -> Placement {
        let record = self.record.lock();
        let mut placement = record.intent.placement.clone();
        if let Some(((asked, granularity), partition)) =
            record.state.coarsened.zip(placement.partition.as_mut())
            && asked == *partition
        {
            partition.granularity = granularity;
        }
        placement
    }

    /// Has the table use fewer and larger partitions than it does. False if they are as large as need be.
    pub fn coarsen(&self) -> bool {
        let coarser = match self.placement().partition.map(|partition| partition.granularity) {
            Some(Granularity::Hour) => Granularity::Day,
            Some(Granularity::Day) => Granularity::Month,
            _ => return false,
        };
        let asked = self.intent().placement.partition;
        self.edit(|state| state.coarsened = asked.map(|asked| (asked, coarser)));
        self.note_coarsening();
        true
    }

    /// Says so for as long as the table is partitioned otherwise than was asked.
    pub(crate) fn note_coarsening(&self) {
        let used = self.placement().partition.filter(|used| Some(*used) != self.intent().placement.partition);
        let unit = used.map(|used| if used.granularity == Granularity::Day { "day" } else { "month" });
        let caution = unit.map(|unit| {
            Problem::new(
                format!("it is partitioned by {unit}, since its partition_by takes more partitions than BigQuery allows"),
                format!("Give it partition_by => '{unit}(...)' with bq_cdc.alter_table."),
            )
        });
        self.caution(LIMIT_OF_PARTITIONS, caution.into_iter().collect());
    }

    /// Replaces the warnings about a subject, and says whether they are new.
    pub fn caution(&self, subject: &str, cautions: Vec<Problem>) -> bool {
        let differs =
            self.state(|state| state.cautions.get(subject).map_or(&[][..], Vec::as_slice) != cautions);
        if differs {
            self.note_progress(|state| match cautions.is_empty() {
                true => drop(state.cautions.remove(subject)),
                false => drop(state.cautions.insert(subject.into(), cautions)),
            });
        }
        differs
    }

    /// Nothing of a removed table is stored any more, and so it writes nothing new.
    pub fn is_removed(&self) -> bool {
        self.record.lock().is_removed
    }

    pub fn orders(&self) -> Orders {
        self.record.lock().orders
    }

    pub fn read<T>(&self, read: impl FnOnce(&TableState, &BTreeMap<i64, LaneState>) -> T) -> T {
        let record = self.record.lock();
        read(&record.state, &record.lanes)
    }

    pub fn state<T>(&self, read: impl FnOnce(&TableState) -> T) -> T {
        read(&self.record.lock().state)
    }

    pub fn problem(&self) -> Option<Problem> {
        self.record.lock().problem.clone()
    }

    pub fn status(&self) -> TableStatus {
        self.record.lock().status()
    }

    /// What BigQuery has acknowledged since the session began, and how many values of it were flagged.
    pub fn totals(&self) -> (Totals, u64) {
        let record = self.record.lock();
        (record.totals, record.flagged)
    }

    /// Ends at the next change of the table's state, problem, orders or options.
    pub fn listen(&self) -> EventListener {
        self.changed.listen()
    }

    /// Looks again after each such change.
    pub async fn until<T>(&self, look: impl FnMut() -> Option<T>) -> T {
        until(&self.changed, look).await
    }

    /// Changes something that Postgres does not store.
    pub(super) fn signal(&self, change: impl FnOnce(&mut Record)) {
        change(&mut self.record.lock());
        self.changed.notify(usize::MAX);
    }

    fn change<T>(&self, change: impl FnOnce(&mut Record) -> T) -> T {
        let result = change(&mut self.record.lock());
        self.mark_changed(false);
        result
    }

    fn mark_changed(&self, is_urgent: bool) {
        self.router.shared.post(|outbox| {
            outbox.changed.insert(self.id);
            outbox.urgent |= is_urgent;
        });
    }

    /// Makes one of the transitions of [`TableState`].
    pub(crate) fn edit<T>(&self, edit: impl FnOnce(&mut TableState) -> T) -> T {
        self.edit_and_compare(edit).0
    }

    /// As [`Self::edit`], and also says whether the state is now different.
    pub(crate) fn edit_and_compare<T>(&self, edit: impl FnOnce(&mut TableState) -> T) -> (T, bool) {
        let (result, differs) = self.change(|record| record.edit(edit));
        if differs {
            self.changed.notify(usize::MAX);
        }
        (result, differs)
    }

    /// As [`Self::edit`], for what need only be stored together with the lanes' progress. No write waits for it.
    pub(crate) fn note_progress(&self, edit: impl FnOnce(&mut TableState)) {
        self.change(|record| {
            let ticket = record.ticket;
            record.edit(edit);
            record.ticket = ticket;
        });
    }

    pub(crate) fn put_lane_set(&self, lanes: &[LaneState]) {
        self.change(|record| record.put_lane_set(lanes));
    }

    /// Records a lane's progress together with the counts of the rows that it has passed.
    pub(crate) fn put_lane(&self, lane: &LaneState, tally: Tally) {
        self.change(|record| {
            record.put_lane(lane);
            record.count(tally);
        });
    }

    /// For what takes no lane.
    pub(crate) fn count(&self, tally: Tally) {
        self.change(|record| record.count(tally));
    }

    /// What has to be stored before BigQuery is written, if anything. It is then reported at once.
    pub fn unstored(&self) -> Option<Ticket> {
        let ticket = self.record.lock().ticket;
        let ticket = Some(ticket).filter(|&ticket| !self.is_stored(ticket))?;
        self.mark_changed(true);
        Some(ticket)
    }

    pub fn is_stored(&self, ticket: Ticket) -> bool {
        self.record.lock().stored >= ticket
    }

    /// If Postgres never commits the ticket, the session ends, and the caller with it.
    pub async fn until_stored(&self, ticket: Ticket) {
        self.until(|| self.is_stored(ticket).then_some(())).await;
    }

    /// Waits until Postgres has committed all that is known of the table now.
    pub async fn flush(&self) {
        let ticket = self.record.lock().raise_ticket();
        self.mark_changed(true);
        self.until_stored(ticket).await;
    }

    /// Adds a row to `bq_cdc.events`.
    pub fn log(&self, event: &str, detail: impl Into<String>) {
        let detail = detail.into();
        tracing::info!(event, detail);
        self.change(|record| record.pending.events.push(Logged { event: event.into(), detail }));
    }

    /// Shows a problem in `bq_cdc.tables`, or that it is over. The first of a spell is also an event.
    pub fn set_problem(&self, problem: Option<Problem>) {
        if problem.is_none() && self.blocking_commit().is_some() {
            return;
        }
        let before = self.change(|record| std::mem::replace(&mut record.problem, problem.clone()));
        match (&before, &problem) {
            (None, Some(problem)) => self.log("error", &problem.message),
            (Some(_), None) => self.log("recovered", "The last error is over."),
            _ => {}
        }
        if before != problem {
            self.changed.notify(usize::MAX);
        }
    }

    /// Calls for a new generation.
    pub(crate) fn recopy(&self, reason: &str) {
        if self.edit(|state| state.mark_stale(reason)) {
            self.log("recopy", reason);
        }
    }

    /// A commit that the table could not pass. While there is one, its problem is not over.
    pub(crate) fn blocking_commit(&self) -> Option<Lsn> {
        self.record.lock().blocking_commit
    }

    pub(crate) fn set_blocking_commit(&self, commit: Option<Lsn>) {
        self.record.lock().blocking_commit = commit;
    }

    /// Whether the lock that stopped the table has ended, since [`Self::forget_unblocked`] was last called.
    pub(crate) fn is_unblocked(&self) -> bool {
        self.record.lock().is_unblocked
    }

    pub(crate) fn forget_unblocked(&self) {
        self.record.lock().is_unblocked = false;
    }

    /// Asks for a read of a polled source that begins after this time, in microseconds since 2000.
    /// A later demand stands, unless the clock has been set back past it.
    pub fn demand_read(&self, since: i64, now: i64) {
        self.signal(|record| record.demand = record.demand.filter(|&other| other <= now).max(Some(since)));
    }

    pub fn demand(&self) -> Option<i64> {
        self.record.lock().demand
    }

    pub fn want_copiers(&self, wanted: usize) {
        let shared = &self.router.shared;
        if shared.outbox.lock().copiers.get(&self.id).copied().unwrap_or(0) == wanted {
            return;
        }
        shared.post(|outbox| {
            match wanted {
                0 => outbox.copiers.remove(&self.id),
                _ => outbox.copiers.insert(self.id, wanted),
            };
            outbox.urgent = true;
        });
    }

    /// Has the recorder pause the database until a user says that this server is to take over.
    pub(crate) fn report_fork(&self) -> Failure {
        self.router.shared.post(|outbox| outbox.forked = true);
        let message = format!("{} has rows that this server did not write", self.public_table());
        Problem::new(message, "If this server is to take over, run: SELECT bq_cdc.take_over();").into()
    }

    /// An object of the table is another server's. Only a new generation could follow that, so the table
    /// gives up its place in the slot.
    pub(crate) fn report_other_owner(&self, name: &TableRef) -> Problem {
        let was_ours = self.state(|state| state.generation.is_some() && state.owner == self.server().owner);
        let message = match was_ours {
            true => format!("another server has taken over {name}"),
            false => format!(
                "the BigQuery table {name} holds another table, or this table of another database or server"
            ),
        };
        if self.edit(TableState::end_run) && was_ours {
            self.log("gap", format!("Another server has taken over {name}."));
        }
        let hint = "To write beside it, give this table another dataset or bq_name with bq_cdc.alter_table. \
                    To write there in its owner's place, run: SELECT bq_cdc.take_over();";
        Problem::new(message, hint)
    }

    /// Whether it is this mirror's turn to raise its fencing epoch.
    pub(crate) fn take_fencing_turn(&self, now: Time) -> bool {
        let is_due = |last: Option<Time>, every| last.is_none_or(|last| now.since(last) >= every);
        let mut record = self.record.lock();
        if !is_due(record.fenced_at, FENCE_EVERY) || record.state.complete_generation().is_none() {
            return false;
        }
        let mut any = self.router.shared.fenced_at.lock();
        let has_turn = is_due(*any, FENCE_ANY_EVERY);
        if has_turn {
            (record.fenced_at, *any) = (Some(now), Some(now));
        }
        has_turn
    }

    /// Whether a table that has been removed has delivered all that it can. No copier reads it any more, so a
    /// copy that lacks rows stays unfinished, which is a gap.
    pub(super) fn finish_departure(&self) -> bool {
        // In this order: a commit that calls for a new copy has done so before it is acknowledged.
        let is_delivered = self.router.routes.lock().has_departed(self.id);
        let (has_run, lacks_rows, is_copying) = self.read(|state, lanes| {
            let lacks_rows = state.sound_run().is_none_or(|run| run.lacks_source_rows(lanes));
            (state.run.is_some(), lacks_rows, state.complete_generation().is_none())
        });
        let is_done = match lacks_rows {
            true => is_delivered || !has_run || self.is_mirror(),
            false => is_delivered && !is_copying,
        };
        let had_departed = self.record.lock().has_departed;
        if is_done && self.is_readable && !had_departed {
            self.record.lock().has_departed = true;
            if lacks_rows {
                self.log("gap", "A copy of it is due or unfinished, and a removed table gets none.");
            }
        }
        self.record.lock().has_departed
    }

    pub fn is_forked(&self) -> bool {
        self.router.shared.outbox.lock().forked
    }

    /// The table's segments from where it stopped. It has one feed at a time.
    pub(crate) fn attach(&self) -> Feed {
        self.router.attach(self.id, &self.changes_memory)
    }

    /// Gives up the place in the slot of a table that has neither a feed nor a run to go on with.
    pub(crate) fn release_slot(&self) {
        if self.state(|state| state.run.is_none()) {
            self.router.change(|routes| routes.slot.release(self.id));
        }
    }

    /// Whether its run holds the slot further back than the recorder allows.
    pub(crate) fn must_be_evicted(&self) -> bool {
        let floor = self.router.routes.lock().slot.floor(self.id);
        let record = self.record.lock();
        record.state.run.is_some() && floor.is_some_and(|floor| floor < record.evict_before)
    }

    /// BigQuery has all the commits of this table before this position, on every lane.
    pub fn acknowledged_lsn(&self) -> Lsn {
        self.router.routes.lock().slot.acknowledged(self.id)
    }

    pub async fn until_acknowledged(&self, lsn: Lsn) {
        until(&self.router.progress, || (self.acknowledged_lsn() >= lsn).then_some(())).await;
    }

    /// The latest up to which readers may have been told that they have every commit.
    pub(crate) fn vouched(&self) -> Option<Moment> {
        self.record.lock().vouched
    }

    pub(crate) fn vouch(&self, moment: Moment) {
        self.record.lock().vouched = Some(moment);
    }

    /// No replay starts before this.
    pub(crate) fn slot_lsn(&self) -> Lsn {
        self.router.routes.lock().slot.delivered()
    }
}
