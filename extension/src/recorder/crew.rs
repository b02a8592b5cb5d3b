//! Starts the decoder and the copiers of one database.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::Problem;

use crate::launcher::no_free_worker;
use crate::pg::process::{Child, Role};
use crate::pg::shared;
use crate::settings;

/// Between two starts of the same worker.
const RESTART_DELAY: Duration = Duration::from_millis(100);
const RESTART_DELAY_AFTER_ERROR: Duration = Duration::from_secs(2);

pub struct Crew {
    database: u32,
    decoder: Option<Child>,
    decoder_started: Option<Instant>,
    copiers: Vec<(TableId, Child)>,
    copier_ended: HashMap<TableId, Instant>,
    /// The kind of worker that the server last had no room for.
    unfilled: Option<&'static str>,
}

impl Crew {
    pub fn new(database: u32) -> Self {
        let (copiers, copier_ended) = Default::default();
        Self { database, decoder: None, decoder_started: None, copiers, copier_ended, unfilled: None }
    }

    /// Forgets the workers that have ended. True if the decoder is one of them.
    pub fn reap(&mut self) -> bool {
        self.copier_ended.retain(|_, at| at.elapsed() < RESTART_DELAY);
        let ended = self.copiers.extract_if(.., |(_, child)| child.has_ended());
        self.copier_ended.extend(ended.map(|(table, _)| (table, Instant::now())));
        self.decoder.take_if(|decoder| decoder.has_ended()).is_some()
    }

    pub fn has_decoder(&self) -> bool {
        self.decoder.is_some()
    }

    pub fn stop_decoder(&mut self) {
        self.decoder.take().into_iter().for_each(Child::stop);
        shared::update(self.database, |entry| entry.decoder_problem = Default::default());
    }

    pub fn problem(&self) -> Option<Problem> {
        self.unfilled.map(no_free_worker)
    }

    pub fn staff(&mut self, wants_decoder: bool, copiers_wanted: &[(TableId, usize)]) {
        self.unfilled = None;
        if wants_decoder && self.decoder.is_none() {
            self.start_decoder();
        }
        // A copier for every table before a second one for any.
        for round in 0..settings::max_copiers() {
            let mut asking = copiers_wanted.iter().filter(|&&(_, wanted)| wanted > round).peekable();
            if asking.peek().is_none() {
                break;
            }
            for &(table, _) in asking {
                let running = self.copiers.iter().filter(|(id, _)| *id == table).count();
                if running <= round
                    && !self.copier_ended.contains_key(&table)
                    && !self.start_copier(table, copiers_wanted)
                {
                    return;
                }
            }
        }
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
    fn start_copier(&mut self, table: TableId, copiers_wanted: &[(TableId, usize)]) -> bool {
        if self.copiers.len() >= settings::max_copiers() {
            // The copier of a failing or paused table waits with its snapshot, but not at others' cost.
            let is_first = self.copiers.iter().all(|(id, _)| *id != table);
            let is_idle =
                |(id, _): &(TableId, Child)| copiers_wanted.iter().all(|(wanting, _)| wanting != id);
            let Some(idle) = self.copiers.iter().position(is_idle).filter(|_| is_first) else { return false };
            self.copiers.remove(idle).1.stop();
        }
        match Child::start(Role::Copier(table), self.database) {
            Some(child) => self.copiers.push((table, child)),
            None if self.copiers.is_empty() => self.unfilled = Some("copier"),
            None => return false,
        }
        self.unfilled.is_none()
    }
}
