//! What a table has in BigQuery that its rows do not depend on: a history's views and function, and
//! a mirror's `max_staleness`.
//!
//! This runs beside the table's task, which only says what it wants. So a failure here shows as the
//! table's error while its rows go on, and changes that pile up behind a rate limit become one.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery::{ErrorKind, Routine};
use bq_cdc_protocol::message::{Problem, WriteMode};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

use super::Table;
use super::definition::Queries;
use super::objects::Objects;
use crate::failure::{Failure, persist};
use crate::pace::Backoff;

/// Longer than a view's rate limit can hold an update back.
const SETTLE_LIMIT: Duration = Duration::from_secs(30);
const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));
const MAX_VIEW_CHARACTERS: usize = 256_000;

/// The stored part, in [`super::TableState`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// A new history's queries have yet to be made.
    pub pending: bool,
    pub problem: Option<Problem>,
}

#[derive(Clone, Default, PartialEq)]
pub enum Wanted {
    #[default]
    Nothing,
    Queries(Arc<Queries>),
    Staleness {
        physical: String,
        seconds: Option<u64>,
    },
}

#[derive(Default)]
pub struct Upkeep {
    wanted: watch::Sender<Wanted>,
    tried: watch::Sender<Wanted>,
}

impl Upkeep {
    pub fn want(&self, new: Wanted) {
        self.wanted.send_if_modified(|wanted| std::mem::replace(wanted, new) != *wanted);
    }
}

/// Waits until a history's queries have followed its schema, so that a commit counts as delivered
/// only when they show it. Queries that fail, or do not exist yet, are not waited for: the table's
/// state tells of those.
pub async fn settle(table: &Table) {
    if table.journal.state(|state| state.upkeep == State::default()) {
        let mut tried = table.upkeep.tried.subscribe();
        let _ = timeout(SETTLE_LIMIT, tried.wait_for(|tried| *tried == *table.upkeep.wanted.borrow())).await;
    }
}

pub async fn run(table: Arc<Table>) -> Infallible {
    let (mut wishes, mut backoff, mut done) = (table.upkeep.wanted.subscribe(), RETRIES, Wanted::Nothing);
    loop {
        let wanted = wishes.borrow_and_update().clone();
        let mut pause = table.watch_period(3);
        if wanted != Wanted::Nothing && !table.intent.borrow().paused {
            let outcome = match &wanted {
                Wanted::Queries(queries) if wanted == done && all_exist(&table, queries).await => Ok(()),
                Wanted::Queries(queries) => put_queries(&table, queries).await,
                Wanted::Staleness { physical, seconds } => set_staleness(&table, physical, *seconds).await,
                Wanted::Nothing => Ok(()),
            };
            done = if outcome.is_ok() { wanted.clone() } else { Wanted::Nothing };
            match outcome {
                Ok(()) => backoff.reset(),
                Err(_) => pause = backoff.delay(),
            }
            if *table.upkeep.wanted.borrow() == wanted {
                report(&table, outcome.err().map(|failure| failure.problem));
            }
        }
        table.upkeep.tried.send_replace(wanted);
        let _ = timeout(pause, wishes.changed()).await;
    }
}

fn report(table: &Table, mut problem: Option<Problem>) {
    let lack = match table.choices.mode {
        WriteMode::AppendOnly => "rows arrive, but its queries cannot be made: ",
        WriteMode::CurrentState => "rows arrive, but max_staleness cannot be set: ",
    };
    problem.iter_mut().for_each(|problem| problem.message.insert_str(0, lack));
    let (before, now) =
        (table.journal.state(|state| state.upkeep.clone()), State { pending: false, problem });
    match (&before.problem, &now.problem) {
        (None, Some(problem)) => table.journal.log("error", &problem.message),
        (Some(_), None) => table.journal.log("recovered", "The last error is over."),
        _ => {}
    }
    if before != now {
        table.journal.edit(|state| state.upkeep = now);
    }
}

/// Only a deletion is mended unasked, so that a server that has been replaced undoes nothing.
async fn all_exist(table: &Table, queries: &Queries) -> bool {
    let client = &table.services().client;
    for (name, _) in &queries.views {
        if matches!(client.get_table(&table.dataset.table(name)).await, Ok(None)) {
            return false;
        }
    }
    !matches!(client.get_routine(&table.dataset.table(&queries.function.0)).await, Ok(None))
}

async fn put_queries(table: &Arc<Table>, queries: &Queries) -> Result<(), Failure> {
    let (mut objects, mut outcome) = (Objects::new(table), Ok(()));
    for (name, view) in &queries.views {
        let put = match view.view.as_ref().is_some_and(|query| query.chars().count() > MAX_VIEW_CHARACTERS) {
            true => Err(Failure::from(Problem::new(
                format!("the view {name} would be longer than BigQuery's limit of 256,000 characters"),
                "Leave out some columns with bq_cdc.alter_table.",
            ))),
            false => objects.put(name, view).await,
        };
        outcome = outcome.and(put);
    }
    outcome?;
    put_function(table, &queries.function.0, &queries.function.1).await
}

async fn put_function(table: &Table, name: &str, wanted: &Routine) -> Result<(), Failure> {
    let (client, reference) = (&table.services().client, table.dataset.table(name));
    for _ in 0..3 {
        let actual = persist(|| client.get_routine(&reference)).await?;
        actual.iter().try_for_each(|actual| table.owner().check_routine(&reference, actual))?;
        if actual.as_ref().is_some_and(|actual| actual.definition_body == wanted.definition_body) {
            return Ok(());
        }
        let body = Routine { etag: actual.and_then(|actual| actual.etag), ..wanted.clone() };
        table.updates(name).admit().await;
        match persist(|| client.put_routine(&reference, &body)).await {
            Err(error) if matches!(error.kind, ErrorKind::AlreadyExists | ErrorKind::Stale) => {}
            outcome => return Ok(outcome?),
        }
    }
    let message = format!("someone else keeps changing the BigQuery function {reference}");
    Err(Problem::new(message, "Check that no other server replicates to it.").into())
}

/// By DDL, since the REST API accepts the option and drops it.
async fn set_staleness(table: &Table, name: &str, seconds: Option<u64>) -> Result<(), Failure> {
    let note = |set: Option<u64>| {
        table.journal.edit(|state| {
            state
                .physical
                .iter_mut()
                .filter(|now| now.name == name)
                .for_each(|now| now.max_staleness_s = set);
        });
    };
    let is_due = |now: &super::physical::Physical| now.name == name && now.max_staleness_s != seconds;
    if !table.journal.state(|state| state.physical.as_ref().is_some_and(is_due)) {
        return Ok(());
    }
    // No option has this value, so after a crash the statement is run whatever is wanted then.
    note(Some(u32::MAX.into()));
    table.journal.flush().await;
    let reference = table.dataset.table(name);
    let value = seconds.map_or("NULL".into(), |seconds| format!("INTERVAL {seconds} SECOND"));
    let statement = format!("ALTER TABLE {} SET OPTIONS (max_staleness = {value})", reference.quoted());
    table.updates(name).admit().await;
    if let Err(error) = persist(|| table.services().client.query(&reference.project, &statement)).await {
        let hint = "The sidecar keeps trying. Its identity needs roles/bigquery.jobUser on the project.";
        return Err(Problem::new(error, hint).into());
    }
    note(seconds);
    Ok(())
}
