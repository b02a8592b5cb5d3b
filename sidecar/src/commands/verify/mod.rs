//! Compares a table in BigQuery with its source, for a user's session that reads the source.

mod call;
mod comparison;
mod naming;
mod preview;
mod readiness;
mod scan;

use std::time::Duration;

use bq_cdc_core::failure::SEE_TABLES;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::verify::{Order, Request, Verdict};
use tokio::time::timeout;

use self::call::{Asker, GRACE, Stop};
use crate::support::link::{Link, LinkError};
use crate::table::Database;

pub async fn serve(database: &Database, mut link: Link) -> Result<(), LinkError> {
    let outcome = tokio::select! {
        outcome = answer(database, &mut link) => outcome,
        () = database.scheduler.until_ended() => return Ok(()),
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

async fn answer(database: &Database, link: &mut Link) -> Result<Option<Verdict>, Stop> {
    let (request, _) = link.receive::<Request>().await?;
    let Ok(task) = timeout(GRACE, database.until_task(request.table)).await else {
        return Err(Stop::Failed(Problem::new("the sidecar has not taken the table up", SEE_TABLES)));
    };
    let asker = Asker { sink: &task.sink, limit: Duration::from_millis(request.timeout_ms) };
    match request.preview {
        Some(rows) => preview::send(asker, link, rows).await.map(|()| None),
        None => comparison::run(asker, &task.taps, link, request.repair).await.map(Some),
    }
}
