//! The recorder's care for the copiers that read sources without WAL.
//!
//! Such a copier can be deep in a user's query, or wait for the sidecar with that query's locks.
//! It cannot be relied on to leave, so it is ended once its rows are not wanted, or once a
//! statement waits for it: the application's writes would queue behind that statement.
//!
//! They have an allowance of their own, so that a long copy delays no poll. While long reads take all of
//! it, a table whose last read was quick may have one more.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use serde_json::json;

use crate::pg::process::{Child, Role};
use crate::pg::settings;
use crate::pg::shared;
use crate::pg::spi::Access;
use crate::store::Store;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// The sidecar wants a copier for a moment after that has finished, or for good if it never arrived.
const SUCCESSOR_DELAY: Duration = Duration::from_secs(1);
/// A read that ends within this time is quick. One that waits for BigQuery to time out is not.
const QUICK: Duration = Duration::from_secs(5);
/// How long the youngest read has run before a quick one goes beside it.
const PATIENCE: Duration = Duration::from_secs(1);

struct Poller {
    table: TableId,
    started_at: Instant,
    session: u64,
    child: Child,
    /// It runs beside the allowance.
    is_extra: bool,
    /// It has been told to end. One that is stuck in a foreign server's library may take its time.
    is_dismissed: bool,
}

impl Poller {
    fn dismiss(&mut self) {
        if !std::mem::replace(&mut self.is_dismissed, true) {
            self.child.terminate();
        }
    }
}

pub struct Pollers {
    database: u32,
    store: Store,
    running: Vec<Poller>,
    /// The tables that want a copier and have none, longest first.
    waiting: VecDeque<TableId>,
    /// The tables that have had the copier that they are asking for, and when it ended.
    served: Vec<(TableId, Instant)>,
    quick: HashSet<TableId>,
    looked_at: Instant,
}

impl Pollers {
    pub fn new(database: u32, store: Store) -> Self {
        Self {
            database,
            store,
            running: Vec::new(),
            waiting: VecDeque::new(),
            served: Vec::new(),
            quick: HashSet::new(),
            looked_at: Instant::now(),
        }
    }

    /// To be called often, with or without a sidecar.
    pub fn watch(&mut self) {
        for poller in self.running.extract_if(.., |poller| poller.child.has_ended()) {
            self.served.extend((!poller.is_dismissed).then(|| (poller.table, Instant::now())));
            self.quick.extend((poller.started_at.elapsed() < QUICK).then_some(poller.table));
        }
        let session = shared::read(self.database).session;
        self.running.iter_mut().filter(|poller| poller.session != session).for_each(Poller::dismiss);

        let active = self.running.iter().filter(|poller| !poller.is_dismissed);
        let active: Vec<_> = active.filter_map(|poller| Some((poller.table, poller.child.pid()?))).collect();
        if !active.is_empty() && self.looked_at.elapsed() >= LOOK_EVERY {
            self.looked_at = Instant::now();
            let pollers: Vec<_> =
                active.iter().map(|(table, pid)| json!({ "id": table, "pid": pid })).collect();
            let in_the_way: Vec<TableId> =
                self.store.call("_in_the_way", Access::Write, &pollers).unwrap_or_default();
            self.running
                .iter_mut()
                .filter(|poller| in_the_way.contains(&poller.table))
                .for_each(Poller::dismiss);
        }
    }

    /// False if the server has no worker to spare for any of the tables.
    pub fn start_workers(&mut self, wanted: &[TableId]) -> bool {
        self.running.iter_mut().filter(|poller| !wanted.contains(&poller.table)).for_each(Poller::dismiss);
        self.served.retain(|(table, at)| wanted.contains(table) && at.elapsed() < SUCCESSOR_DELAY);
        let is_waiting = |table: &TableId| {
            self.running.iter().all(|poller| poller.table != *table)
                && self.served.iter().all(|(served, _)| served != table)
        };
        self.waiting.retain(|table| wanted.contains(table));
        for table in wanted.iter().copied().filter(is_waiting) {
            if !self.waiting.contains(&table) {
                self.waiting.push_back(table);
            }
        }
        let session = shared::read(self.database).session;
        while let Some((position, table, is_extra)) = self.next_turn() {
            let Some(child) = Child::start(Role::Copier(table), self.database) else {
                return !self.running.is_empty();
            };
            self.running.push(Poller {
                table,
                started_at: Instant::now(),
                session,
                child,
                is_extra,
                is_dismissed: false,
            });
            self.waiting.remove(position);
            self.quick.remove(&table);
        }
        true
    }

    /// The waiting table that may have a copier now, its position in the queue, and whether that is the extra one.
    /// The allowance always goes to the head of the queue, so that quick tables cannot starve another.
    fn next_turn(&self) -> Option<(usize, TableId, bool)> {
        let active = || self.running.iter().filter(|poller| !poller.is_dismissed);
        if active().filter(|poller| !poller.is_extra).count() < settings::max_copiers() {
            return Some((0, *self.waiting.front()?, false));
        }
        let has_room = active().all(|poller| !poller.is_extra && poller.started_at.elapsed() >= PATIENCE);
        let position = self.waiting.iter().position(|table| has_room && self.quick.contains(table))?;
        Some((position, self.waiting[position], true))
    }

    pub fn forget_all_but(&mut self, is_replicated: impl Fn(&TableId) -> bool) {
        self.quick.retain(is_replicated);
    }
}
