//! The task of a table that is read again and again. It has no place in the WAL, and holds no slot back.
//!
//! A read either begins a generation, which the view moves to once BigQuery has all of it, or
//! upserts into the present one. Its cursor is stored only after the last acknowledgement, so a
//! read that ends early, for whatever reason, is repeated as a whole.

mod cursor;
mod read;
mod rows;
mod sieve;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::poll::{Demand, Polling};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

use self::cursor::Cursor;
use self::read::{Reader, Setback};
use super::copier::Copier;
use super::target::Target;
use super::{Orders, Table, TableState};
use crate::link::{Link, LinkError};
use crate::pace::Backoff;
use crate::session::Session;

const FIRST_RETRY: Duration = Duration::from_millis(200);
/// Retries slow down to the table's own period, within these bounds.
const SLOWEST_RETRY: (Duration, Duration) = (Duration::from_secs(15), Duration::from_secs(600));
/// Locks come and go, so only this many in a row are shown as an error.
const MAX_OBSTACLES: u32 = 5;
/// Between two reads that nobody waits for, however long they take.
const REST: Duration = Duration::from_millis(500);

/// The stored part, in [`super::TableState`]. `bq_cdc._is_read` reads some of it by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// When the last complete read began, in microseconds since 2000.
    read_at: Option<i64>,
    /// The calls of `bq_cdc.resync` that came before it.
    resyncs: i64,
    /// What the source's definition was in that read.
    definition: String,
    cursor: Cursor,
    /// The first section of the highest sequence number that BigQuery may have.
    sequence: u64,
}

/// By table, the time that someone wants a read to have begun after.
pub type Demands = watch::Sender<HashMap<TableId, i64>>;

/// Takes the demand of a `bq_cdc.wait_for_sync`, which then watches the stored state.
pub async fn serve(session: Arc<Session>, mut link: Link) -> Result<(), LinkError> {
    let (Demand { tables, since }, _) = link.receive().await?;
    session.demands.send_modify(|demands| demands.extend(tables.into_iter().map(|table| (table, since))));
    Ok(())
}

/// Has the source read now, and waits until BigQuery shows a read that began after this call.
pub async fn fresh_read(table: &Table) {
    let since = now();
    table.session.demands.send_modify(|demands| demands.extend([(table.id, since)]));
    while table.journal.state(|state| state.poll.read_at < Some(since)) {
        sleep(Duration::from_millis(20)).await;
    }
}

pub(super) async fn supervise(
    table: Arc<Table>,
    mut orders: watch::Receiver<Orders>,
    copiers: UnboundedReceiver<Copier>,
) {
    let mut reader = Reader::new(&table, copiers);
    loop {
        let current = *orders.borrow_and_update();
        if current.draining {
            return;
        }
        let matters = |new: &Orders| Orders { let_go: current.let_go, ..*new } != current;
        tokio::select! {
            never = persevere(&table, &mut reader), if !current.paused => match never {},
            is_gone = async { orders.wait_for(matters).await.is_err() } => if is_gone {
                return;
            },
        }
        reader.dismiss().await;
    }
}

async fn persevere(table: &Arc<Table>, reader: &mut Reader) -> Infallible {
    let retries = || Backoff::new(FIRST_RETRY, period(table).clamp(SLOWEST_RETRY.0, SLOWEST_RETRY.1));
    let (mut backoff, mut obstacles) = (retries(), 0);
    let read_at = || table.journal.state(|state| state.poll.read_at);
    loop {
        let before = read_at();
        let Err(setback) = attempt(table, reader).await;
        reader.dismiss().await;
        if read_at() != before {
            (backoff, obstacles) = (retries(), 0);
        }
        let delay = backoff.delay();
        obstacles += u32::from(matches!(setback, Setback::Obstacle(_)));
        match setback {
            Setback::Obstacle(_) if obstacles < MAX_OBSTACLES => {}
            Setback::Obstacle(problem) | Setback::Fault(problem) => {
                warn!(error = ?problem.message, "trying again in {delay:.1?}");
                table.journal.set_problem(Some(problem));
            }
        }
        // Someone who has mended the source need not sit out the delay.
        let mut demands = table.session.demands.subscribe();
        let demand = demands.borrow().get(&table.id).copied();
        sleep(FIRST_RETRY.min(delay)).await;
        let renewed = async { demands.wait_for(|all| all.get(&table.id).copied() != demand).await.is_ok() };
        let _ = timeout(delay.saturating_sub(FIRST_RETRY), renewed).await;
    }
}

async fn attempt(table: &Arc<Table>, reader: &mut Reader) -> Result<Infallible, Setback> {
    let target = Target::survey(table, Vec::new()).await?;
    let reading = async {
        loop {
            await_turn(table).await;
            reader.read(&target).await?;
            table.journal.set_problem(None);
            reader.dismiss().await;
        }
    };
    tokio::select! {
        setback = reading => setback,
        failure = target.await_interference() => Err(failure.into()),
    }
}

/// Waits until the period is over, or someone needs a read.
async fn await_turn(table: &Table) {
    let (mut demands, mut intents) = (table.session.demands.subscribe(), table.intent.subscribe());
    loop {
        let Some(read_at) = table.journal.state(|state| state.poll.read_at.filter(|_| is_current(state)))
        else {
            return;
        };
        let age = Duration::from_micros(now().abs_diff(read_at));
        let left = period(table).saturating_sub(age);
        if demands.borrow_and_update().get(&table.id).is_some_and(|&since| since > read_at) {
            return;
        } else if !left.is_zero() {
            // Whatever failed last was not a read, or that would still be due.
            table.journal.set_problem(None);
        }
        tokio::select! {
            () = sleep(left.max(REST)) => return,
            _ = demands.changed() => {}
            _ = intents.changed() => {}
        }
    }
}

/// Whether the newest generation is complete, and nobody has called for another.
fn is_current(state: &TableState) -> bool {
    state.sound_run().is_some() && state.copy().is_none() && state.poll.resyncs >= state.resyncs
}

fn polling(table: &Table) -> Option<Polling> {
    table.intent.borrow().polling
}

fn period(table: &Table) -> Duration {
    Duration::from_secs(polling(table).map_or(0, |polling| polling.every_s))
}

/// Microseconds since 2000. Postgres is on this machine, so it has the same clock.
fn now() -> i64 {
    const YEAR_2000: Duration = Duration::from_secs(946_684_800);
    SystemTime::now().duration_since(UNIX_EPOCH + YEAR_2000).map_or(0, |time| time.as_micros() as i64)
}
