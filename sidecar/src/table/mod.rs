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
mod definition;
mod drift;
mod state;
mod target;

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery::TableRef;
use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::{StoredTable, TableIntent, WriteMode};
use bq_cdc_protocol::position::Lsn;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tracing::{Instrument, info_span};

use self::copier::Copier;
use self::definition::Owner;
pub use self::state::TableState;
pub use self::target::Dataset;
use crate::journal::TableJournal;
use crate::link::Link;
use crate::pace::RateLimit;
use crate::server::Services;
use crate::session::Session;

/// What stays the same for as long as a table is replicated.
pub struct Table {
    id: TableId,
    pub write_mode: WriteMode,
    bq_name: String,
    source: String,
    pub journal: TableJournal,
    session: Arc<Session>,
    dataset: Arc<Dataset>,
    /// Of the object that users query, and of a mirror's physical tables.
    updates: [RateLimit; 2],
}

impl Table {
    pub fn services(&self) -> &Services {
        &self.session.services
    }

    /// What users query: a mirror's view, or the history itself.
    pub fn public_table(&self) -> TableRef {
        self.dataset.table(&self.bq_name)
    }

    fn owner(&self) -> Owner<'_> {
        Owner { source: &self.source, mode: self.write_mode }
    }

    fn updates(&self, name: &str) -> &RateLimit {
        &self.updates[usize::from(name != self.bq_name)]
    }

    fn reach(&self) -> Lsn {
        self.session.router.reach(self.id)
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
    let span = info_span!("table", name = ?intent.bq_name);
    let (json, lanes) = stored.map(|stored| (stored.state, stored.lanes)).unwrap_or_default();
    let state = TableState::from_json(json.as_deref(), &lanes);
    let table = Arc::new(Table {
        id: intent.id,
        write_mode: intent.write_mode,
        bq_name: intent.bq_name.clone(),
        source: intent.source.clone(),
        journal: session.journal.open(intent.id, state.clone().unwrap_or_default(), lanes),
        session: Arc::clone(session),
        dataset: Arc::clone(dataset),
        updates: [(); 2].map(|()| RateLimit::new(5, Duration::from_secs(10))),
    });
    session.router.add(intent.id);
    let ((copiers, arrivals), orders) = (unbounded_channel(), watch::Sender::default());
    let mut handle = Handle { table: Arc::clone(&table), orders, copiers, task: None };
    let _entered = span.enter();
    if let Err(problem) = state {
        table.journal.set_problem(Some(problem));
        return handle;
    }
    // Positions of another life of the slot mean nothing in this one.
    table.journal.edit(|state| state.run.take_if(|run| Some(run.life) != session.life));
    handle.apply(&intent);
    // At once, so that a table that is ready in time needs no replay.
    let feed = (!intent.paused).then(|| session.router.attach(intent.id));
    let task = attempt::supervise(table, feed, handle.orders.subscribe(), arrivals);
    handle.task = Some(tasks.spawn(task.instrument(span.clone())));
    handle
}

impl Handle {
    pub fn update(self, intent: TableIntent) -> Self {
        if self.task.is_some() {
            self.apply(&intent);
        }
        self
    }

    fn apply(&self, &TableIntent { paused, resyncs, .. }: &TableIntent) {
        let table = &self.table;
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
