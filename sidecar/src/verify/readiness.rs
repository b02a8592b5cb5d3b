//! The waits before BigQuery can be expected to have what a snapshot has.

use std::time::Duration;

use bq_cdc_bigquery::{quote_identifier, quote_string};
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::verify::Began;
use tokio::time::{Instant, sleep};

use super::{GRACE, SEE_TABLES, Stop, TICK, attend, query};
use crate::link::Link;
use crate::pace::Backoff;
use crate::table::{Table, poll};

/// Each look at the watermark is a query, which is billed.
const WATERMARK_POLLS: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));

/// The generation, if its copy is complete and no other is due.
fn generation(table: &Table) -> Option<u64> {
    table
        .journal
        .state(|state| state.generation.filter(|_| state.sound_run().is_some() && state.copy().is_none()))
}

pub fn require_generation(table: &Table, wanted: u64) -> Result<(), Stop> {
    match generation(table) == Some(wanted) {
        true => Ok(()),
        false => Err(Stop::Again("It had to be copied again.".into())),
    }
}

fn fault(table: &Table) -> Option<Problem> {
    if table.session.table(table.id).is_none() {
        Some(Problem::new("the table was removed or given another place", SEE_TABLES))
    } else if table.intent().paused {
        Some(Problem::new("the table is paused", "Call bq_cdc.resume."))
    } else {
        table.journal.problem()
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
        let mut sound_at = Instant::now();
        loop {
            match fault(table) {
                None => sound_at = Instant::now(),
                Some(problem) if sound_at.elapsed() > GRACE => return problem,
                Some(_) => {}
            }
            sleep(TICK).await;
        }
    };
    tokio::select! {
        done = attend(link, Problem::new(what, SEE_TABLES), work) => Ok(done?),
        problem = stopped => Err(Stop::Failed(problem)),
    }
}

async fn until<T>(look: impl Fn() -> Option<T>) -> T {
    loop {
        if let Some(found) = look() {
            return found;
        }
        sleep(TICK).await;
    }
}

fn knows_of(table: &Table, began: &Began) -> bool {
    table.journal.state(|state| state.resyncs >= began.resyncs)
}

/// Returns the generation.
pub async fn copied(table: &Table, link: &mut Link) -> Result<u64, Stop> {
    unless_stopped(table, link, "the table's copy", until(|| generation(table))).await
}

/// Waits until BigQuery has every commit that the snapshot has.
pub async fn caught_up(table: &Table, link: &mut Link, began: &Began, wanted: u64) -> Result<(), Stop> {
    let is_there = || knows_of(table, began) && table.reach() >= began.snapshot.wal_end;
    let settled = until(|| (is_there() || generation(table) != Some(wanted)).then_some(()));
    unless_stopped(table, link, "BigQuery to get the latest changes", settled).await?;
    require_generation(table, wanted)
}

/// Has a polled source read, and waits until BigQuery has the rows.
pub async fn polled(table: &Table, link: &mut Link, began: &Began) -> Result<(), Stop> {
    let read = async {
        until(|| knows_of(table, began).then_some(())).await;
        poll::fresh_read(table).await;
    };
    unless_stopped(table, link, "the source to be polled", read).await
}

/// Waits until queries show all that a mirror has been sent so far: until BigQuery says that it has
/// applied that, or else for as long as it may put that off.
pub async fn applied(table: &Table, staleness: Duration) {
    let name = table.journal.state(|state| state.physical.as_ref().map(|physical| physical.name.clone()));
    let physical = table.dataset.table(&name.unwrap_or_default());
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
            let rows = query(table, &sql).await.unwrap_or_default();
            let time = |place: usize| rows.first()?.get(place)?.as_ref()?.parse::<i64>().ok();
            sent_by = sent_by.or(time(0));
            if sent_by.is_some() && time(1) >= sent_by {
                return;
            }
            sleep(polls.delay()).await;
        }
    };
    let _ = tokio::time::timeout(staleness, watch).await;
}
