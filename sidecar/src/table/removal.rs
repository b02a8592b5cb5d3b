//! Runs the query of a removal, and sends its rows back as deletes.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery::{Error, ErrorKind};
use bq_cdc_core::failure::Failure;
use bq_cdc_core::scan::{Removal, Setback};
use bq_cdc_core::scheduler::cost;

use crate::sink::writer::{Writer, drive};
use crate::sink::{Appends, Target, watermark};
use crate::support::retry::retry;

const QUERY_LIMIT: Duration = Duration::from_secs(3600);
const NO_QUERY: &str = "A repair was due, and BigQuery could not be queried.";

/// Says how many rows were removed. The setback is [`Setback::Void`] if only a new copy can do that.
pub async fn run(target: &Target, removal: &mut Removal<Appends>) -> Result<Result<u64, Setback>, Failure> {
    let (sink, sql) = (&target.sink, removal.query.clone());
    if let Some(staleness) = watermark::staleness(sink) {
        watermark::applied(sink, staleness).await;
    }
    drive(target, removal, |removal, _| removal.poll_open()).await?;
    let start = || sink.services.client.query_pages(&sink.table.destination.project, &sql, QUERY_LIMIT);
    let mut pages = match retry(start).await {
        Ok(pages) => pages,
        Err(error) => return Ok(Err(setback(error))),
    };
    loop {
        let rows = match pages.next().await {
            Ok(Some(rows)) => rows,
            Ok(None) => break,
            Err(error) => return Ok(Err(setback(error))),
        };
        let bytes = rows.iter().flatten().flatten().map(String::len).sum();
        let _memory = Arc::clone(&sink.table.copy_memory).take(cost(bytes, rows.len())).await;
        if removal.receive(&rows).is_none() {
            return Ok(Err(Setback::Void(NO_QUERY.into())));
        }
        drive(target, removal.lanes(), Writer::poll_send).await?;
        drive(target, removal.lanes(), |writer, _| writer.poll_drain()).await?;
    }
    drive(target, removal.lanes(), |writer, now| writer.poll_finish(true, now)).await?;
    Ok(Ok(removal.lanes().row_count()))
}

fn setback(error: Error) -> Setback {
    tracing::warn!(?error, "a repair cannot query the table");
    match error.kind {
        ErrorKind::Transient | ErrorKind::Credentials => Setback::Failed(Failure::from(error).problem),
        _ => Setback::Void(NO_QUERY.into()),
    }
}
