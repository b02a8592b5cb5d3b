//! The task of a table that is followed in the WAL: its delivery and its copy.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bq_cdc_core::delivery::{Changes, Delivery, Next, Writes};
use bq_cdc_core::failure::Failure;
use bq_cdc_core::scan::{Copier, Copy, Instruction, Setback};
use bq_cdc_core::scheduler::{Feed, Item, Parcel};
use bq_cdc_core::state::Job;
use bq_cdc_core::verify::tap::Taps;
use bq_cdc_protocol::scan::Order;
use futures_util::future::OptionFuture;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{job, scan};
use crate::sink::writer::{self, drive, next_answer};
use crate::sink::{Appends, Sink, Target};
use crate::support::clock::{now, sleep_until};
use crate::support::link::Link;

/// The table's changes wait while its snapshot is taken.
const SNAPSHOT_LIMIT: Duration = Duration::from_secs(10);

type Copiers = UnboundedReceiver<Copier<Link>>;
type Finished = (Option<Copier<Link>>, Job, Result<Result<(), Setback>, Failure>);

pub async fn run(sink: &Arc<Sink>, taps: &Taps, feed: Option<Feed>, mut copiers: Copiers) {
    let mut delivery = Delivery::new(&sink.table, feed, now());
    loop {
        let next = delivery.poll(now());
        let interrupted = sink.table.until(|| delivery.is_interrupted().then_some(()));
        let prepared = match next {
            Next::End => return,
            Next::Wait(until) => tokio::select! {
                () = sleep_until(until) => continue,
                () = interrupted => continue,
            },
            Next::Prepare { is_first } => tokio::select! {
                prepared = Attempt::prepare(sink, &delivery, is_first) => prepared,
                () = interrupted => continue,
            },
        };
        let outcome = match prepared {
            Ok(mut attempt) => {
                let outcome = attempt.work(delivery.handle_prepared(now()), taps, &mut copiers).await;
                // So that no job touches a lane that the next attempt recovers.
                attempt.jobs.shutdown().await;
                outcome
            }
            Err(failure) => Err(failure),
        };
        delivery.handle_ended(outcome, now());
    }
}

struct Attempt {
    target: Arc<Target>,
    changes: Changes<Appends>,
    copy: Copy<Link>,
    jobs: JoinSet<Finished>,
    /// Cancelled when the jobs should stop cleanly.
    stop: CancellationToken,
}

impl Attempt {
    async fn prepare(sink: &Arc<Sink>, delivery: &Delivery, is_first: bool) -> Result<Self, Failure> {
        let target = Arc::new(Target::inspect(sink, is_first).await?);
        if let Some(probe) = delivery.probe() {
            writer::probe(sink, probe).await?;
        }
        let mut changes = Changes::new(&sink.table, &target.streams, delivery.orders());
        drive(&target, &mut changes, Changes::poll_open).await?;
        let copy = Copy::new(&sink.table, delivery.orders(), now());
        Ok(Self { target, changes, copy, jobs: JoinSet::new(), stop: CancellationToken::new() })
    }

    async fn work(&mut self, feed: Feed, taps: &Taps, copiers: &mut Copiers) -> Result<(), Failure> {
        let target = Arc::clone(&self.target);
        let (table, mut interference) = (&target.sink.table, pin!(target.watch()));
        loop {
            let changed = table.listen();
            drive(&target, &mut self.changes, |changes, now| changes.poll(&feed, now)).await?;
            let at = now();
            while let Some(instruction) = self.copy.poll(at) {
                self.follow(instruction).await?;
            }
            let has_room = self.changes.has_room();
            let writer_at = self.changes.writer().and_then(|writer| writer.wakes_at());
            let wake_at = writer_at.into_iter().chain(self.copy.wake_at(at)).min();
            let awaited = self.changes.awaited_lsn().into_iter().chain(self.copy.awaited_lsn(at)).min();
            tokio::select! {
                answered = next_answer(self.changes.writer()) => if let Err(failure) = answered {
                    return Err(target.sink.explain(failure).await);
                },
                item = feed.next(), if has_room => if !self.gather(item, &feed, taps)? {
                    break;
                },
                Some(copier) = copiers.recv() => self.copy.handle_copier(copier),
                Some(finished) = next_job(&mut self.jobs) => self.conclude(finished)?,
                Some(()) = OptionFuture::from(awaited.map(|lsn| table.until_acknowledged(lsn))) => {}
                () = sleep_until(wake_at) => {}
                () = changed => {}
                failure = &mut interference => return Err(failure),
            }
        }
        self.stop.cancel();
        while let Some(finished) = next_job(&mut self.jobs).await {
            self.conclude(finished)?;
        }
        drive(&target, &mut self.changes, |changes, now| changes.poll_finish(&feed, now)).await
    }

    /// False if the feed has ended.
    fn gather(&mut self, first: Item, feed: &Feed, taps: &Taps) -> Result<bool, Failure> {
        self.changes.gather(first, feed, |item| match item {
            Item::Following => self.copy.handle_following(),
            Item::Joined(entries) | Item::Segment(Parcel { entries, .. }) => taps.offer(entries),
            Item::End => {}
        })
    }

    async fn follow(&mut self, instruction: Instruction<Link>) -> Result<(), Failure> {
        match instruction {
            Instruction::AbortJobs => self.jobs.shutdown().await,
            Instruction::Begin(mut copier, order) => {
                let answer = timeout(SNAPSHOT_LIMIT, scan::begin(&mut copier.link, &order)).await;
                self.copy.handle_began(copier, answer.unwrap_or(Err(Setback::Interrupted)), now());
            }
            Instruction::InspectGeneration => {
                self.copy.handle_generation(self.target.seen_generation().await?)
            }
            Instruction::Reconcile => self.target.reconcile().await?,
            Instruction::Run(mut copier, assignment) => {
                let (target, stop) = (Arc::clone(&self.target), self.stop.clone());
                let work = async move {
                    let link = copier.as_mut().map(|copier| &mut copier.link);
                    let ending = job::run(&target, &assignment, link, &stop).await;
                    (copier, assignment.job, ending)
                };
                self.jobs.spawn(work.in_current_span());
            }
            // A copier that cannot be told has gone already.
            Instruction::Dismiss(mut copier) => drop(copier.link.send(&Order::Leave).await),
            Instruction::Keepalive => {
                if let Some(link) = self.copy.snapshot_exporter() {
                    drop(link.send(&Order::Stay).await);
                }
            }
            Instruction::HangUp => self.target.streams.hang_up(),
        }
        Ok(())
    }

    fn conclude(&mut self, (copier, job, ending): Finished) -> Result<(), Failure> {
        self.copy.handle_job(copier, job, ending?, now());
        Ok(())
    }
}

/// `None` if no job is running. Cancel-safe.
async fn next_job(jobs: &mut JoinSet<Finished>) -> Option<Finished> {
    match jobs.join_next().await? {
        Ok(finished) => Some(finished),
        Err(error) => std::panic::resume_unwind(error.try_into_panic().ok()?),
    }
}
