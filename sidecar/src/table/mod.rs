//! One table's task.
//!
//! It works in *attempts*. Each starts from the journal and from what BigQuery has, and any failure
//! ends it: the table drops its rows, holds the slot where it stopped, and says why. Other tables
//! go on. When a probe shows that writing works, the next attempt asks for a replay.

mod attempt;
mod changes;
mod copier;
mod copies;
mod copy_plan;
mod dataset;
pub mod definition;
mod drift;
mod listing;
pub mod objects;
mod physical;
mod placement;
pub mod poll;
pub mod removal;
mod state;
mod target;
mod term;
mod upkeep;
pub mod view;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bq_cdc_bigquery::{Table as Object, TableRef};
use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::{Problem, StoredTable, TableIntent, WriteMode};
use bq_cdc_protocol::names;
use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::schema::Schema;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tracing::{Instrument, info_span};

use self::copier::Copier;
pub use self::dataset::Dataset;
use self::definition::Owner;
use self::physical::Physical;
use self::state::Choices;
pub use self::state::TableState;
use self::upkeep::Upkeep;

use crate::failure::Failure;
use crate::history::Model;
use crate::journal::TableJournal;
use crate::lane::Streams;
use crate::link::Link;
use crate::pace::RateLimit;
use crate::server::Services;
use crate::session::Session;
use crate::verify::Taps;

const WATCH_EVERY: Duration = Duration::from_secs(15);
const WATCH_EVERY_PER_CALL: Duration = Duration::from_millis(200);

/// What stays the same for as long as a table is replicated.
pub struct Table {
    pub id: TableId,
    pub choices: Choices,
    /// With the options that can change in place.
    pub intent: watch::Sender<TableIntent>,
    pub source: String,
    pub journal: TableJournal,
    pub session: Arc<Session>,
    pub dataset: Arc<Dataset>,
    pub streams: Streams,
    pub taps: Taps,
    pub compactor: crate::compact::Compactor,
    upkeep: Upkeep,
    /// By the object's name.
    updates: Mutex<HashMap<String, Arc<RateLimit>>>,
}

impl Table {
    pub fn services(&self) -> &Services {
        &self.session.services
    }

    pub fn intent(&self) -> TableIntent {
        self.intent.borrow().clone()
    }

    /// What users query: a mirror's view, or the history itself.
    pub fn public_table(&self) -> TableRef {
        self.dataset.table(&self.choices.bq_name)
    }

    /// No change of this table that BigQuery has can be at or past this: what was sent before the
    /// server last started was committed before then.
    pub fn ceiling(&self) -> Lsn {
        let booted = self.session.booted;
        if self.journal.state(|state| state.sent_since == booted) { Lsn(u64::MAX) } else { booted }
    }

    pub fn lift_ceiling(&self) {
        if self.ceiling() == self.session.booted {
            self.journal.edit(|state| state.sent_since = self.session.booted);
        }
    }

    /// Has the recorder pause the database until a user says that this server is to take over.
    pub fn report_fork(&self) -> Failure {
        self.session.forked.store(true, Ordering::Relaxed);
        let message = format!("{} has rows that this server did not write", self.public_table());
        Problem::new(message, "If this server is to take over, run: SELECT bq_cdc.resume();").into()
    }

    /// What a history's compacted table should look like.
    pub fn compacted_object(&self, model: &Model) -> Option<Object> {
        let placement = self.intent().placement;
        self.journal.state(|state| Some(self.owner().compacted(state.run.as_ref()?, model, &placement)))
    }

    /// How long to leave between two looks at BigQuery that take so many calls.
    fn watch_period(&self, calls: u32) -> Duration {
        let period = WATCH_EVERY.max(WATCH_EVERY_PER_CALL * calls * self.session.table_count() as u32);
        period.mul_f64(1.0 - fastrand::f64() / 4.0)
    }

    pub fn owner(&self) -> Owner<'_> {
        Owner { source: &self.source, mode: self.choices.mode }
    }

    /// BigQuery's limit on changes to one object, which is higher for a partitioned table.
    pub fn updates(&self, name: &str) -> Arc<RateLimit> {
        let Choices { mode, bq_name, .. } = &self.choices;
        let calls = if *mode == WriteMode::AppendOnly && name == bq_name { 50 } else { 5 };
        let is_physical = |name: &str| name.strip_prefix(bq_name).is_some_and(Physical::is_mirror_suffix);
        let mut updates = self.updates.lock();
        updates.retain(|other, _| other == name || !(is_physical(other) && is_physical(name)));
        Arc::clone(
            updates
                .entry(name.into())
                .or_insert_with(|| Arc::new(RateLimit::new(calls, Duration::from_secs(10)))),
        )
    }

    /// BigQuery has all the commits of this table before this position, on every lane.
    pub fn reach(&self) -> Lsn {
        self.session.router.reach(self.id)
    }

    /// `add_table` warns of the columns that it finds. This is for those that come later.
    fn warn_of_look_alikes(&self, old: &Schema, new: &Schema) {
        for column in
            new.columns.iter().filter(|column| old.columns.iter().all(|old| old.name != column.name))
        {
            let (typed, Some(latin)) = (&column.name, names::latin_twin(&column.name)) else { continue };
            let [typed, latin] = [typed, &latin].map(|name| format!("\"{}\"", name.replace('"', "\"\"")));
            let detail =
                format!("The name {typed} has a Cyrillic letter that looks Latin, and loads as {latin}.");
            self.journal.log(
                "look_alike",
                format!("{detail} To mend it: ALTER TABLE ... RENAME COLUMN {typed} TO {latin};"),
            );
        }
    }

    /// Calls for a new generation.
    fn recopy(&self, reason: &str) {
        if self.journal.edit(|state| state.mark_stale(reason)) {
            self.journal.log("recopy", reason);
        }
    }
}

/// What the session asks of a table's task.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Orders {
    paused: bool,
    draining: bool,
    resyncs: i64,
    /// Raised when the table's placement changes.
    placements: u64,
    /// The table must not hold the slot before this.
    let_go: Lsn,
}

/// The session's end of a table. Dropping it ends the task and forgets the table.
pub struct Handle {
    table: Arc<Table>,
    orders: watch::Sender<Orders>,
    copiers: UnboundedSender<Copier>,
    /// `None` if the stored state cannot be read. The table then holds the slot, and nothing is written.
    task: Option<AbortHandle>,
}

pub fn start(
    session: &Arc<Session>,
    dataset: &Arc<Dataset>,
    intent: TableIntent,
    stored: Option<StoredTable>,
    tasks: &mut JoinSet<()>,
) -> Handle {
    let span = info_span!("table", table = intent.bq_name.as_str());
    let (json, lanes) = stored.map(|stored| (stored.state, stored.lanes)).unwrap_or_default();
    let state = TableState::from_json(json.as_deref(), &lanes);
    let table = Arc::new(Table {
        id: intent.id,
        choices: Choices {
            mode: intent.write_mode,
            bq_name: intent.bq_name.clone(),
            keep_detached: intent.keep_detached,
        },
        intent: watch::Sender::new(intent.clone()),
        source: intent.source.clone(),
        journal: session.journal.open(intent.id, state.clone().unwrap_or_default(), lanes),
        session: Arc::clone(session),
        dataset: dataset.or_named(intent.placement.dataset.as_deref()),
        streams: Streams::default(),
        taps: Taps::default(),
        compactor: Default::default(),
        upkeep: Upkeep::default(),
        updates: Mutex::default(),
    });
    if intent.polling.is_none() {
        session.router.add(intent.id);
    }
    let ((copiers, arrivals), orders) = (unbounded_channel(), watch::Sender::default());
    let mut handle = Handle { table: Arc::clone(&table), orders, copiers, task: None };
    let _entered = span.enter();
    if let Err(problem) = state {
        table.journal.set_problem(Some(problem));
        return handle;
    }
    let orders = handle.orders.subscribe();
    let task = if intent.polling.is_some() {
        handle.apply(&intent);
        poll::supervise(Arc::clone(&table), orders, arrivals).boxed()
    } else {
        // Positions of another life of the slot mean nothing in this one.
        table.journal.edit(|state| state.run.take_if(|run| Some(run.life) != session.life));
        handle.apply(&intent);
        // At once, so that a table that is ready in time needs no replay.
        let feed = (!intent.paused).then(|| session.router.attach(intent.id));
        attempt::supervise(Arc::clone(&table), feed, orders, arrivals).boxed()
    };
    let both = async move {
        tokio::select! {
            () = task => {}
            never = upkeep::run(Arc::clone(&table)) => match never {},
            never = crate::compact::run(table) => match never {},
        }
    };
    handle.task = Some(tasks.spawn(both.instrument(span.clone())));
    handle
}

impl Handle {
    pub fn update(self, intent: TableIntent) -> Self {
        if self.task.is_some() {
            self.apply(&intent);
        }
        self
    }

    pub fn table(&self) -> Arc<Table> {
        Arc::clone(&self.table)
    }

    fn apply(&self, intent @ &TableIntent { paused, resyncs, .. }: &TableIntent) {
        let table = &self.table;
        if table.intent() != *intent
            && table.intent.send_replace(intent.clone()).placement != intent.placement
        {
            self.order(|orders| orders.placements += 1);
        }
        table.session.router.set_halted(table.id, paused);
        if table.journal.state(|state| state.resyncs < resyncs) {
            table.recopy("bq_cdc.resync was called.");
            table.journal.edit(|state| (state.resyncs, state.takes_over) = (resyncs, true));
        }
        self.order(|orders| (orders.paused, orders.resyncs) = (paused, resyncs));
    }

    fn order(&self, change: impl FnOnce(&mut Orders)) {
        self.orders.send_if_modified(|orders| {
            let before = *orders;
            change(orders);
            *orders != before
        });
    }

    pub fn let_go(&self, before: Lsn) {
        self.order(|orders| orders.let_go = before);
    }

    /// Has the task write what it holds, and end.
    pub fn drain(&self) {
        self.order(|orders| orders.draining = true);
        self.table.session.router.set_halted(self.table.id, true);
    }

    pub fn welcome_copier(&self, link: Link, export: Option<String>) {
        let _ = self.copiers.send(Copier { link, export });
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
        self.table.session.router.remove(self.table.id);
        self.table.session.journal.close(self.table.id);
    }
}
