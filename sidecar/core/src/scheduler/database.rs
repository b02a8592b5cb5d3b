//! The scheduler's side of the conversations with a database's recorder and its decoder.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::intent::Removal;
use bq_cdc_protocol::message::{
    Destination, Event as Logged, Intent, Report, Start, StoredTable, TableIntent, TableReport,
};
use bq_cdc_protocol::position::Lsn;
use event_listener::{Event, EventListener};
use parking_lot::Mutex;

use super::routes::{Feed, Parcel, Router};
use super::shared::{Server, Shared, until};
use super::table::Table;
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
    /// Delete the objects, and then call [`Scheduler::handle_deleted`].
    Delete(Removal),
}

/// The last report.
struct Sent {
    at: Time,
    delivered: Lsn,
    tables: Vec<Arc<Table>>,
    /// How long Postgres took to store it; `None` until it has.
    took: Option<Duration>,
}

#[derive(Default)]
struct Conversation {
    tables: BTreeMap<TableId, Arc<Table>>,
    /// Of the tables that have not started.
    stored: HashMap<TableId, StoredTable>,
    /// The removals that have been started.
    removing: HashSet<TableId>,
    /// The user's requests are applied up to this.
    epoch: u64,
    sent: Option<Sent>,
    hurries_until: Time,
    is_draining: bool,
    has_ended: bool,
}

/// Lasts as long as the recorder's connection. Nothing survives it but what Postgres has stored, so a
/// restart of either side, a crash and a reconnect all take the same path.
pub struct Scheduler {
    destination: Option<Destination>,
    router: Arc<Router>,
    conversation: Mutex<Conversation>,
}

impl Scheduler {
    pub fn start(start: Start) -> (Self, Vec<Command>) {
        let server = Server { slot_incarnation: start.life, booted: start.booted, standby_set: start.regime };
        let shared = Arc::new(Shared { server, outbox: Mutex::default(), news: Event::new() });
        let stored = start.stored.into_iter().map(|table| (table.id, table)).collect();
        let scheduler = Self {
            destination: start.destination,
            router: Arc::new(Router::new(start.confirmed, shared)),
            conversation: Mutex::new(Conversation { stored, ..Conversation::default() }),
        };
        let commands = scheduler.apply(start.intent);
        (scheduler, commands)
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
        let (mut before, mut starts) = (std::mem::take(&mut conversation.tables), Vec::new());
        for wanted in &intent.tables {
            if let Some(table) = before.remove(&wanted.id) {
                self.update(&table, wanted);
                conversation.tables.insert(wanted.id, table);
                continue;
            }
            let dataset = wanted.placement.dataset.clone().unwrap_or_else(|| destination.dataset.clone());
            let destination = Destination { dataset, ..destination.clone() };
            let stored = conversation.stored.remove(&wanted.id);
            let is_being_deleted = |removal: &Removal| {
                (&removal.project, &removal.dataset, &removal.bq_name)
                    == (&destination.project, &destination.dataset, &wanted.bq_name)
            };
            if stored.is_none() && intent.removals.iter().any(is_being_deleted) {
                continue;
            }
            let table = Arc::new(Table::new(wanted, stored, destination, Arc::clone(&self.router)));
            let feed = self.admit(&table, wanted);
            conversation.tables.insert(wanted.id, Arc::clone(&table));
            starts.push(Command::Start(table, feed));
        }
        for table in before.values() {
            table.signal(|record| record.is_removed = true);
            self.router.routes.lock().remove(table.id);
        }
        let removals = intent.removals.into_iter().filter(|removal| conversation.removing.insert(removal.id));
        let stops = before.into_keys().map(Command::Stop);
        let commands = stops.chain(starts).chain(removals.map(Command::Delete)).collect();
        conversation.epoch = intent.epoch;
        self.router.control.notify(usize::MAX);
        commands
    }

    fn admit(&self, table: &Table, wanted: &TableIntent) -> Option<Feed> {
        let is_streamed = wanted.polling.is_none();
        if is_streamed {
            self.router.routes.lock().slot.add(table.id);
            // Positions of another incarnation of the slot mean nothing in this one.
            let incarnation = table.state(|state| state.run.as_ref().map(|run| run.slot_incarnation));
            if incarnation != table.server().slot_incarnation {
                table.edit(TableState::end_run);
            }
        }
        self.update(table, wanted);
        (is_streamed && table.is_readable && !wanted.paused).then(|| table.attach())
    }

    fn update(&self, table: &Table, wanted: &TableIntent) {
        if !table.is_readable {
            return;
        }
        self.router.routes.lock().set_halted(table.id, wanted.paused);
        if table.state(|state| state.resyncs < wanted.resyncs) {
            table.recopy("bq_cdc.resync was called.");
            table.edit(|state| state.resync(wanted.resyncs));
        }
        table.signal(|record| {
            record.orders.placements += u64::from(record.intent.placement != wanted.placement);
            (record.orders.paused, record.orders.resyncs) = (wanted.paused, wanted.resyncs);
            record.intent.clone_from(wanted);
        });
    }

    /// The slot retains too much. Tables that hold it before this position, and cannot go on, give it up.
    pub fn evict(&self, before: Lsn) {
        for table in self.tables() {
            table.signal(|record| record.evict_before = before);
        }
    }

    /// Has each table write what it holds, and end.
    pub fn drain(&self) {
        self.conversation.lock().is_draining = true;
        for table in self.tables() {
            table.signal(|record| record.orders.draining = true);
            self.router.routes.lock().set_halted(table.id, true);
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

    /// Looks again whenever the configuration changes, a replay is wanted, or the session ends.
    pub async fn until<T>(&self, look: impl FnMut() -> Option<T>) -> T {
        until(&self.router.control, look).await
    }

    pub async fn until_ended(&self) {
        self.until(|| self.has_ended().then_some(())).await;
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

    /// A removed table's objects are gone from BigQuery.
    pub fn handle_deleted(&self, id: TableId) {
        self.router.shared.post(|outbox| {
            outbox.removed.push(id);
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
        let outbox = self.router.shared.outbox.lock();
        let wait = if outbox.urgent {
            Duration::ZERO
        } else if !outbox.changed.is_empty() || delivered != sent.delivered {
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
        let delivered = self.delivered();
        let mut outbox = self.router.shared.outbox.lock();
        outbox.urgent = false;
        outbox.copiers.retain(|id, _| conversation.tables.contains_key(id));
        let changed = std::mem::take(&mut outbox.changed);
        let report = Report {
            delivered,
            forked: outbox.forked,
            tables: Vec::new(),
            copiers: outbox.copiers.iter().map(|(&id, &wanted)| (id, wanted)).collect(),
            removed: std::mem::take(&mut outbox.removed),
            events: std::mem::take(&mut outbox.events),
        };
        drop(outbox);
        let tables: Vec<_> = changed.iter().filter_map(|id| conversation.tables.get(id).cloned()).collect();
        let has_news = |report: &TableReport| *report != TableReport { id: report.id, ..Default::default() };
        let reports = tables.iter().map(|table| table.record.lock().take_report()).filter(has_news).collect();
        conversation.sent = Some(Sent { at: now, delivered, tables, took: None });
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

/// The decoder's stream.
impl Scheduler {
    /// Every table has all its commits before this position.
    pub fn delivered(&self) -> Lsn {
        self.router.routes.lock().slot.delivered()
    }

    /// From here on, changes of exactly these tables are sent.
    pub fn handle_following(&self, tables: Vec<TableId>) {
        self.router.routes.lock().follow(tables.into_iter().collect());
    }

    /// The lock that stopped this table has ended, so a replay is worth trying now.
    pub fn handle_unblocked(&self, id: TableId) {
        if let Some(table) = self.table(id) {
            table.signal(|record| record.is_unblocked = true);
        }
    }

    /// Whether a segment of this table would be kept, and so needs memory.
    pub fn takes_segments(&self, table: TableId) -> bool {
        self.router.routes.lock().slot.is_open(table)
    }

    pub fn handle_segment(&self, table: TableId, parcel: Parcel) {
        self.router.routes.lock().deliver(table, parcel);
    }

    /// The segments of every commit before this position have been handed in.
    pub fn handle_decoded(&self, decoded: Lsn) {
        self.router.advance(|slot| slot.advance(decoded));
    }

    /// Whether the decoder's connection should be ended, so that it starts again from the slot.
    pub fn wants_replay(&self) -> bool {
        self.router.routes.lock().wants_replay
    }

    pub fn handle_decoder_gone(&self) {
        self.router.routes.lock().rewind();
        self.router.progress.notify(usize::MAX);
    }
}
