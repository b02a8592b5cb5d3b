//! Looks from time to time at what users have set on the tables that readers have.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use bq_cdc_bigquery::{Error, ErrorKind, RowPolicy, Table as Object};
use bq_cdc_core::failure::Failure;
use bq_cdc_core::objects::definition::Owner;
use bq_cdc_core::objects::{Objects, Watched};
use bq_cdc_protocol::message::Problem;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::{Sink, objects};

/// How often a job asks whether a table has policies, if the identity may not list them.
const ASK_EVERY: Duration = Duration::from_secs(3600);
/// If that job has failed.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(120);
const ARCHIVES: &str = "policy: archives";

pub async fn run(sink: &Sink) -> Infallible {
    // By table, when a job may next ask.
    let mut due = HashMap::new();
    loop {
        sleep(sink.watch_period(2)).await;
        let all = Watched::all(&sink.table);
        due.retain(|name, _| all.iter().any(|watched| watched.name == *name));
        for watched in all {
            // Whoever writes that table next meets the same failure, and reports it.
            if let Err(failure) = Box::pin(review(sink, &watched, &mut due)).await {
                debug!(error = ?failure.problem.message, "cannot look at {}", watched.name);
            }
        }
    }
}

async fn review(sink: &Sink, watched: &Watched, due: &mut HashMap<String, Instant>) -> Result<(), Failure> {
    let (table, name) = (&sink.table, watched.name.as_str());
    let (mut known, next_job) =
        (Objects::new(table, Vec::new()), table.state(|state| state.compaction.next_job));
    let may_write = !table.is_forked() && (!table.orders().paused || table.intent().paused);
    let mended =
        if may_write { objects::drive(sink, &mut known, |known| known.mend(name)).await } else { Ok(()) };
    let is_own = |object: &Object| Owner::of(table).owns(object);
    match objects::drive(sink, &mut known, |known| known.get_any(name)).await?.filter(is_own) {
        Some(object) => watched.note(table, &object, policies(sink, watched, due).await?),
        None => watched.note_missing(table, next_job),
    }
    if table.is_mirror() && may_write {
        review_archives(sink, &mut known).await?;
    }
    mended
}

async fn review_archives(sink: &Sink, known: &mut Objects) -> Result<(), Failure> {
    let table = &sink.table;
    if table.state(|state| state.predecessors.archives.is_empty() && !state.cautions.contains_key(ARCHIVES)) {
        return Ok(());
    }
    let problem = match objects::drive(sink, known, Objects::protect_archives).await {
        Err(failure) if failure.is_outage => return Err(failure),
        outcome => outcome.err().map(|failure| failure.problem),
    };
    let guarded = objects::drive(sink, known, |known| known.guard_archives(problem.is_some())).await;
    // The caution stays until the view works again.
    if problem.is_some() || guarded.is_ok() {
        let explain = |problem: Problem| Problem {
            message: format!(
                "its view fails, since its kept rows lack its tags or policies: {}",
                problem.message
            ),
            ..problem
        };
        table.caution(ARCHIVES, Vec::from_iter(problem.map(explain)));
    }
    guarded
}

async fn policies(
    sink: &Sink,
    watched: &Watched,
    due: &mut HashMap<String, Instant>,
) -> Result<Option<Vec<RowPolicy>>, Error> {
    let (client, name) = (&sink.services.client, sink.table.object(&watched.name));
    match client.list_row_policies(&name).await {
        Err(error) if error.kind == ErrorKind::Denied => {}
        listed => return listed.map(Some),
    }
    if due.get(&watched.name).is_some_and(|&at| Instant::now() < at) {
        return Ok(watched.last_policies(&sink.table));
    }
    due.insert(watched.name.clone(), Instant::now() + ASK_AGAIN_AFTER);
    let policies = match client.has_row_policies(&name).await {
        Ok(has_any) => (!has_any).then(Vec::new),
        Err(error) if error.kind == ErrorKind::Denied => watched.last_policies(&sink.table),
        Err(error) => return Err(error),
    };
    due.insert(watched.name.clone(), Instant::now() + ASK_EVERY);
    Ok(policies)
}
