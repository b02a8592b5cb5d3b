//! Makes what [`bq_cdc_core::objects::views`] wants, beside the table's task.

use std::convert::Infallible;
use std::time::Duration;

use bq_cdc_bigquery::{ErrorKind, Routine};
use bq_cdc_core::failure::{Failure, explain};
use bq_cdc_core::googlesql::history::{BODY, CURRENT, Screen};
use bq_cdc_core::objects::definition::{self, History, Owner, Queries};
use bq_cdc_core::objects::views::{self, Facets, Wanted};
use bq_cdc_core::objects::{Objects, cautions};
use bq_cdc_core::state::{TableState, Views};
use bq_cdc_core::time::Backoff;
use bq_cdc_protocol::limits::{FEWER_COLUMNS, MAX_HISTORY_COLUMNS};
use bq_cdc_protocol::message::Problem;
use tokio::time::timeout;

use super::{Sink, objects, watermark};
use crate::support::retry::retry;

/// Longer than a view's rate limit can hold an update back.
const SETTLE_LIMIT: Duration = Duration::from_secs(30);
const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));
/// A first copy that ends within this spares its history the views that fail meanwhile.
const FIRST_COPY_GRACE: Duration = Duration::from_secs(1);

pub(super) fn want(sink: &Sink, new: Wanted) {
    sink.wanted_views.send_if_modified(|wanted| wanted.replace(new) != *wanted);
}

/// Waits until a history's queries have followed its schema, so that a commit counts as delivered
/// only when they show it. Queries that fail, or do not exist yet, are not waited for: the table's
/// state tells of those.
pub(super) async fn settle(sink: &Sink) {
    if sink.table.state(|state| state.views == Views::default()) {
        let mut tried = sink.tried_views.subscribe();
        let _ = timeout(SETTLE_LIMIT, tried.wait_for(|tried| *tried == *sink.wanted_views.borrow())).await;
    }
}

/// Waits likewise until they have followed the table's state and options.
pub async fn catch_up(sink: &Sink) {
    let mut tried = sink.tried_facets.subscribe();
    let _ =
        timeout(SETTLE_LIMIT, tried.wait_for(|tried| tried.as_ref() == Some(&Facets::of(&sink.table)))).await;
}

/// Waits until `<name>_current` is right for all that the table's state knows to be coming.
pub async fn until_right(Sink { table, .. }: &Sink) {
    table.until(|| table.state(TableState::are_shortcuts_right).then_some(())).await;
}

pub async fn run(sink: &Sink) -> Infallible {
    let (mut wishes, mut backoff, mut done) = (sink.wanted_views.subscribe(), RETRIES, None);
    let mut screened = Screen::Open;
    loop {
        let wish = wishes.borrow_and_update().clone();
        let is_new =
            sink.table.state(|state| state.views.pending && state.generation == Some(0) && !state.is_whole());
        if is_new && timeout(FIRST_COPY_GRACE, wishes.changed()).await.is_ok() {
            continue;
        }
        let mut pause = sink.watch_period(5);
        let facets = Facets::of(&sink.table);
        if let Some(wanted) = wish.as_ref().filter(|_| !sink.table.orders().paused) {
            let outcome = match wanted {
                Wanted::Queries(history) => keep_queries(sink, history, &facets, &mut done).await,
                Wanted::Staleness { physical, seconds } => tokio::select! {
                    outcome = set_staleness(sink, physical, *seconds) => outcome,
                    _ = wishes.changed() => continue,
                },
            };
            match outcome {
                Ok(()) => backoff.reset(),
                Err(_) => pause = backoff.delay(),
            }
            if *sink.wanted_views.borrow() == wish {
                views::report(&sink.table, outcome.err().map(|failure| failure.problem));
            }
        } else if (facets.screen != screened || !sink.table.state(TableState::are_shortcuts_right))
            && keep_stopped(sink, wish.as_ref(), &facets).await
        {
            (screened, done) = (facets.screen.clone(), None);
        }
        sink.tried_views.send_replace(wish);
        sink.tried_facets.send_replace(Some(facets.clone()));
        tokio::select! {
            _ = timeout(pause, wishes.changed()) => {}
            () = sink.table.until(|| (Facets::of(&sink.table) != facets).then_some(())) => {}
        }
    }
}

/// Whether a history's queries are as its delivery has asked for, and as this state needs them.
pub fn serve(sink: &Sink, state: &TableState) -> bool {
    *sink.made_views.lock() == Some(state.plain_since)
        && *sink.tried_views.borrow() == *sink.wanted_views.borrow()
}

/// `done` is what was last made.
async fn keep_queries(
    sink: &Sink,
    history: &History,
    facets: &Facets,
    done: &mut Option<Queries>,
) -> Result<(), Failure> {
    let (mut objects, before) = (Objects::new(&sink.table, Vec::new()), done.take());
    let has_body = match &before {
        Some(before) => before.views.iter().any(|(name, _)| *name == body(sink)),
        None => has_body(sink, &mut objects).await?,
    };
    let queries = facets.queries(&sink.table, history, has_body);
    if !facets.begin_serving(&sink.table) {
        return Ok(());
    } else if before.as_ref() != Some(&queries) || !all_exist(sink, &queries).await {
        *sink.made_views.lock() = None;
        put_queries(sink, &mut objects, &queries, facets).await?;
    }
    facets.finish_serving(&sink.table);
    (*done, *sink.made_views.lock()) = (Some(queries), Some(facets.plain_since));
    Ok(())
}

fn body(sink: &Sink) -> String {
    format!("{}{BODY}", sink.table.choices.bq_name)
}

async fn has_body(sink: &Sink, objects: &mut Objects) -> Result<bool, Failure> {
    let name = format!("{}{CURRENT}", sink.table.choices.bq_name);
    let current = objects::drive(sink, objects, |objects| objects.get_any(&name)).await?;
    Ok(current.as_ref().is_some_and(definition::reads_body)
        || sink.table.state(|state| !state.compaction.shortcuts.served.is_empty()))
}

/// A policy, or the loss of its base table, would make the queries of a history that has stopped wrong as well.
/// True once they know of it.
async fn keep_stopped(sink: &Sink, wish: Option<&Wanted>, facets: &Facets) -> bool {
    let table = &sink.table;
    let history = match wish {
        Some(Wanted::Queries(history)) => Some(History::clone(history)),
        _ => History::of(table, &table.state(TableState::clone)),
    };
    let is_writing = table.intent().departure.is_none() || !table.orders().paused;
    let is_ours = !table.is_mirror() && !table.is_forked() && is_writing;
    let mut objects = Objects::new(table, Vec::new());
    let Some(history) = history.filter(|_| is_ours) else { return false };
    let Ok(has_body) = has_body(sink, &mut objects).await else { return false };
    let queries = facets.queries(table, &history, has_body);
    // If they are missing, they may be being deleted.
    all_exist(sink, &queries).await
        && facets.begin_serving(table)
        && put_queries(sink, &mut objects, &queries, facets).await.is_ok()
}

/// Only a deletion is mended unasked, so that a server that has been replaced undoes nothing.
async fn all_exist(sink: &Sink, queries: &Queries) -> bool {
    let client = &sink.services.client;
    let look = async |name: &str| {
        let found = client.get_table(&sink.table.object(name)).await.ok()?;
        cautions::note(&sink.table, name, found.as_ref().filter(|found| Owner::of(&sink.table).owns(found)));
        Some(found.is_some())
    };
    for (name, _) in &queries.views {
        if look(name).await == Some(false) {
            return false;
        }
    }
    for (name, _) in &queries.functions {
        if matches!(client.get_routine(&sink.table.object(name)).await, Ok(None)) {
            return false;
        }
    }
    true
}

async fn put_queries(
    sink: &Sink,
    objects: &mut Objects,
    queries: &Queries,
    facets: &Facets,
) -> Result<(), Failure> {
    let mut outcome = Ok(());
    for (name, view) in &queries.views {
        let is_too_long = view.view.as_deref().is_some_and(views::is_too_long);
        let put = match is_too_long {
            true => Err(Failure::from(Problem::new(
                format!("the view {name} would be longer than BigQuery's limit of 256,000 characters"),
                FEWER_COLUMNS,
            ))),
            false => objects::drive(sink, objects, |objects| objects.put_view(name, view)).await,
        };
        if *name == body(sink) {
            // Rows must not wait for a query that cannot be had. The view fails until the next try makes its body anew.
            let is_refused = put.as_ref().is_err_and(|failure| !failure.is_outage);
            if is_refused && !sink.table.state(TableState::are_shortcuts_right) {
                objects::drive(sink, objects, |objects| objects.delete(name)).await?;
                facets.finish_serving(&sink.table);
            }
            put?;
            facets.finish_serving(&sink.table);
        } else {
            outcome = outcome.and(put);
        }
    }
    // Its next compaction may come too late for that.
    if sink.table.state(|state| state.compaction.last.is_some()) {
        let compacted = definition::base_table(&sink.table).table;
        objects::drive(sink, objects, |objects| objects.mend(&compacted)).await?;
    }
    outcome?;
    // The first has two columns fewer.
    for ((name, function), room) in
        queries.functions.iter().zip([MAX_HISTORY_COLUMNS + 2, MAX_HISTORY_COLUMNS])
    {
        if queries.width > room {
            let message = format!("BigQuery lets the function {name} return {room} columns at most");
            return Err(Problem::new(message, FEWER_COLUMNS).into());
        }
        put_function(sink, name, function).await?;
    }
    Ok(())
}

async fn put_function(sink: &Sink, name: &str, wanted: &Routine) -> Result<(), Failure> {
    let (client, reference) = (&sink.services.client, sink.table.object(name));
    for _ in 0..3 {
        let actual = retry(|| client.get_routine(&reference)).await?;
        actual.iter().try_for_each(|actual| Owner::of(&sink.table).check_routine(&reference, actual))?;
        if actual.as_ref().is_some_and(|actual| actual.definition_body == wanted.definition_body) {
            return Ok(());
        }
        let body = Routine { etag: actual.and_then(|actual| actual.etag), ..wanted.clone() };
        let dataset = match body.etag {
            Some(_) => retry(|| client.get_dataset(&reference.project, &reference.dataset)).await?,
            None => None,
        };
        match sink.update(name, || client.put_routine(&reference, &body)).await {
            Err(error) if matches!(error.kind, ErrorKind::AlreadyExists | ErrorKind::Stale) => {}
            Ok(()) if dataset.is_some_and(|dataset| dataset.has_authorized(&reference)) => {
                let detail = format!(
                    "{reference} had to change, and BigQuery then ends its authorization. Authorize it again."
                );
                sink.table.log("authorization_lost", detail);
                return Ok(());
            }
            outcome => return Ok(outcome?),
        }
    }
    let message = format!("someone else keeps changing the BigQuery function {reference}");
    Err(Problem::new(message, "Check that no other server replicates to it.").into())
}

async fn set_staleness(sink: &Sink, name: &str, seconds: Option<u64>) -> Result<(), Failure> {
    let failed = |error| explain(error, "The sidecar keeps trying.");
    if let Some(staleness) = seconds.filter(|_| views::could_serve_a_partial_copy(&sink.table, name, seconds))
    {
        watermark::applied(sink, Duration::from_secs(staleness)).await.map_err(failed)?;
    }
    let Some(statement) = views::begin_staleness(&sink.table, name, seconds) else { return Ok(()) };
    sink.stored().await;
    let (client, about) = (&sink.services.client, sink.table.public_table());
    sink.update(name, || client.query(&about, &statement, sink.services.job_timeout))
        .await
        .map_err(failed)?;
    views::finish_staleness(&sink.table, name, seconds);
    Ok(())
}
