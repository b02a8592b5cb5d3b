//! Begins a table's generations, and shares each copy among the copiers that the recorder sends.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_protocol::message::{FromCopier, Order, WriteMode};
use bq_cdc_protocol::position::Lsn;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::copier::{Assignment, Copier, Ending};
use super::copy_plan::Job;
use super::state::{Beginning, Run};
use super::target::Target;
use super::{Table, TableState, drift};
use crate::failure::Failure;
use crate::link::LinkError;
use crate::pace::Backoff;

/// The table's changes wait while its snapshot is taken.
const SNAPSHOT_LIMIT: Duration = Duration::from_secs(10);
/// How often to look again at what nothing announces: a lock, or the stream passing the horizon.
const POLL: Duration = Duration::from_millis(20);
const REASSURE_EVERY: Duration = Duration::from_millis(250);

type Finished = (Copier, Job, Result<Ending, Failure>);

pub struct Copies {
    table: Arc<Table>,
    target: Arc<Target>,
    /// The decoder sends this table's changes, so a generation may begin.
    pub following: bool,
    idle: Vec<Copier>,
    running: Vec<Job>,
    tasks: JoinSet<Finished>,
    stop: watch::Sender<bool>,
    /// Nothing is tried before this.
    not_before: Instant,
    backoff: Backoff,
    /// The copy's rows when an idle keeper was last thought of, and when that was.
    reassured: (u64, Instant),
    /// When [`Copies::tend`] wants to be called again, whatever else happens.
    pub wake_at: Option<Instant>,
}

/// What the table's copy needs next.
enum Need {
    Generation,
    Jobs(Vec<Job>, Option<String>),
    /// Every row is in BigQuery. The copy is complete once the stream has reached this.
    Horizon(Lsn),
    Nothing,
}

/// The rows of the running copy that BigQuery has.
fn copied_rows(table: &Table) -> u64 {
    table.journal.read(|state, lanes| state.copy().map_or(0, |copy| copy.progress(lanes).0))
}

impl Copies {
    pub fn new(table: &Arc<Table>, target: &Arc<Target>) -> Self {
        Self {
            table: Arc::clone(table),
            target: Arc::clone(target),
            following: false,
            idle: Vec::new(),
            running: Vec::new(),
            tasks: JoinSet::new(),
            stop: watch::Sender::new(false),
            not_before: Instant::now(),
            backoff: Backoff::new(Duration::from_millis(500), Duration::from_secs(15)),
            reassured: (0, Instant::now()),
            wake_at: None,
        }
    }

    pub fn welcome(&mut self, copier: Copier) {
        self.idle.push(copier);
    }

    fn need(&self) -> Need {
        self.table.journal.read(|state, lanes| match (state.sound_run(), state.copy()) {
            (None, _) => Need::Generation,
            (_, None) => Need::Nothing,
            (_, Some(copy)) => match copy.jobs(lanes) {
                jobs if jobs.is_empty() => Need::Horizon(copy.horizon),
                jobs => Need::Jobs(jobs, copy.export.clone()),
            },
        })
    }

    /// Does what can be done now. True if a generation has begun.
    ///
    /// The caller applies none of the table's changes meanwhile, and that is the whole handover:
    /// what it has applied was visible before the snapshot, and the rest is judged by the snapshot.
    pub async fn tend(&mut self) -> Result<bool, Failure> {
        let is_due = self.not_before <= Instant::now();
        self.wake_at = (!is_due).then_some(self.not_before);
        let (wanted, keep) = match self.need() {
            Need::Generation => {
                self.tasks.shutdown().await;
                self.running.clear();
                // Each try at an obstacle ends the attempt, and would cut the copy short.
                let may_begin = self.following && self.table.journal.obstacle().is_none();
                if let Some(copier) = self.idle.pop_if(|_| may_begin && is_due) {
                    self.wake_at = Some(Instant::now());
                    return self.begin(copier).await;
                }
                self.table.journal.want_copiers((may_begin && (is_due || !self.idle.is_empty())).into());
                return Ok(false);
            }
            Need::Jobs(jobs, export) => {
                jobs.iter().filter(|_| is_due).for_each(|&job| self.assign(job));
                (if is_due { jobs.len() } else { 0 }, export)
            }
            Need::Horizon(horizon) if self.tasks.is_empty() && self.table.reach() >= horizon => {
                self.complete().await?;
                (0, None)
            }
            Need::Horizon(_) => {
                self.wake_at = Some(Instant::now() + POLL);
                (0, None)
            }
            Need::Nothing => (0, None),
        };
        self.table.journal.want_copiers(wanted);
        for mut copier in
            self.idle.extract_if(.., |copier| keep.is_none() || copier.export != keep).collect::<Vec<_>>()
        {
            let _ = copier.link.send(&Order::Leave).await;
        }
        self.reassure_keeper().await;
        Ok(false)
    }

    /// A keeper without a job of its own would otherwise take the copy for stalled.
    async fn reassure_keeper(&mut self) {
        let Some(keeper) = self.idle.first_mut() else { return };
        let (rows, at) = &mut self.reassured;
        if at.elapsed() >= REASSURE_EVERY {
            let copied = copied_rows(&self.table);
            if std::mem::replace(rows, copied) != copied {
                let _ = keeper.link.send(&Order::Stay).await;
            }
            *at = Instant::now();
        }
        self.wake_at.get_or_insert(*at + REASSURE_EVERY);
    }

    async fn begin(&mut self, mut copier: Copier) -> Result<bool, Failure> {
        let table = Arc::clone(&self.table);
        let Some(life) = table.session.life else { return Ok(false) };
        let order = table.journal.state(|state| Order::Begin {
            known_types: state.run.iter().flat_map(|run| run.makeup.renderings.clone()).collect(),
            types_changed: state
                .run
                .as_ref()
                .is_some_and(|run| run.stale.as_deref() == Some(drift::TYPES_CHANGED)),
        });
        let ask = async {
            copier.link.send(&order).await?;
            copier.link.receive().await
        };
        let received = timeout(SNAPSHOT_LIMIT, ask).await.unwrap_or(Err(LinkError::Closed));
        copier.export = None;
        let began = match received {
            Ok((FromCopier::Began(began), _)) => *began,
            Ok((FromCopier::Busy(problem), _)) => {
                if problem.is_some() {
                    table.journal.set_problem(problem);
                }
                self.not_before = Instant::now() + 5 * POLL;
                self.idle.push(copier);
                return Ok(false);
            }
            other => {
                self.conclude(copier, Ending::of(other));
                return Ok(false);
            }
        };
        copier.export.clone_from(&began.export);
        let seen = self.target.seen_generation().await?;
        let at = Beginning { life, seen, delivered: table.session.router.delivered() };
        let has_left =
            |run: &Run| run.makeup.leaves.iter().any(|leaf| began.makeup.leaves.binary_search(leaf).is_err());
        let keeps = table.choices.keep_detached && table.choices.mode == WriteMode::CurrentState;
        if keeps && table.journal.state(|state| state.run.as_ref().is_some_and(has_left)) {
            table.journal.log(
                "gap",
                "A partition left while a new copy was due, so its last changes may not be kept.",
            );
        }
        let generation = table.journal.edit(|state| state.begin(&table.choices, began, &at));
        table.journal.log("copy_started", format!("Generation {generation} began."));
        table.journal.flush().await;
        self.conclude(copier, Ending::Done);
        self.target.align().await?;
        Ok(true)
    }

    fn assign(&mut self, job: Job) {
        let generation = || {
            self.table.journal.state(|state| {
                Some((state.generation?, state.copy()?.clone(), state.run.as_ref()?.schema.clone()))
            })
        };
        if !self.running.contains(&job)
            && !self.idle.is_empty()
            && let Some((generation, copy, schema)) = generation()
        {
            // The keeper first: a newcomer would have to import its snapshot.
            self.idle.sort_by_key(|copier| copier.export == copy.export);
            let Some(mut copier) = self.idle.pop() else { return };
            let (table, target, stop) =
                (Arc::clone(&self.table), Arc::clone(&self.target), self.stop.subscribe());
            let assignment = Assignment { table, target, generation, copy, schema, stop };
            self.running.push(job);
            let work = async move {
                let ending = assignment.run(&mut copier, job).await;
                (copier, job, ending)
            };
            self.tasks.spawn(work.in_current_span());
        }
    }

    /// Waits for a job to end; for ever if none is running. Cancel-safe.
    pub async fn next(&mut self) -> Finished {
        match self.tasks.join_next().await {
            Some(Ok(finished)) => finished,
            Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            _ => std::future::pending().await,
        }
    }

    pub fn finish_job(&mut self, (copier, job, ending): Finished) -> Result<(), Failure> {
        self.running.retain(|running| *running != job);
        self.conclude(copier, ending?);
        Ok(())
    }

    fn conclude(&mut self, copier: Copier, ending: Ending) {
        match ending {
            Ending::Done => {
                self.idle.push(copier);
                self.backoff.reset();
                self.table.journal.set_problem(None);
            }
            Ending::Interrupted => {}
            Ending::Void(reason) => self.table.recopy(&reason),
            Ending::Failed(mut problem) => {
                problem.message.insert_str(0, "cannot copy the table: ");
                self.table.journal.set_problem(Some(problem));
                self.not_before = Instant::now() + self.backoff.delay();
            }
        }
    }

    async fn complete(&mut self) -> Result<(), Failure> {
        let journal = &self.table.journal;
        self.table.streams.hang_up();
        journal.edit(TableState::complete_physical);
        self.target.align().await?;
        let rows = copied_rows(&self.table);
        journal.edit(|state| {
            state.copied_rows = rows;
            state.run.iter_mut().for_each(|run| run.copy = None);
        });
        journal.log("copy_complete", format!("{rows} rows were copied."));
        Ok(())
    }

    /// Lets the running jobs stop cleanly.
    pub async fn stop(&mut self) -> Result<(), Failure> {
        self.stop.send_replace(true);
        while !self.tasks.is_empty() {
            let finished = self.next().await;
            self.finish_job(finished)?;
        }
        Ok(())
    }

    /// Ends the running jobs where they are, so that none touches a lane that is then recovered.
    pub async fn abandon(mut self) {
        self.tasks.shutdown().await;
        self.table.journal.want_copiers(0);
    }
}
