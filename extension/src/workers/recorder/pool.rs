//! Starts the decoder, the replayer, the copiers and the subscriber of one database.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::intent::TableIntent;
use bq_cdc_protocol::message::Problem;

use super::pollers::Pollers;
use crate::pg::process::{Child, Role};
use crate::pg::settings;
use crate::pg::shared;
use crate::store::Store;
use crate::workers::health::no_free_worker;

/// Between two starts of the same worker.
pub const RESTART_DELAY: Duration = Duration::from_millis(50);
const RESTART_DELAY_AFTER_ERROR: Duration = Duration::from_secs(2);
const SUBSCRIBER_DELAY: Duration = Duration::from_secs(1);
const IDLE_LIMIT: Duration = Duration::from_secs(5);

struct Copier {
    table: TableId,
    child: Child,
    wanted_at: Instant,
}

pub struct WorkerPool {
    database: u32,
    decoder: Option<Child>,
    decoder_started: Option<Instant>,
    replayer: Option<Child>,
    replayer_started: Option<Instant>,
    copiers: Vec<Copier>,
    /// When each table last lost a copier.
    copier_ended: HashMap<TableId, Instant>,
    pollers: Pollers,
    subscriber: Option<(Child, Instant)>,
    /// The kind of worker that the server last had no room for.
    unfilled: Option<&'static str>,
}

impl WorkerPool {
    pub fn new(database: u32, store: Store) -> Self {
        let pollers = Pollers::new(database, store);
        Self {
            database,
            decoder: None,
            decoder_started: None,
            replayer: None,
            replayer_started: None,
            copiers: Vec::new(),
            copier_ended: HashMap::new(),
            pollers,
            subscriber: None,
            unfilled: None,
        }
    }

    /// Forgets the workers that have ended. True if the decoder is one of them.
    pub fn reap(&mut self) -> bool {
        self.pollers.watch();
        self.replayer.take_if(|replayer| replayer.has_ended());
        let ended = self.copiers.extract_if(.., |copier| copier.child.has_ended());
        self.copier_ended.extend(ended.map(|copier| (copier.table, Instant::now())));
        self.decoder.take_if(|decoder| decoder.has_ended()).is_some()
    }

    /// Whether a worker has ended so lately that its successor cannot start yet.
    pub fn is_restarting(&self) -> bool {
        let is_recent = |at: &Instant| at.elapsed() < 2 * RESTART_DELAY;
        self.copier_ended.values().any(is_recent)
            || self.replayer.is_none() && self.replayer_started.as_ref().is_some_and(is_recent)
            || self.decoder.is_none() && self.decoder_started.as_ref().is_some_and(is_recent)
    }

    pub fn has_decoder(&self) -> bool {
        self.decoder.is_some()
    }

    pub fn stop_decoder(&mut self) {
        self.replayer.take().into_iter().chain(self.decoder.take()).for_each(Child::stop);
        shared::update(self.database, |entry| entry.decoder_problem = Default::default());
    }

    pub fn problem(&self) -> Option<Problem> {
        self.unfilled.map(no_free_worker)
    }

    /// `session_age` is how long the sidecar has had to say which tables want copiers.
    pub fn start_workers(
        &mut self,
        tables: &[TableIntent],
        wanted: &[(TableId, usize)],
        session_age: Duration,
    ) {
        self.unfilled = None;
        if tables.iter().any(|table| table.polling.is_none()) && self.decoder.is_none() {
            self.start_decoder();
        }
        let readable = tables.iter().filter(|table| table.has_source());
        let is_polled: HashMap<_, _> = readable.map(|table| (table.id, table.polling.is_some())).collect();
        self.copiers.retain(|copier| is_polled.contains_key(&copier.table));
        self.copier_ended.retain(|table, _| is_polled.contains_key(table));
        self.pollers.forget_all_but(|table| is_polled.contains_key(table));
        let wanted = wanted.iter().filter(|(table, _)| is_polled.contains_key(table));
        let (reads, mut copiers_wanted): (Vec<_>, Vec<(TableId, usize)>) =
            wanted.partition(|(table, _)| is_polled[table]);
        // A table whose copier has made way, or keeps failing, goes to the back.
        copiers_wanted.sort_by_key(|(table, _)| self.copier_ended.get(table).copied());
        for copier in &mut self.copiers {
            if session_age < IDLE_LIMIT || copiers_wanted.iter().any(|&(table, _)| table == copier.table) {
                copier.wanted_at = Instant::now();
            }
        }
        let left_out = self.start_copiers(&copiers_wanted).is_some_and(|table| self.count(table) == 0);
        let crowding =
            self.copiers.iter().map(|copier| copier.table).find(|&table| left_out && self.count(table) > 1);
        shared::update(self.database, |entry| (entry.crowding, entry.lacks_copiers) = (crowding, left_out));
        if !self.pollers.start_workers(&reads.iter().map(|&(table, _)| table).collect::<Vec<_>>()) {
            self.unfilled = Some("copier");
        }
    }

    /// Without a worker or a slot to spare, the decoder goes back to the slot's position for all tables.
    pub fn tend_replayer(&mut self, is_wanted: bool) {
        let is_due = self.replayer_started.is_none_or(|at| at.elapsed() >= RESTART_DELAY);
        if !is_wanted || !is_due || self.replayer.is_some() {
            return;
        }
        let mut has_failed = false;
        shared::update(self.database, |entry| has_failed = std::mem::take(&mut entry.has_replay_failed));
        self.replayer = (!has_failed).then(|| Child::start(Role::Replayer, self.database)).flatten();
        self.replayer_started = Some(Instant::now());
        if let Some(decoder) = self.decoder.as_ref().filter(|_| self.replayer.is_none()) {
            decoder.terminate();
        }
    }

    /// It needs no session, and leaves by itself when it has no work.
    pub fn tend_subscriber(&mut self, is_wanted: bool) {
        self.subscriber.take_if(|(child, at)| child.has_ended() && at.elapsed() >= SUBSCRIBER_DELAY);
        if is_wanted && self.subscriber.is_none() {
            self.subscriber =
                Child::start(Role::Subscriber, self.database).map(|child| (child, Instant::now()));
        }
    }

    fn count(&self, table: TableId) -> usize {
        self.copiers.iter().filter(|copier| copier.table == table).count()
    }

    /// A copier for every table before a second one for any. Returns the table that there was no room for.
    fn start_copiers(&mut self, copiers_wanted: &[(TableId, usize)]) -> Option<TableId> {
        let rounds = copiers_wanted.iter().map(|&(_, wanted)| wanted).max()?.min(settings::max_copiers());
        let asking = |round| {
            copiers_wanted
                .iter()
                .filter(move |&&(_, wanted)| wanted > round)
                .map(move |&(table, _)| (round, table))
        };
        let is_refused = |&(round, table): &(usize, TableId)| {
            let has_just_ended = self.copier_ended.get(&table).is_some_and(|at| at.elapsed() < RESTART_DELAY);
            self.count(table) <= round && !has_just_ended && !self.start_copier(table)
        };
        (0..rounds).flat_map(asking).find(is_refused).map(|(_, table)| table)
    }

    fn start_decoder(&mut self) {
        let failed = shared::read(self.database).decoder_problem.get().is_some();
        let delay = if failed { RESTART_DELAY_AFTER_ERROR } else { RESTART_DELAY };
        if self.decoder_started.is_none_or(|at| at.elapsed() >= delay) {
            self.decoder = Child::start(Role::Decoder, self.database);
            match self.decoder {
                Some(_) => self.decoder_started = Some(Instant::now()),
                None => self.unfilled = Some("decoder"),
            }
        }
    }

    /// False if there is no room for another.
    fn start_copier(&mut self, table: TableId) -> bool {
        if self.copiers.len() >= settings::max_copiers() {
            // The copier of a failing or paused table waits with its snapshot, but not for long at others' cost.
            let idle = self.copiers.iter().position(|copier| copier.wanted_at.elapsed() > IDLE_LIMIT);
            let Some(idle) = idle.filter(|_| self.count(table) == 0) else { return false };
            self.copiers.remove(idle).child.stop();
        }
        match Child::start(Role::Copier(table), self.database) {
            Some(child) => self.copiers.push(Copier { table, child, wanted_at: Instant::now() }),
            None if self.copiers.is_empty() => self.unfilled = Some("copier"),
            None => return false,
        }
        self.unfilled.is_none()
    }
}
