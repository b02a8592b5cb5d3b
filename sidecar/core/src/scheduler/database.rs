//! The scheduler's side of the conversation with a database's recorder.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::intent::{Destination, Errand, ErrandKind, Intent, TableIntent};
use bq_cdc_protocol::message::{Event as Logged, Report, Start, StoredTable, TableReport};
use bq_cdc_protocol::position::{Lsn, Moment};
use event_listener::{Event, EventListener};
use parking_lot::Mutex;

use super::memory::Budget;
use super::moments::Moments;
use super::routes::{Feed, Router};
use super::shared::{Server, Shared};
use super::table::Table;
use super::wait::until;
use crate::state::TableState;
use crate::time::Time;

/// The recorder takes silence for a hung sidecar.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// Each report is a commit on the primary, so those that nobody waits for are gathered this long.
const GATHER: Duration = Duration::from_millis(250);
/// While a user waits, and for how long one word of that counts.
const HURRIED_GATHER: Duration = Duration::from_millis(25);
const HURRY: Duration = Duration::from_millis(500);

/// What has to be done for a new desired configuration.
pub enum Command {
    /// Run the table's machines. The feed is attached already, so that a table which is ready in
    /// time needs no replay.
    Start(Arc<Table>, Option<Feed>),
    Stop(TableId),
    /// Run it, and then call [`Scheduler::handle_done`].
    Run(Errand),
}

/// The last report.
struct Sent {
    at: Time,
    delivered: Lsn,
    wants_replayer: bool,
    tables: Vec<Arc<Table>>,
    /// How long Postgres took to store it; `None` until it has.
    took: Option<Duration>,
}

#[derive(Default)]
struct Conversation {
    tables: BTreeMap<TableId, Arc<Table>>,
    /// Of the tables that have not started.
    stored: HashMap<TableId, StoredTable>,
    /// Those that have been started.
    errands: HashSet<TableId>,
    departing: Vec<TableId>,
    /// The user's requests are applied up to this.
    epoch: u64,
    sent: Option<Sent>,
    hurries_until: Time,
    moments: Moments,
    /// How many there have been, and the position of the last.
    last_moment: (u64, Lsn),
    is_draining: bool,
    has_ended: bool,
}

/// Lasts as long as the recorder's connection. Nothing survives it but what Postgres has stored, so a
/// restart of either side, a crash and a reconnect all take the same path.
pub struct Scheduler {
    destination: Option<Destination>,
    pub(super) router: Arc<Router>,
    conversation: Mutex<Conversation>,
    moment_came: Event,
}

impl Scheduler {
    pub fn start(start: Start, budget: &Arc<Budget>) -> (Self, Vec<Command>) {
        let Start { slot_incarnation, booted, standby_set, owner, catalog, .. } = start;
        let shared =
            Arc::new(Shared::new(Server { slot_incarnation, booted, standby_set, owner, catalog }, budget));
        let stored = start.stored.into_iter().map(|table| (table.id, table)).collect();
        let scheduler = Self {
            destination: start.destination,
            router: Arc::new(Router::new(start.confirmed, shared)),
            conversation: Mutex::new(Conversation { stored, ..Conversation::default() }),
            moment_came: Event::new(),
        };
        let commands = scheduler.apply(start.intent);
        (scheduler, commands)
    }

    pub fn server(&self) -> &Server {
        &self.router.shared.server
    }

    pub fn tables(&self) -> Vec<Arc<Table>> {
        self.conversation.lock().tables.values().cloned().collect()
    }

    pub fn table(&self, id: TableId) -> Option<Arc<Table>> {
        self.conversation.lock().tables.get(&id).cloned()
    }

    pub fn table_count(&self) -> usize {
        self.conversation.lock().tables.len()
    }

    /// Takes up a new desired configuration.
    pub fn apply(&self, intent: Intent) -> Vec<Command> {
        let conversation = &mut *self.conversation.lock();
        let Some(destination) = self.destination.as_ref().filter(|_| !conversation.is_draining) else {
            return Vec::new();
        };
        // One thing at a time happens under a name: the oldest errand, or else a departing table's last changes.
        let (mut busy, mut errands) = (HashMap::new(), Vec::new());
        for errand in &intent.errands {
            let place = (errand.project.clone(), errand.dataset.clone(), errand.bq_name.as_str());
            if *busy.entry(place).or_insert(errand.id) == errand.id && conversation.errands.insert(errand.id)
            {
                errands.push(Command::Run(errand.clone()));
            }
        }
        conversation.errands.retain(|id| intent.errands.iter().any(|errand| errand.id == *id));
        let departures = intent.tables.iter().filter_map(|table| Some((table, table.departure.clone()?)));
        for (table, Destination { project, dataset, .. }) in departures {
            busy.entry((project, dataset, table.bq_name.as_str())).or_insert(table.id);
        }
        conversation.departing =
            intent.tables.iter().filter(|table| table.departure.is_some()).map(|table| table.id).collect();

        let mut erasures = HashMap::<_, Vec<_>>::new();
        for erasure in intent.erasures {
            erasures.entry(erasure.table).or_default().push(erasure);
        }
        let (mut before, mut starts) = (std::mem::take(&mut conversation.tables), Vec::new());
        for wanted in &intent.tables {
            let destination = wanted.departure.clone().unwrap_or_else(|| {
                let dataset = wanted.placement.dataset.clone().unwrap_or_else(|| destination.dataset.clone());
                Destination { dataset, ..destination.clone() }
            });
            let place = (destination.project.clone(), destination.dataset.clone(), wanted.bq_name.as_str());
            let is_held = wanted.paused || busy.get(&place).is_some_and(|&id| id != wanted.id);
            let known = before.remove(&wanted.id);
            let table = known
                .clone()
                .unwrap_or_else(|| self.admit(wanted, conversation.stored.remove(&wanted.id), destination));
            let is_claim = |errand: &Errand| {
                errand.kind != ErrandKind::Delete && errand.is_about(&place.0, &place.1, place.2)
            };
            if table.is_readable {
                // A departure writes only where this server has written. See `end_departures`.
                let is_claimed = wanted.departure.is_none() && intent.errands.iter().any(is_claim);
                self.update(&table, wanted, is_held, is_claimed);
                table.set_erasures(erasures.remove(&wanted.id).unwrap_or_default());
            }
            if known.is_none() {
                let feed =
                    (wanted.polling.is_none() && table.is_readable && !is_held).then(|| table.attach());
                starts.push(Command::Start(Arc::clone(&table), feed));
            }
            conversation.tables.insert(wanted.id, table);
        }
        for table in before.values() {
            table.signal(|record| record.is_removed = true);
            self.router.change(|routes| routes.remove(table.id));
        }
        conversation.epoch = intent.epoch;
        self.router.control.notify(usize::MAX);
        before.into_keys().map(Command::Stop).chain(starts).chain(errands).collect()
    }

    fn admit(
        &self,
        wanted: &TableIntent,
        stored: Option<StoredTable>,
        destination: Destination,
    ) -> Arc<Table> {
        let table = Arc::new(Table::new(wanted, stored, destination, Arc::clone(&self.router)));
        let server = table.server();
        if wanted.polling.is_none() {
            self.router.routes.lock().slot.add(table.id);
            // Positions of another incarnation of the slot mean nothing in this one.
            if table.state(|state| state.run.as_ref().map(|run| run.slot_incarnation))
                != server.slot_incarnation
            {
                table.edit(TableState::end_run);
            }
        }
        if wanted.keep_detached && table.is_readable {
            table.edit(|state| state.kept.catalog.clone_from(&server.catalog));
        }
        table
    }

    fn update(&self, table: &Table, wanted: &TableIntent, is_held: bool, is_claimed: bool) {
        self.router.change(|routes| routes.set_halted(table.id, is_held));
        if is_claimed && table.edit(TableState::take_over) && wanted.polling.is_none() {
            table.log("gap", "bq_cdc.take_over gave up any changes that BigQuery did not have yet.");
        }
        if table.state(|state| state.resyncs < wanted.resyncs) {
            let reason = "bq_cdc.resync or another call asked for a new copy.";
            table.recopy(reason);
            table.edit(|state| state.take_resyncs(wanted.resyncs, reason));
        }
        table.signal(|record| {
            record.orders.claims += u64::from(is_claimed);
            record.orders.placements += u64::from(record.intent.placement != wanted.placement);
            (record.orders.paused, record.orders.resyncs) = (is_held, wanted.resyncs);
            record.intent.clone_from(wanted);
        });
    }

    /// The slot retains too much. Tables that hold it before this position, and are stopped or behind, give it up.
    pub fn evict(&self, before: Lsn) {
        for table in self.tables() {
            table.signal(|record| record.evict_before = before);
            if table.must_be_evicted() && self.router.routes.lock().slot.is_catching_up(table.id) {
                self.router.change(|routes| routes.close(table.id));
            }
        }
    }

    pub fn handle_moment(&self, moment: Moment) {
        let (delivered, mut conversation) = (self.delivered(), self.conversation.lock());
        conversation.moments.add(moment, delivered);
        conversation.last_moment = (conversation.last_moment.0 + 1, moment.lsn);
        self.moment_came.notify(usize::MAX);
        if conversation.last_moment.0 == 1 {
            // Release 0.1.0 did not note them, so a history may have had a break at any time so far.
            let is_unknown = |state: &TableState| state.generation.is_some() && state.plain_since.is_none();
            for table in
                conversation.tables.values().filter(|table| !table.is_mirror() && table.state(is_unknown))
            {
                table.edit(|state| state.note_lacking_values(moment.lsn, moment.time));
            }
        }
    }

    /// A position after every commit that the configuration which has been applied can have seen.
    pub async fn until_next_moment(&self) -> Lsn {
        let last = || self.conversation.lock().last_moment;
        let count = last().0;
        until(&self.moment_came, || Some(last()).filter(|last| last.0 > count)).await.1
    }

    /// The latest moment before which BigQuery has acknowledged all the commits that the table was given.
    pub fn moment_reached(&self, table: &Table) -> Option<Moment> {
        let acknowledged = table.acknowledged_lsn();
        self.conversation.lock().moments.reached(acknowledged)
    }

    /// `_bq_cdc_sync` now has these times.
    pub fn handle_synced(&self, times: Vec<(TableId, Option<i64>)>) {
        self.router.shared.post(|outbox| {
            outbox.urgent |= !times.is_empty();
            outbox.synced.extend(times);
        });
    }

    /// Has each table write what it holds, and end.
    pub fn drain(&self) {
        self.conversation.lock().is_draining = true;
        for table in self.tables() {
            table.signal(|record| record.orders.draining = true);
            self.router.change(|routes| routes.set_halted(table.id, true));
        }
    }

    /// The recorder has gone. Nothing is stored after this, and so nothing new is written.
    pub fn end(&self) {
        self.conversation.lock().has_ended = true;
        self.router.control.notify(usize::MAX);
    }

    pub fn has_ended(&self) -> bool {
        self.conversation.lock().has_ended
    }

    /// Looks again whenever the configuration changes or the session ends.
    async fn until<T>(&self, look: impl FnMut() -> Option<T>) -> T {
        until(&self.router.control, look).await
    }

    pub async fn until_ended(&self) {
        self.until(|| self.has_ended().then_some(())).await;
    }

    /// The errand has found another server's object, and must wait for this before it relabels that. Afterwards
    /// nothing would tell a removed table that the other server may have written or replaced what it knows.
    pub async fn end_departures(&self, errand: &Errand) {
        let departing: Vec<_> = {
            let Conversation { departing, tables, .. } = &*self.conversation.lock();
            departing.iter().filter_map(|id| tables.get(id).cloned()).collect()
        };
        for table in departing {
            let name = table.public_table();
            if table.is_readable && errand.is_about(&name.project, &name.dataset, &name.table) {
                table.report_other_owner(&name);
                if let Some(ticket) = table.unstored() {
                    table.until(|| (table.is_stored(ticket) || table.is_removed()).then_some(())).await;
                }
            }
        }
    }

    /// Waits until Postgres no longer asks for the errand.
    pub async fn until_withdrawn(&self, errand: TableId) {
        self.until(|| (!self.conversation.lock().errands.contains(&errand)).then_some(())).await;
    }

    /// Rows that were committed after a `pause` wait for this, and so never slip past it.
    pub async fn until_applied(&self, epoch: u64) {
        self.until(|| self.has_applied(epoch).then_some(())).await;
    }

    pub fn has_applied(&self, epoch: u64) -> bool {
        self.conversation.lock().epoch >= epoch
    }

    /// An event that belongs to no table.
    pub fn log(&self, event: &str, detail: impl Into<String>) {
        let detail = detail.into();
        tracing::info!(event, detail);
        self.router.shared.post(|outbox| {
            outbox.events.push(Logged { event: event.into(), detail });
            outbox.urgent = true;
        });
    }

    pub fn handle_done(&self, errand: TableId) {
        self.router.shared.post(|outbox| {
            outbox.done.push(errand);
            outbox.urgent = true;
        });
    }
}

/// The reports.
impl Scheduler {
    /// Ends when [`Self::report_due`] may have changed.
    pub fn listen(&self) -> EventListener {
        self.router.shared.news.listen()
    }

    /// A user is waiting for progress to be stored.
    pub fn hurry(&self, now: Time) {
        self.conversation.lock().hurries_until = now + HURRY;
    }

    /// `None` while the last report is not stored.
    pub fn report_due(&self, now: Time) -> Option<Time> {
        let conversation = self.conversation.lock();
        let Some(sent) = &conversation.sent else { return Some(now) };
        let (took, delivered) = (sent.took?, self.delivered());
        let wants_replayer = self.router.routes.lock().slot.wants_replayer();
        let outbox = self.router.shared.outbox.lock();
        let wait = if outbox.urgent || wants_replayer != sent.wants_replayer {
            Duration::ZERO
        } else if !outbox.changed.is_empty()
            || delivered != sent.delivered
            || !conversation.departing.is_empty()
        {
            // However many tables are busy, the recorder works at most a tenth of the time.
            let least = if now < conversation.hurries_until { HURRIED_GATHER } else { GATHER };
            (took * 10).clamp(least, HEARTBEAT)
        } else {
            HEARTBEAT
        };
        Some(sent.at + wait)
    }

    pub fn take_report(&self, now: Time) -> Report {
        let conversation = &mut *self.conversation.lock();
        // Tables record their progress before they acknowledge. So, read in this order, the report
        // holds all that lets the slot move to `delivered`.
        let (delivered, wants_replayer) = (self.delivered(), self.router.routes.lock().slot.wants_replayer());
        let has_departed =
            |id: &TableId| conversation.tables.get(id).is_some_and(|table| table.finish_departure());
        let departed = conversation.departing.iter().copied().filter(has_departed).collect();
        let mut outbox = self.router.shared.outbox.lock();
        outbox.urgent = false;
        outbox.copiers.retain(|id, _| conversation.tables.contains_key(id));
        let changed = std::mem::take(&mut outbox.changed);
        let report = Report {
            delivered,
            forked: outbox.forked,
            tables: Vec::new(),
            copiers: outbox.copiers.iter().map(|(&id, &wanted)| (id, wanted)).collect(),
            wants_replayer,
            done: std::mem::take(&mut outbox.done),
            departed,
            synced: std::mem::take(&mut outbox.synced).into_iter().collect(),
            events: std::mem::take(&mut outbox.events),
        };
        drop(outbox);
        let tables: Vec<_> = changed.iter().filter_map(|id| conversation.tables.get(id).cloned()).collect();
        let has_news = |report: &TableReport| *report != TableReport { id: report.id, ..Default::default() };
        let reports = tables.iter().map(|table| table.record.lock().take_report()).filter(has_news).collect();
        conversation.sent = Some(Sent { at: now, delivered, wants_replayer, tables, took: None });
        Report { tables: reports, ..report }
    }

    /// Postgres has committed the last report.
    pub fn handle_stored(&self, now: Time) {
        let Some(sent) = &mut self.conversation.lock().sent else { return };
        sent.took = Some(now.since(sent.at));
        for table in sent.tables.drain(..) {
            if table.record.lock().confirm() {
                table.changed.notify(usize::MAX);
            }
        }
    }
}
