//! The recorder's care for the copiers that read sources without WAL.
//!
//! Such a copier can be deep in a user's query, or wait for the sidecar with that query's locks.
//! It cannot be relied on to leave, so it is ended once its rows are not wanted, or once a
//! statement waits for it: the application's writes would queue behind that statement.
//!
//! They have an allowance of their own, so that a long copy delays no poll.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use serde_json::json;

use crate::pg::process::{Child, Role};
use crate::pg::shared;
use crate::pg::spi::Access;
use crate::settings;
use crate::store::Store;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// The sidecar wants a copier for a moment after that has finished, or for good if it never arrived.
const SUCCESSOR_DELAY: Duration = Duration::from_secs(1);

struct Reader {
    table: TableId,
    session: u64,
    child: Child,
    /// It has been told to end. One that is stuck in a foreign server's library may take its time.
    is_dismissed: bool,
}

impl Reader {
    fn dismiss(&mut self) {
        if !std::mem::replace(&mut self.is_dismissed, true) {
            self.child.terminate();
        }
    }
}

pub struct Readers {
    database: u32,
    store: Store,
    running: Vec<Reader>,
    /// The tables that want a copier and have none, longest first.
    waiting: VecDeque<TableId>,
    /// The tables that have had the copier that they are asking for, and when it ended.
    served: Vec<(TableId, Instant)>,
    looked_at: Instant,
}

impl Readers {
    pub fn new(database: u32, store: Store) -> Self {
        let (running, waiting, served) = Default::default();
        Self { database, store, running, waiting, served, looked_at: Instant::now() }
    }

    /// To be called often, with or without a sidecar.
    pub fn watch(&mut self) {
        let ended = self.running.extract_if(.., |reader| reader.child.has_ended());
        self.served
            .extend(ended.filter(|reader| !reader.is_dismissed).map(|reader| (reader.table, Instant::now())));
        let session = shared::read(self.database).session;
        self.running.iter_mut().filter(|reader| reader.session != session).for_each(Reader::dismiss);

        let active = self.running.iter().filter(|reader| !reader.is_dismissed);
        let active: Vec<_> = active.filter_map(|reader| Some((reader.table, reader.child.pid()?))).collect();
        if !active.is_empty() && self.looked_at.elapsed() >= LOOK_EVERY {
            self.looked_at = Instant::now();
            let readers: Vec<_> =
                active.iter().map(|(table, pid)| json!({ "id": table, "pid": pid })).collect();
            let in_the_way: Vec<TableId> =
                self.store.call("_in_the_way", Access::Write, &readers).unwrap_or_default();
            self.running
                .iter_mut()
                .filter(|reader| in_the_way.contains(&reader.table))
                .for_each(Reader::dismiss);
        }
    }

    /// False if the server has no worker to spare for any of the tables.
    pub fn staff(&mut self, wanted: &[TableId]) -> bool {
        self.running.iter_mut().filter(|reader| !wanted.contains(&reader.table)).for_each(Reader::dismiss);
        self.served.retain(|(table, at)| wanted.contains(table) && at.elapsed() < SUCCESSOR_DELAY);
        let is_waiting = |table: &TableId| {
            self.running.iter().all(|reader| reader.table != *table)
                && self.served.iter().all(|(served, _)| served != table)
        };
        self.waiting.retain(|table| wanted.contains(table));
        for table in wanted.iter().copied().filter(is_waiting) {
            if !self.waiting.contains(&table) {
                self.waiting.push_back(table);
            }
        }
        let session = shared::read(self.database).session;
        while self.running.iter().filter(|reader| !reader.is_dismissed).count() < settings::max_copiers()
            && let Some(&table) = self.waiting.front()
        {
            let Some(child) = Child::start(Role::Copier(table), self.database) else {
                return !self.running.is_empty();
            };
            self.running.push(Reader { table, session, child, is_dismissed: false });
            self.waiting.pop_front();
        }
        true
    }
}
