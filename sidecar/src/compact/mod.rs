//! Merges a history into a plain table, its *base table*.
//!
//! The base table is always the source as of one commit: that before the *watermark*. A job moves
//! the watermark to where the table has reached on every lane, and changes the base table whole or
//! not at all. The job is stored as a *claim* before it starts, and its id is known, so after a
//! crash BigQuery tells whether it ran. The ids also keep two [`jobs`] off one table. Whenever the
//! base table's contents are in doubt, it is rebuilt from the newest complete copy.
//!
//! All this runs beside the table's task and shares only the journal with it, so no failure here
//! holds up the history.

mod jobs;
mod round;
mod serve;
mod sql;
mod state;
mod step;
mod trail;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use bq_cdc_protocol::compact::Outcome;
use bq_cdc_protocol::message::Problem;
use clap::value_parser;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{Instant, sleep};
use tracing::warn;

use self::round::Round;
pub use self::serve::serve;
pub use self::state::State;
use self::trail::InFlight;
pub use self::trail::Written;
use crate::pace::Backoff;
use crate::table::{Table, TableState};

/// How often a compaction that is due looks whether the copy is complete.
const COPY_POLL: Duration = Duration::from_millis(500);
/// For a job whose end is not known.
const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

#[derive(Debug, clap::Args)]
#[group(id = "compaction")]
pub struct Options {
    /// Tables that may be compacted at once
    #[arg(long, env = "BQ_CDC_MAX_COMPACTIONS", value_name = "N", default_value_t = 16)]
    #[arg(value_parser = value_parser!(u16).range(1..=256))]
    max_compactions: u16,

    /// How long a compaction's job may take before it is cancelled
    #[arg(long, env = "BQ_CDC_JOB_TIMEOUT", value_name = "SECONDS", default_value_t = 4 * 60 * 60)]
    #[arg(value_parser = value_parser!(u32).range(1..=86_400))]
    job_timeout: u32,
}

/// What all sessions share.
pub struct Pool {
    places: Semaphore,
    budget: Duration,
}

impl Pool {
    pub fn new(options: &Options) -> Self {
        let budget = Duration::from_secs(options.job_timeout.into());
        Self { places: Semaphore::new(options.max_compactions.into()), budget }
    }
}

type Caller = oneshot::Sender<Outcome>;

/// One table's part.
pub struct Compactor {
    /// Held while the trail is noted or cut.
    in_flight: Mutex<InFlight>,
    calls: mpsc::UnboundedSender<Caller>,
    /// Until [`run`] takes it.
    callers: Mutex<Option<mpsc::UnboundedReceiver<Caller>>>,
}

impl Default for Compactor {
    fn default() -> Self {
        let (calls, callers) = mpsc::unbounded_channel();
        Self { in_flight: Mutex::default(), calls, callers: Mutex::new(Some(callers)) }
    }
}

impl Compactor {
    /// The outcome of a compaction that begins after this call. `None` if the table's task ends first.
    async fn ask(&self) -> Option<Outcome> {
        let (caller, answer) = oneshot::channel();
        self.calls.send(caller).ok()?;
        answer.await.ok()
    }
}

fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

fn edit(table: &Table, change: impl FnOnce(&mut State)) {
    table.journal.edit(|state| change(&mut state.compaction));
}

/// Must come before the table acknowledges these commits.
pub fn note(table: &Table, written: Written) {
    if written.is_empty() {
        return;
    }
    let mut in_flight = table.compactor.in_flight.lock();
    in_flight.add(&written, table.reach());
    // An edit copies the table's whole state, and few batches need one.
    let before = table.journal.state(|state| state.compaction.trail);
    let mut after = before;
    after.note(&written);
    if after != before {
        edit(table, |state| state.trail.note(&written));
    }
}

fn check_running(table: &Table) -> Result<(), Problem> {
    let intent = table.intent.borrow();
    if intent.paused || table.session.forked.load(Ordering::Relaxed) {
        Err(Problem::new("the table is paused", "Call bq_cdc.resume."))
    } else if intent.polling.is_some() {
        Err(Problem::new("a polled table cannot be compacted", "Add it with write_mode => 'current_state'."))
    } else {
        Ok(())
    }
}

/// The generation to compact, and the time of its copy.
fn complete_generation(state: &TableState) -> Result<(u64, i64), Problem> {
    let run = state.sound_run().filter(|run| run.copy.is_none());
    match run.and_then(|run| Some((run.handovers.last()?, &run.schema.key))) {
        None => {
            Err(Problem::new("the table is being copied again", "Call bq_cdc.compact, which waits for that."))
        }
        Some((_, key)) if key.is_empty() => Err(Problem::new(
            "the table has no key that its replica identity covers",
            "Give it a primary key, and REPLICA IDENTITY DEFAULT or FULL.",
        )),
        Some(((generation, snapshot), _)) => Ok((*generation, snapshot.time)),
    }
}

fn is_copied(table: &Table) -> bool {
    table.journal.state(|state| state.sound_run().is_some() && state.copy().is_none())
}

/// Runs beside a table's task, and is dropped with it.
pub async fn run(table: Arc<Table>) -> Infallible {
    let Some(mut calls) = table.compactor.callers.lock().take() else { return std::future::pending().await };
    let (mut intent, mut retries) = (table.intent.subscribe(), RETRIES);
    let (mut looked_ms, mut retry_at) = (None, Instant::now());
    loop {
        let every = intent.borrow_and_update().compact_every_s.map(Duration::from_secs);
        let (is_claimed, due) = table.journal.state(|TableState { compaction, .. }| {
            (compaction.claim.is_some(), every.map(|every| compaction.due_in(every, looked_ms, now_ms())))
        });
        let wait = if is_claimed { Some(retry_at.saturating_duration_since(Instant::now())) } else { due };
        let wait = wait.filter(|_| check_running(&table).is_ok());
        let mut callers = tokio::select! {
            Some(caller) = calls.recv() => vec![caller],
            Ok(()) = intent.changed() => {
                // What the user has changed may be the mend for a failure.
                looked_ms = None;
                continue;
            }
            Some(()) = async { sleep(wait?).await; Some(()) } => Vec::new(),
        };
        if callers.is_empty() && !is_claimed && !is_copied(&table) {
            sleep(COPY_POLL).await;
            continue;
        }
        let _place = table.services().compactions.places.acquire().await;
        callers.extend(std::iter::from_fn(|| calls.try_recv().ok()));
        let round = Round::new(&table);
        let outcome = if callers.is_empty() && is_claimed {
            round.resume().await
        } else {
            looked_ms = Some(now_ms());
            async {
                check_running(&table)?;
                round.run().await.map(Some)
            }
            .await
        };
        if outcome.is_ok() {
            retries.reset();
        }
        retry_at = Instant::now() + retries.delay();
        conclude(&table, outcome, callers).await;
    }
}

/// Stores how a round has ended, and then tells those who wait.
async fn conclude(table: &Table, outcome: Result<Option<Outcome>, Problem>, callers: Vec<Caller>) {
    let Some(outcome) = outcome.unwrap_or_else(|problem| Some(problem.into())) else { return };
    // A pause or a new copy that came in between is no failure, and the schedule waits for its end.
    if outcome.problem.is_none() || is_copied(table) && check_running(table).is_ok() {
        let before = table.journal.state(|state| state.compaction.failure.clone());
        match (&before, &outcome.problem) {
            (None, Some(problem)) => table.journal.log("compaction_failed", &problem.message),
            (Some(_), Some(problem)) => warn!(error = ?problem.message, "cannot compact"),
            (Some(_), None) => table.journal.log("compaction_recovered", "The last error is over."),
            (None, None) => {}
        }
        edit(table, |state| state.failure.clone_from(&outcome.problem));
    }
    if !callers.is_empty() {
        table.journal.flush().await;
    }
    callers.into_iter().for_each(|caller| drop(caller.send(outcome.clone())));
}
