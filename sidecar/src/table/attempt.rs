//! A table's attempts: getting ready, working, and waiting to try again.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

use super::changes::Changes;
use super::copier::Copier;
use super::copies::Copies;
use super::target::Target;
use super::{Orders, Table};
use crate::failure::Failure;
use crate::lane::{Probe, Writer};
use crate::pace::Backoff;
use crate::router::{Feed, Item, Parcel};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(15));
/// An attempt that lasted this long had got over the failure before it.
const STEADY: Duration = Duration::from_secs(30);

pub(super) async fn supervise(
    table: Arc<Table>,
    mut feed: Option<Feed>,
    mut orders: watch::Receiver<Orders>,
    mut copiers: UnboundedReceiver<Copier>,
) {
    let (mut backoff, mut delay, mut probe) = (RETRIES, Duration::ZERO, None);
    for turn in 0_u64.. {
        let current = *orders.borrow_and_update();
        if current.draining {
            return;
        }
        feed = feed.filter(|_| !current.paused);
        if feed.is_none() {
            stand_aside(&table, &current);
        }
        let prepared = tokio::select! {
            prepared = prepare(&table, turn == 0, delay, probe.as_deref()), if !current.paused => prepared,
            () = interrupted(&table, &mut orders, current, feed.is_some()) => {
                delay = Duration::ZERO;
                continue;
            }
        };
        let started = Instant::now();
        let outcome = match prepared {
            Ok((changes, mut copies)) => {
                probe = None;
                table.journal.set_problem(None);
                let mut feed = feed.take().unwrap_or_else(|| table.session.router.attach(table.id));
                let outcome =
                    work(changes, &mut copies, &mut feed, &mut orders, &mut copiers, current.placements)
                        .await;
                drop(feed);
                copies.abandon().await;
                outcome
            }
            Err(failure) => Err(failure),
        };
        feed = None;
        if started.elapsed() > STEADY {
            backoff.reset();
        }
        delay = Duration::ZERO;
        if let Err(failure) = outcome {
            // Each try at an obstacle rewinds the decoder for all tables.
            delay = backoff.delay() * if table.journal.obstacle().is_some() { 4 } else { 1 };
            warn!(error = failure.problem.message.as_str(), "trying again in {delay:.1?}");
            table.journal.set_problem(Some(failure.problem));
            probe = failure.probe.or(probe);
        }
    }
}

/// A table without a feed holds the slot, unless it has nothing to go on from or is let go.
fn stand_aside(table: &Table, orders: &Orders) {
    if is_let_go(table, orders) {
        table.journal.edit(|state| state.run = None);
        table.journal.log("gap", "It held the slot back by more than bq_cdc.max_retained_wal or bq_cdc.max_catalog_xmin_age allows.");
    }
    if table.journal.state(|state| state.run.is_none()) {
        table.session.router.release(table.id);
    }
}

fn is_let_go(table: &Table, orders: &Orders) -> bool {
    table.journal.state(|state| state.run.is_some())
        && table.session.router.holds_before(table.id, orders.let_go)
}

/// Waits for an order that changes what the table should do next.
async fn interrupted(table: &Table, orders: &mut watch::Receiver<Orders>, current: Orders, has_feed: bool) {
    let matters = |new: &Orders| {
        Orders { let_go: current.let_go, ..*new } != current || !has_feed && is_let_go(table, new)
    };
    if orders.wait_for(matters).await.is_err() {
        std::future::pending().await
    }
}

async fn prepare(
    table: &Arc<Table>,
    is_first: bool,
    delay: Duration,
    probe: Option<&Probe>,
) -> Result<(Changes, Copies), Failure> {
    table.streams.clear();
    tokio::select! {
        () = sleep(delay) => {}
        () = table.session.router.await_unblocked(table.id) => {}
    }
    let outlines = if is_first { table.dataset.listing.take(table).await } else { Vec::new() };
    let turn = table.services().surveys.acquire().await;
    let target = Arc::new(Target::survey(table, outlines).await?);
    drop(turn);
    let physical = table
        .journal
        .state(|state| state.sound_run().and(state.physical.as_ref()).map(|table| table.name.clone()));
    if let Some(probe) = probe.filter(|probe| Some(&probe.table.table) == physical.as_ref()) {
        probe.run(table.services()).await?;
    }
    Ok((Changes::open(table, &target).await?, Copies::new(table, &target)))
}

/// Works until the feed ends, which is how a pause and a shutdown arrive.
async fn work(
    mut changes: Changes,
    copies: &mut Copies,
    feed: &mut Feed,
    orders: &mut watch::Receiver<Orders>,
    copiers: &mut UnboundedReceiver<Copier>,
    mut placed: u64,
) -> Result<(), Failure> {
    let target = Arc::clone(&changes.target);
    let mut interference = pin!(target.await_interference());
    loop {
        let placements = orders.borrow().placements;
        if std::mem::replace(&mut placed, placements) != placements {
            target.align().await?;
        }
        changes.acknowledge(feed);
        let obstacle_at = watch_obstacle(&changes.table);
        if copies.tend().await? {
            changes.follow_generation().await?;
        }
        let writer = changes.writer.as_ref();
        let (has_room, round_bytes) =
            writer.map_or((true, 0), |writer| (writer.has_room(), writer.round_bytes()));
        let adapts_at = writer.and_then(Writer::adapts_at);
        let wake_at = obstacle_at.into_iter().chain(copies.wake_at).min();
        let busy = changes.writer.as_mut().filter(|writer| writer.is_busy());
        tokio::select! {
            Some(stepped) = async { Some(busy?.step().await) } => stepped?,
            item = feed.items.recv(), if has_room => match item {
                Some(item) => changes.apply(gather(item, feed, copies, round_bytes)).await?,
                None => break,
            },
            Some(copier) = copiers.recv() => copies.welcome(copier),
            finished = copies.next() => copies.finish_job(finished)?,
            Some(()) = async { sleep_until(wake_at?).await; Some(()) } => {}
            Some(()) = async { sleep_until(adapts_at?).await; Some(()) } => if let Some(writer) = &mut changes.writer {
                writer.adapt().await?;
            },
            Ok(()) = orders.changed() => {}
            failure = &mut interference => return Err(failure),
        }
    }
    copies.stop().await?;
    changes.drain().await?;
    changes.acknowledge(feed);
    match changes.writer {
        Some(writer) => writer.finish(false).await,
        None => Ok(()),
    }
}

/// Clears an obstacle that is behind the table or moot. Otherwise says when to look again.
fn watch_obstacle(table: &Table) -> Option<Instant> {
    let commit = table.journal.obstacle()?;
    let takes_changes = table.journal.state(|state| state.written_run(table.choices.mode).is_some());
    if table.reach() <= commit && takes_changes {
        return Some(Instant::now() + Duration::from_millis(50));
    }
    table.journal.set_obstacle(None);
    table.journal.set_problem(None);
    None
}

/// The segments that are waiting. When idle that is one, at once; under load it is many.
fn gather(first: Item, feed: &mut Feed, copies: &mut Copies, enough: usize) -> Vec<Parcel> {
    let (mut segments, mut bytes, mut next) = (Vec::new(), 0, Some(first));
    while let Some(item) = next {
        match item {
            Item::Following => copies.following = true,
            Item::Segment(parcel) => {
                bytes += parcel.entries.len();
                segments.push(parcel);
            }
        }
        next = (bytes < enough).then(|| feed.items.try_recv().ok()).flatten();
    }
    segments
}
