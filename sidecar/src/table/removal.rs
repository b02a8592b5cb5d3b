//! Runs the query of a removal, and sends its rows back as deletes.

use std::sync::Arc;

use bq_cdc_bigquery::{Error, ErrorKind};
use bq_cdc_core::failure::Failure;
use bq_cdc_core::scan::{Removal, Setback};
use bq_cdc_core::scheduler::cost;

use crate::sink::writer::{Writer, drive};
use crate::sink::{Appends, Target, watermark};

const NO_QUERY: &str = "A repair was due, and BigQuery could not be queried.";

/// Says how many rows were removed. The setback is [`Setback::Void`] if only a new copy can do that.
pub async fn run(target: &Target, removal: &mut Removal<Appends>) -> Result<Result<u64, Setback>, Failure> {
    let (sink, sql) = (&target.sink, removal.query.clone());
    if let Some(staleness) = watermark::staleness(sink)
        && let Err(error) = watermark::applied(sink, staleness).await
    {
        return Ok(Err(setback(error)));
    }
    drive(target, removal, |removal, _| removal.poll_open()).await?;
    let (mut page, mut pages) = match sink.read_pages(&sql).await {
        Ok(started) => started,
        Err(error) => return Ok(Err(setback(error))),
    };
    while let Some(rows) = page {
        let bytes = rows.iter().flatten().flatten().map(String::len).sum();
        let _memory = Arc::clone(&sink.table.copy_memory).take(cost(bytes, rows.len())).await;
        if removal.receive(&rows).is_none() {
            return Ok(Err(Setback::Void(NO_QUERY.into())));
        }
        drive(target, removal.lanes(), Writer::poll_send).await?;
        drive(target, removal.lanes(), |writer, _| writer.poll_drain()).await?;
        page = match pages.next().await {
            Ok(page) => page,
            Err(error) => return Ok(Err(setback(error))),
        };
    }
    drive(target, removal.lanes(), |writer, now| writer.poll_finish(true, now)).await?;
    Ok(Ok(removal.lanes().row_count()))
}

fn setback(error: Error) -> Setback {
    tracing::warn!(?error, "a repair cannot query the table");
    match error.kind {
        ErrorKind::Transient | ErrorKind::Credentials | ErrorKind::Quota => {
            Setback::Failed(Failure::from(error).problem)
        }
        _ => Setback::Void(NO_QUERY.into()),
    }
}
