//! The waits before BigQuery can be expected to have what a snapshot has.

use bq_cdc_core::failure::SEE_TABLES;
use bq_cdc_core::scheduler::Table;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::scan::Began;
use tokio::time::timeout;

use super::call::{GRACE, Stop, attend};
use crate::sink::Sink;
use crate::support::clock::postgres_micros;
use crate::support::link::Link;

/// A complete generation, and how many repairs it has had.
pub type Edition = (u64, u64);

fn generation(table: &Table) -> Option<Edition> {
    table.state(|state| Some((state.complete_generation()?, state.run.as_ref()?.repairs.finished)))
}

pub fn require_generation(table: &Table, wanted: Edition) -> Result<(), Stop> {
    match generation(table) == Some(wanted) {
        true => Ok(()),
        false => Err(Stop::Again("It had to be copied again or repaired.".into())),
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

pub async fn copied(Sink { table, .. }: &Sink, link: &mut Link) -> Result<Edition, Stop> {
    unless_stopped(table, link, "the table's copy", table.until(|| generation(table))).await
}

/// Waits until BigQuery has every commit that the snapshot has.
pub async fn caught_up(
    Sink { table, .. }: &Sink,
    link: &mut Link,
    began: &Began,
    wanted: Edition,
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
        table.demand_read(since, since);
        table.until(|| table.state(|state| state.poll.read_at >= Some(since)).then_some(())).await;
    };
    unless_stopped(table, link, "the source to be polled", read).await
}
