//! The task of a table that is read again and again. It has no place in the WAL, and holds no slot back.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bq_cdc_core::scan::Copier;
use bq_cdc_core::scheduler::Table;
use bq_cdc_core::time::Backoff;
use bq_cdc_core::verify::tap::Taps;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::warn;

use super::read::{Reader, Trouble};
use crate::sink::{Sink, Target};
use crate::support::clock::postgres_micros;
use crate::support::link::Link;

const FIRST_RETRY: Duration = Duration::from_millis(200);
/// Retries slow down to the table's own period, within these bounds.
const SLOWEST_RETRY: (Duration, Duration) = (Duration::from_secs(15), Duration::from_secs(600));
/// Locks come and go, so only this many in a row are shown as an error.
const MAX_TRANSIENT: u32 = 5;
/// Between two reads that nobody waits for, however long they take.
const REST: Duration = Duration::from_millis(500);

pub async fn run(sink: &Arc<Sink>, taps: &Taps, copiers: UnboundedReceiver<Copier<Link>>) {
    let (table, mut reader) = (&sink.table, Reader::new(&sink.table, taps, copiers));
    loop {
        let orders = table.orders();
        if orders.draining {
            return;
        }
        tokio::select! {
            never = persevere(sink, &mut reader), if !orders.paused => match never {},
            () = table.until(|| (table.orders() != orders).then_some(())) => reader.dismiss().await,
        }
    }
}

async fn persevere(sink: &Arc<Sink>, reader: &mut Reader<'_>) -> Infallible {
    let table = &sink.table;
    let retries = || Backoff::new(FIRST_RETRY, period(table).clamp(SLOWEST_RETRY.0, SLOWEST_RETRY.1));
    let (mut backoff, mut transient) = (retries(), 0);
    let read_at = || table.state(|state| state.poll.read_at);
    loop {
        let before = read_at();
        let Err(trouble) = attempt(sink, reader).await;
        reader.dismiss().await;
        if read_at() != before {
            (backoff, transient) = (retries(), 0);
        }
        let delay = backoff.delay();
        transient += u32::from(matches!(trouble, Trouble::Transient(_)));
        match trouble {
            Trouble::Transient(_) if transient < MAX_TRANSIENT => {}
            Trouble::Transient(problem) | Trouble::Fault(problem) => {
                warn!(error = ?problem.message, "trying again in {delay:.1?}");
                table.set_problem(Some(problem));
            }
        }
        // Someone who has mended the source need not sit out the delay.
        let demand = table.demand();
        sleep(FIRST_RETRY.min(delay)).await;
        let renewed = table.until(|| (table.demand() != demand).then_some(()));
        let _ = timeout(delay.saturating_sub(FIRST_RETRY), renewed).await;
    }
}

async fn attempt(sink: &Arc<Sink>, reader: &mut Reader<'_>) -> Result<Infallible, Trouble> {
    let target = Target::inspect(sink, false).await?;
    let reading = async {
        loop {
            await_turn(&sink.table).await;
            reader.read(&target).await?;
            sink.table.set_problem(None);
            reader.dismiss().await;
        }
    };
    tokio::select! {
        trouble = reading => trouble,
        failure = target.watch() => Err(failure.into()),
    }
}

/// Waits until the period is over, or someone needs a read.
async fn await_turn(table: &Table) {
    let rested_at = Instant::now() + REST;
    loop {
        let changed = table.listen();
        let read_at = table.state(|state| state.poll.read_at.filter(|_| state.is_polled_up_to_date()));
        let is_enough = read_at.is_some() && table.demand() <= read_at;
        let Some(polling) = table.intent().polling.filter(|_| is_enough) else { return };
        let left = table.state(|state| state.poll.time_to_next_read(&polling, postgres_micros()));
        if !left.is_zero() {
            // Whatever failed last was not a read, or that would still be due.
            table.set_problem(None);
        }
        tokio::select! {
            () = sleep_until(rested_at.max(Instant::now() + left)) => return,
            () = changed => {}
        }
    }
}

fn period(table: &Table) -> Duration {
    Duration::from_secs(table.intent().polling.map_or(0, |polling| polling.every_s))
}
