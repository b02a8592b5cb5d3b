//! The waits before BigQuery can be expected to have what a snapshot has.

use std::time::Duration;

use bq_cdc_bigquery::{quote_identifier, quote_string};
use bq_cdc_core::scheduler::Table;
use bq_cdc_core::state::TableState;
use bq_cdc_core::time::Backoff;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::scan::Began;
use tokio::time::{sleep, timeout};

use super::call::{GRACE, SEE_TABLES, Stop, attend, query};
use crate::sink::Sink;
use crate::support::clock::postgres_micros;
use crate::support::link::Link;

/// Each look at the watermark is a query, which is billed.
const WATERMARK_POLLS: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));

fn generation(table: &Table) -> Option<u64> {
    table.state(TableState::complete_generation)
}

pub fn require_generation(table: &Table, wanted: u64) -> Result<(), Stop> {
    match generation(table) == Some(wanted) {
        true => Ok(()),
        false => Err(Stop::Again("It had to be copied again.".into())),
    }
}

fn fault(table: &Table) -> Option<Problem> {
    if table.is_removed() {
        Some(Problem::new("the table was removed or given another place", SEE_TABLES))
    } else if table.intent().paused {
        Some(Problem::new("the table is paused", "Call bq_cdc.resume."))
    } else {
        table.problem()
    }
}

/// Runs `work`, unless the table has stopped.
async fn unless_stopped<T>(
    table: &Table,
    link: &mut Link,
    what: &str,
    work: impl Future<Output = T>,
) -> Result<T, Stop> {
    let stopped = async {
        loop {
            let problem = table.until(|| fault(table)).await;
            if timeout(GRACE, table.until(|| fault(table).is_none().then_some(()))).await.is_err() {
                return fault(table).unwrap_or(problem);
            }
        }
    };
    tokio::select! {
        done = attend(link, Problem::new(what, SEE_TABLES), work) => Ok(done?),
        problem = stopped => Err(Stop::Failed(problem)),
    }
}

/// Waits until the table has heard of the last call of `bq_cdc.resync`.
async fn until_known(table: &Table, began: &Began) {
    table.until(|| table.state(|state| state.resyncs >= began.resyncs).then_some(())).await;
}

/// Returns the generation.
pub async fn copied(Sink { table, .. }: &Sink, link: &mut Link) -> Result<u64, Stop> {
    unless_stopped(table, link, "the table's copy", table.until(|| generation(table))).await
}

/// Waits until BigQuery has every commit that the snapshot has.
pub async fn caught_up(
    Sink { table, .. }: &Sink,
    link: &mut Link,
    began: &Began,
    wanted: u64,
) -> Result<(), Stop> {
    let settled = async {
        until_known(table, began).await;
        tokio::select! {
            () = table.until_acknowledged(began.snapshot.wal_end) => {}
            () = table.until(|| (generation(table) != Some(wanted)).then_some(())) => {}
        }
    };
    unless_stopped(table, link, "BigQuery to get the latest changes", settled).await?;
    require_generation(table, wanted)
}

/// Has a polled source read now, and waits until BigQuery shows a read that began after this call.
pub async fn polled(Sink { table, .. }: &Sink, link: &mut Link, began: &Began) -> Result<(), Stop> {
    let read = async {
        until_known(table, began).await;
        let since = postgres_micros();
        table.demand_read(since);
        table.until(|| table.state(|state| state.poll.read_at >= Some(since)).then_some(())).await;
    };
    unless_stopped(table, link, "the source to be polled", read).await
}

/// Waits until queries show all that a mirror has been sent so far: until BigQuery says that it has
/// applied that, or else for as long as it may put that off.
pub async fn applied(sink: &Sink, staleness: Duration) {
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
            let rows = query(sink, &sql).await.unwrap_or_default();
            let time = |place: usize| rows.first()?.get(place)?.as_ref()?.parse::<i64>().ok();
            sent_by = sent_by.or(time(0));
            if sent_by.is_some() && time(1) >= sent_by {
                return;
            }
            sleep(polls.delay()).await;
        }
    };
    let _ = timeout(staleness, watch).await;
}
