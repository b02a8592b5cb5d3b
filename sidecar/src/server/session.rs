//! The conversation with a database's recorder, which is as long as its tables run.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bq_cdc_core::scheduler::{Command, Scheduler};
use bq_cdc_protocol::message::{FromRecorder, Start};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tracing::{Instrument, error, info};

use super::standing::LastWord;
use crate::commands::errand;
use crate::sink::Datasets;
use crate::support::clock::{now, sleep_until};
use crate::support::link::{Link, LinkError};
use crate::support::services::Services;
use crate::table::{Database, freshness};

pub struct Session {
    pub name: String,
    pub database: Arc<Database>,
    pub last_word: LastWord,
}

/// Lets a session's decoder, copiers and users find it, by its token.
pub struct Sessions {
    pub services: Arc<Services>,
    by_token: Mutex<HashMap<u64, Weak<Session>>>,
}

impl Sessions {
    pub fn new(services: Services) -> Self {
        Self { services: Arc::new(services), by_token: Mutex::default() }
    }

    pub fn all(&self) -> Vec<Arc<Session>> {
        self.by_token.lock().values().filter_map(Weak::upgrade).collect()
    }

    pub fn database(&self, token: u64) -> Option<Arc<Database>> {
        Some(Arc::clone(&self.by_token.lock().get(&token)?.upgrade()?.database))
    }

    fn register(&self, token: u64, session: &Arc<Session>) {
        let mut by_token = self.by_token.lock();
        by_token.retain(|_, session| session.strong_count() > 0);
        by_token.insert(token, Arc::downgrade(session));
    }
}

/// Dropping it ends the session and all its tasks.
struct Conversation {
    session: Arc<Session>,
    tasks: JoinSet<()>,
    /// With all else that a drain does not wait for.
    errands: JoinSet<()>,
}

impl Drop for Conversation {
    fn drop(&mut self) {
        self.session.database.scheduler.end();
    }
}

pub async fn run(sessions: &Sessions, token: u64, start: Start, mut link: Link) -> Result<(), LinkError> {
    info!("Postgres connected with {} tables", start.intent.tables.len());
    let (name, datasets) = (start.database.clone(), Datasets::new(start.destination.as_ref()));
    let (scheduler, commands) = Scheduler::start(start, &sessions.services.budget);
    let database = Arc::new(Database::new(Arc::clone(&sessions.services), scheduler, datasets));
    let session = Arc::new(Session { name, database, last_word: LastWord::default() });
    let mut conversation = Conversation { session, tasks: JoinSet::new(), errands: JoinSet::new() };
    conversation.obey(commands);
    if let Some(every) = sessions.services.sync_every {
        let database = Arc::clone(&conversation.session.database);
        conversation.errands.spawn(freshness::run(database, every).in_current_span());
    }
    sessions.register(token, &conversation.session);
    let outcome = conversation.converse(&mut link).await;
    info!("Postgres disconnected");
    outcome
}

impl Conversation {
    async fn converse(&mut self, link: &mut Link) -> Result<(), LinkError> {
        let database = Arc::clone(&self.session.database);
        let (scheduler, mut is_draining) = (&database.scheduler, false);
        loop {
            let (news, at) = (scheduler.listen(), now());
            let (due, is_finished) = (scheduler.report_due(at), is_draining && self.tasks.is_empty());
            if due.is_some_and(|due| is_finished || due <= at) {
                link.send(&scheduler.take_report(at)).await?;
                if is_finished {
                    while link.receive::<FromRecorder>().await?.0 != FromRecorder::Stored {}
                    return Ok(());
                }
                continue;
            }
            tokio::select! {
                message = link.receive() => match message?.0 {
                    FromRecorder::Intent(intent) => self.obey(scheduler.apply(intent)),
                    FromRecorder::Evict(before) => scheduler.evict(before),
                    FromRecorder::Standing(standing) => self.session.last_word.note(standing),
                    FromRecorder::Hurry => scheduler.hurry(now()),
                    FromRecorder::Moment(moment) => scheduler.handle_moment(moment),
                    FromRecorder::Stored => scheduler.handle_stored(now()),
                },
                () = news, if due.is_some() => {}
                () = sleep_until(due) => {}
                Some(ended) = self.tasks.join_next() => if let Some(bug) = ended.err().filter(|error| error.is_panic()) {
                    error!("starting over after a bug: {bug}");
                    return Ok(());
                },
                Some(_) = self.errands.join_next() => {}
                () = database.services.draining.cancelled(), if !is_draining => {
                    is_draining = true;
                    scheduler.drain();
                }
            }
        }
    }

    fn obey(&mut self, commands: Vec<Command>) {
        let database = &self.session.database;
        for command in commands {
            match command {
                Command::Start(table, feed) => database.start(table, feed, &mut self.tasks),
                Command::Stop(id) => database.stop(id),
                Command::Run(errand) => {
                    self.errands.spawn(errand::run(Arc::clone(database), errand).in_current_span());
                }
            }
        }
    }
}
