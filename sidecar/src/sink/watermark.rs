//! How far BigQuery has applied a mirror's changes.

use std::time::Duration;

use bq_cdc_bigquery::{Error, ErrorKind, quote_identifier, quote_string};
use bq_cdc_core::time::Backoff;
use tokio::time::{sleep, timeout};

use super::Sink;

/// Each look at the watermark is a query, which is billed.
const WATERMARK_POLLS: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));

/// For how long queries may not show a change.
pub fn staleness(Sink { table, .. }: &Sink) -> Option<Duration> {
    let seconds = table.intent().placement.max_staleness_s;
    seconds.filter(|&seconds| seconds > 0 && table.is_mirror()).map(Duration::from_secs)
}

/// Waits until queries show all that a mirror has been sent so far: until BigQuery says that it has
/// applied that, or else for as long as it may put that off.
pub async fn applied(sink: &Sink, staleness: Duration) -> Result<(), Error> {
    let table = &sink.table;
    let name = table.state(|state| state.physical.as_ref().map(|physical| physical.name.clone()));
    let physical = table.object(&name.unwrap_or_default());
    let sql = format!(
        "SELECT UNIX_MICROS(CURRENT_TIMESTAMP()), UNIX_MICROS(upsert_stream_apply_watermark) \
         FROM {}.{}.INFORMATION_SCHEMA.TABLES WHERE table_name = {}",
        quote_identifier(&physical.project),
        quote_identifier(&physical.dataset),
        quote_string(&physical.table)
    );
    let watch = async {
        // By BigQuery's clock, as the watermark is.
        let (mut sent_by, mut polls) = (None, WATERMARK_POLLS);
        loop {
            let rows = match sink.execute(&sql).await {
                Err(error) if error.kind == ErrorKind::Denied => return Err(error),
                // Waiting is right whatever else has failed.
                answer => answer.unwrap_or_default(),
            };
            let time = |place: usize| rows.first()?.get(place)?.as_ref()?.parse::<i64>().ok();
            sent_by = sent_by.or(time(0));
            if sent_by.is_some() && time(1) >= sent_by {
                return Ok(());
            }
            sleep(polls.delay()).await;
        }
    };
    timeout(staleness, watch).await.unwrap_or(Ok(()))
}
