//! One database's work, for as long as its recorder stays connected.
//!
//! Nothing survives a session but what Postgres has stored, so a restart of either side, a crash
//! and a reconnect all take the same path.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::intent::Removal;
use bq_cdc_protocol::message::{Destination, FromRecorder, Intent, Report, Start, StoredTable};
use bq_cdc_protocol::position::Lsn;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::{Instrument, error, info};

use crate::journal::Journal;
use crate::link::{Link, LinkError};
use crate::monitor::LastWord;
use crate::router::Router;
use crate::server::Services;
use crate::table::{self, Dataset, Table};

/// The recorder takes silence for a hung sidecar.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// Each report is a commit on the primary, so those that nobody waits for are gathered this long.
const GATHER: Duration = Duration::from_millis(250);
/// While a user waits, and for how long one word of that counts.
const HURRIED_GATHER: Duration = Duration::from_millis(25);
const HURRY: Duration = Duration::from_millis(500);

pub struct Session {
    pub database: String,
    pub services: Arc<Services>,
    pub router: Arc<Router>,
    pub journal: Arc<Journal>,
    /// `None` while the database has no slot.
    pub life: Option<i64>,
    /// See [`Start::booted`].
    pub booted: Lsn,
    /// See [`Start::regime`].
    pub regime: String,
    /// See [`Report::forked`].
    pub forked: AtomicBool,
    pub demands: table::poll::Demands,
    pub last_word: LastWord,
    tables: Mutex<HashMap<TableId, table::Handle>>,
}

impl Session {
    pub fn is_live(&self) -> bool {
        !self.router.is_shut()
    }

    /// Waits until the recorder has gone. Nothing is stored after that.
    pub async fn ended(&self) {
        self.router.await_shut().await;
    }

    pub fn table(&self, id: TableId) -> Option<Arc<Table>> {
        self.tables.lock().get(&id).map(table::Handle::table)
    }

    pub fn tables(&self) -> Vec<Arc<Table>> {
        self.tables.lock().values().map(table::Handle::table).collect()
    }

    pub fn table_count(&self) -> usize {
        self.tables.lock().len()
    }

    pub fn welcome_copier(&self, table: TableId, link: Link, export: Option<String>) {
        if let Some(handle) = self.tables.lock().get(&table) {
            handle.welcome_copier(link, export);
        }
    }
}

/// The session's own task: the conversation with the recorder, and the tables' tasks.
struct Conductor {
    session: Arc<Session>,
    dataset: Option<Arc<Dataset>>,
    stored: HashMap<TableId, StoredTable>,
    tasks: JoinSet<()>,
    /// The removals that have been started.
    removing: HashSet<TableId>,
    removals: JoinSet<TableId>,
    draining: bool,
    hurries_until: Instant,
}

impl Drop for Conductor {
    fn drop(&mut self) {
        self.session.router.shut();
        self.session.tables.lock().clear();
    }
}

pub async fn run(services: Arc<Services>, token: u64, start: Start, mut link: Link) -> Result<(), LinkError> {
    info!("Postgres connected with {} tables", start.intent.tables.len());
    let journal = Arc::new(Journal::default());
    let router = Arc::new(Router::new(start.confirmed, services.budget.clone(), Arc::clone(&journal.news)));
    let session = Arc::new(Session {
        database: start.database,
        services,
        router,
        journal,
        life: start.life,
        booted: start.booted,
        regime: start.regime,
        forked: false.into(),
        demands: Default::default(),
        last_word: LastWord::default(),
        tables: Mutex::default(),
    });
    let mut conductor = Conductor {
        session: Arc::clone(&session),
        dataset: start.destination.map(|destination: Destination| Arc::new(Dataset::new(destination))),
        stored: start.stored.into_iter().map(|table| (table.id, table)).collect(),
        tasks: JoinSet::new(),
        removing: HashSet::new(),
        removals: JoinSet::new(),
        draining: false,
        hurries_until: Instant::now(),
    };
    conductor.apply(start.intent);
    session.services.register(token, &session);
    let outcome = conductor.converse(&mut link).await;
    info!("Postgres disconnected");
    outcome
}

/// The last report.
struct Sent {
    at: Instant,
    delivered: Lsn,
    /// How long Postgres took to store it; `None` until it has.
    took: Option<Duration>,
}

impl Conductor {
    async fn converse(&mut self, link: &mut Link) -> Result<(), LinkError> {
        let session = Arc::clone(&self.session);
        let mut draining = session.services.draining.subscribe();
        let mut sent = self.report(link).await?;
        loop {
            let due = self.next_report(&sent);
            let finished = self.draining && self.tasks.is_empty();
            if due.is_some_and(|due| finished || due <= Instant::now()) {
                sent = self.report(link).await?;
                if finished {
                    return self.await_stored(link).await;
                }
                continue;
            }
            tokio::select! {
                message = link.receive() => match message?.0 {
                    FromRecorder::Intent(intent) => self.apply(intent),
                    FromRecorder::LetGo(before) => session.tables.lock().values().for_each(|table| table.let_go(before)),
                    FromRecorder::Standing(standing) => session.last_word.note(standing),
                    FromRecorder::Hurry => self.hurries_until = Instant::now() + HURRY,
                    FromRecorder::Stored => {
                        session.journal.confirm();
                        sent.took = Some(sent.at.elapsed());
                    }
                },
                () = session.journal.news.notified(), if due.is_some() => {}
                () = sleep_until(due.unwrap_or(sent.at)), if due.is_some() => {}
                Some(ended) = self.tasks.join_next() => if let Some(bug) = ended.err().filter(|error| error.is_panic()) {
                    error!("starting over after a bug: {bug}");
                    return Ok(());
                },
                Some(Ok(id)) = self.removals.join_next() => session.journal.removed(id),
                _ = draining.wait_for(|&draining| draining), if !self.draining => {
                    self.draining = true;
                    session.tables.lock().values().for_each(table::Handle::drain);
                }
            }
        }
    }

    /// When the next report is due; `None` while the last is not stored.
    fn next_report(&self, sent: &Sent) -> Option<Instant> {
        let (took, journal) = (sent.took?, &self.session.journal);
        let wait = if journal.is_urgent() {
            Duration::ZERO
        } else if journal.has_changes() || self.session.router.delivered() != sent.delivered {
            // However many tables are busy, the recorder works at most a tenth of the time.
            let least = if Instant::now() < self.hurries_until { HURRIED_GATHER } else { GATHER };
            (took * 10).clamp(least, HEARTBEAT)
        } else {
            HEARTBEAT
        };
        Some(sent.at + wait)
    }

    async fn report(&self, link: &mut Link) -> Result<Sent, LinkError> {
        // Tables write to the journal before they acknowledge. So, read in this order, the report
        // holds all the progress that lets the slot move to `delivered`.
        let delivered = self.session.router.delivered();
        let forked = self.session.forked.load(Ordering::Relaxed);
        link.send(&Report { delivered, forked, ..self.session.journal.take() }).await?;
        Ok(Sent { at: Instant::now(), delivered, took: None })
    }

    async fn await_stored(&self, link: &mut Link) -> Result<(), LinkError> {
        while link.receive::<FromRecorder>().await?.0 != FromRecorder::Stored {}
        Ok(())
    }

    fn apply(&mut self, intent: Intent) {
        let Some(dataset) = self.dataset.as_ref().filter(|_| !self.draining) else { return };
        let mut tables = self.session.tables.lock();
        let mut before = std::mem::take(&mut *tables);
        for wanted in intent.tables {
            let (id, stored) = (wanted.id, self.stored.remove(&wanted.id));
            let object = dataset.or_named(wanted.placement.dataset.as_deref()).table(&wanted.bq_name);
            let is_being_deleted = |removal: &Removal| {
                (&removal.project, &removal.dataset, &removal.bq_name)
                    == (&object.project, &object.dataset, &object.table)
            };
            let handle = match before.remove(&id) {
                Some(handle) => handle.update(wanted),
                // Its objects would be deleted under it. The next intent comes when they are gone.
                // A table that waits here does not hold the slot, so only one that has never run may.
                None if stored.is_none() && intent.removals.iter().any(is_being_deleted) => continue,
                None => table::start(&self.session, dataset, wanted, stored, &mut self.tasks),
            };
            tables.insert(id, handle);
        }
        // Ends the tasks of removed tables.
        drop(before);
        for removal in intent.removals.into_iter().filter(|removal| self.removing.insert(removal.id)) {
            let (id, session) = (removal.id, Arc::clone(&self.session));
            self.removals.spawn(table::removal::remove(session, removal).map(move |()| id).in_current_span());
        }
        self.session.router.set_epoch(intent.epoch);
    }
}
