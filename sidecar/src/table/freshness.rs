//! Keeps the `_bq_cdc_sync` of each dataset that a database writes to.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bq_cdc_core::failure::Failure;
use bq_cdc_core::freshness::{Reading, Roster};
use bq_cdc_core::scheduler::Table;
use bq_cdc_core::time::Time;
use bq_cdc_protocol::message::Problem;
use tokio::task::JoinHandle;
use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::{Instrument, warn};

use super::Database;
use crate::sink::{Ledger, views};
use crate::support::clock::{now, postgres_micros};

/// By then, a session's tables have started, and the recorder has told of a moment.
const FIRST_TICK: Duration = Duration::from_secs(3);
/// How often to look whether someone has deleted the objects.
const LOOK_EVERY: Duration = Duration::from_secs(600);
/// A new table refuses rows for a moment, so only this many failures in a row are shown.
const MAX_FAILURES: u32 = 3;
const CAUTION: &str = "freshness: writing";

/// A project and a dataset.
type Place = (String, String);

fn place(table: &Table) -> Place {
    (table.destination.project.clone(), table.destination.dataset.clone())
}

/// Each dataset has a task, so that one that hangs holds up no other.
pub async fn run(database: Arc<Database>, every: Duration) {
    let mut running = HashMap::<Place, JoinHandle<()>>::new();
    loop {
        sleep(every.min(FIRST_TICK)).await;
        running.retain(|_, task| !task.is_finished());
        for table in database.scheduler.tables() {
            let start = || tokio::spawn(keep(Arc::clone(&database), place(&table), every).in_current_span());
            running.entry(place(&table)).or_insert_with(start);
        }
    }
}

/// Ends when the dataset has no table any more, or with the session. Removing the last table ends that, and no other
/// session would tell of it, so this one still does.
async fn keep(database: Arc<Database>, place: Place, every: Duration) {
    let roster = Roster::new(format!("{:016x}", fastrand::u64(..)), now());
    let mut keeper = Keeper { ledger: Ledger::new(&place.0, &place.1), roster, looked_at: None, failures: 0 };
    let mut ticks = interval(every);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut has_ended = false;
    while !has_ended {
        has_ended = tokio::select! {
            biased;
            () = database.scheduler.until_ended() => true,
            _ = ticks.tick() => false,
        };
        let mut tables = database.scheduler.tables();
        tables.retain(|table| self::place(table) == place);
        // A clone that has met its original's rows must write nothing.
        if tables.iter().any(|table| table.is_forked()) {
            continue;
        }
        let read = |table: &Arc<Table>| {
            let sink = database.task(table.id).map(|task| task.sink);
            Reading::of(&database.scheduler, table, |state| {
                sink.is_some_and(|sink| views::serve(&sink, state))
            })
        };
        keeper.roster.take(tables.iter().map(read).collect(), now());
        let is_due = keeper.roster.has_begun() && (!has_ended || keeper.roster.has_removal());
        let outcome = if is_due { keeper.publish(&database).await } else { Ok(()) };
        keeper.report(&tables, outcome);
        if tables.is_empty() && (keeper.failures >= MAX_FAILURES || !keeper.roster.has_begun()) {
            return;
        }
    }
}

struct Keeper {
    ledger: Ledger,
    roster: Roster,
    /// When the objects were last found as they should be.
    looked_at: Option<Time>,
    failures: u32,
}

impl Keeper {
    async fn publish(&mut self, database: &Database) -> Result<(), Failure> {
        // Now, so that rows which are late lose to those of the next session.
        let (services, due, mut is_new) = (&database.services, self.roster.due(postgres_micros()), false);
        if self.looked_at.is_none_or(|at| now().since(at) >= LOOK_EVERY) {
            is_new = self.ledger.make(services).await?;
            self.looked_at = Some(now());
        }
        for rows in due {
            self.ledger.write(services, &rows).await?;
        }
        database.scheduler.handle_synced(self.roster.confirm());
        // It lacks the rows that were not due. And under a name that was in use, BigQuery can lose its first rows.
        if is_new {
            self.roster.doubt();
        }
        Ok(())
    }

    fn report(&mut self, tables: &[Arc<Table>], outcome: Result<(), Failure>) {
        self.failures = if outcome.is_ok() { 0 } else { self.failures.saturating_add(1) };
        let mut caution = outcome.err().map(|Failure { problem, .. }| {
            warn!(error = ?problem.message, "cannot write to {}", self.ledger.table);
            self.looked_at = None;
            self.roster.doubt();
            Problem {
                message: format!("synced_through stands still in its dataset: {}", problem.message),
                ..problem
            }
        });
        if caution.is_none() || self.failures == MAX_FAILURES {
            // One table speaks for all.
            for table in tables {
                table.caution(CAUTION, Vec::from_iter(caution.take()));
            }
        }
    }
}
