//! Compares a table in BigQuery with its source, for a user's session that reads the source.

mod canonical;
mod comparison;
mod digest;
mod naming;
mod preview;
mod readiness;
mod replica;
mod scan;
mod sketch;
mod tap;
mod window;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery::ErrorKind;
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::verify::{Order, Request, Verdict};
use tokio::time::{Instant, sleep, timeout};

pub use self::tap::Taps;
use crate::failure::persist;
use crate::link::{Link, LinkError};
use crate::session::Session;
use crate::table::Table;

/// How often a wait looks again, and finds out whether the user is still there.
const TICK: Duration = Duration::from_millis(25);
/// How long a fault may last before it ends a check. A request takes a moment to get here.
const GRACE: Duration = Duration::from_secs(5);

const ALTERED: &str = "Its definition changed.";
const SEE_TABLES: &str = "Run: SELECT * FROM bq_cdc.tables;";

type Rows = Vec<Vec<Option<String>>>;

enum Stop {
    /// This attempt proves nothing, for the reason given, but another may.
    Again(String),
    Failed(Problem),
    Link(LinkError),
}

impl From<LinkError> for Stop {
    fn from(error: LinkError) -> Self {
        Self::Link(error)
    }
}

impl From<FrameError> for Stop {
    fn from(error: FrameError) -> Self {
        Self::Link(error.into())
    }
}

pub async fn serve(session: Arc<Session>, mut link: Link) -> Result<(), LinkError> {
    let outcome = tokio::select! {
        outcome = answer(&session, &mut link) => outcome,
        () = session.ended() => return Ok(()),
    };
    let last = match outcome {
        Ok(verdict) => Order::Done(verdict),
        Err(Stop::Again(reason)) => {
            let message = format!("each attempt was disturbed, the last for this reason: {reason}");
            Order::Failed(Problem::new(message, "Try again when the table is quieter."))
        }
        Err(Stop::Failed(problem)) => Order::Failed(problem),
        Err(Stop::Link(error)) => return Err(error),
    };
    link.send(&last).await
}

async fn answer(session: &Session, link: &mut Link) -> Result<Option<Verdict>, Stop> {
    let (request, started): (Request, _) = (link.receive().await?.0, Instant::now());
    let table = loop {
        match session.table(request.table) {
            Some(table) => break table,
            None if started.elapsed() < GRACE => sleep(TICK).await,
            None => {
                return Err(Stop::Failed(Problem::new("the sidecar has not taken the table up", SEE_TABLES)));
            }
        }
    };
    match request.preview {
        Some(rows) => preview::send(&table, link, rows).await.map(|()| None),
        None => comparison::run(&table, link).await.map(Some),
    }
}

/// Runs `work`, and keeps telling the user's session what it is. That fails once the user has gone.
async fn attend<T>(link: &mut Link, what: Problem, work: impl Future<Output = T>) -> Result<T, LinkError> {
    let (mut work, waiting) = (pin!(work), Order::Waiting(what));
    loop {
        link.send(&waiting).await?;
        if let Ok(done) = timeout(TICK, &mut work).await {
            return Ok(done);
        }
    }
}

async fn query(table: &Table, sql: &str) -> Result<Rows, Stop> {
    let (client, project) = (&table.services().client, table.public_table().project);
    persist(|| client.query(&project, sql)).await.map_err(|error| {
        let hint = match error.kind {
            ErrorKind::Denied => "Grant the sidecar's identity roles/bigquery.jobUser on the project.",
            ErrorKind::NotFound | ErrorKind::Invalid => {
                "If someone changed or deleted the table in BigQuery, call bq_cdc.resync."
            }
            _ => "Try again. If this lasts, run: SELECT * FROM bq_cdc.check();",
        };
        Stop::Failed(Problem::new(error, hint))
    })
}

/// A query that the user waits for.
async fn ask(table: &Table, link: &mut Link, sql: &str) -> Result<Rows, Stop> {
    attend(link, Problem::new("a query in BigQuery", "Give a longer timeout."), query(table, sql)).await?
}

fn unreadable_answer() -> Stop {
    Stop::Failed(Problem::new(
        "BigQuery's answer is not what was asked for",
        "Check the sidecar's --rest-endpoint.",
    ))
}
