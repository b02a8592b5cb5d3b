//! One compaction of one table: ends the job that is claimed, and then runs the one that is needed.

use std::time::Duration;

use bq_cdc_bigquery::{Error, ErrorKind, Table as Object, TableRef};
use bq_cdc_core::compaction::{self, Action, Plan, Work, rebuild};
use bq_cdc_core::objects::{Objects, Step, definition};
use bq_cdc_core::state::compaction::{Base, Claim, Event, State};
use bq_cdc_protocol::compact::{Outcome, Verdict};
use bq_cdc_protocol::limits::{MAX_PARTITIONS, MAX_PARTITIONS_OF_A_JOB};
use bq_cdc_protocol::message::Problem;
use tokio::time::{Instant, sleep};

use super::jobs::{Ending, Jobs, explain};
use crate::sink::{Sink, objects};
use crate::support::clock::unix_ms;

/// Before each further attempt. Together they outlast BigQuery's limit on changes to a table in ten seconds.
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(3), Duration::from_secs(8)];
/// How often to ask BigQuery whether the history has gained a column.
const COLUMN_POLL: Duration = Duration::from_millis(200);

/// How an attempt has ended, with no job left running.
enum End {
    Done,
    /// Another may succeed at once.
    Again(Problem),
    Failed(Problem),
}

pub struct Round<'a> {
    sink: &'a Sink,
    base: TableRef,
    /// Of the jobs that have succeeded.
    done: Vec<Option<u64>>,
}

impl<'a> Round<'a> {
    pub fn new(sink: &'a Sink) -> Self {
        Self { sink, base: compaction::base_table(&sink.table), done: Vec::new() }
    }

    fn state<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        self.sink.table.state(|state| read(&state.compaction))
    }

    fn handle(&self, event: Event) {
        compaction::handle(&self.sink.table, event);
    }

    async fn drive<T>(
        &self,
        objects: &mut Objects,
        poll: impl FnMut(&mut Objects) -> Step<T>,
    ) -> Result<T, Problem> {
        objects::drive(self.sink, objects, poll).await.map_err(|failure| failure.problem)
    }

    pub async fn run(mut self) -> Result<Outcome, Problem> {
        compaction::check_running(&self.sink.table)?;
        if self.state(|state| state.claim.is_some()) {
            // If it has failed, the next may not.
            self.settle(&Jobs::of(self.sink, &self.base).await?, false).await?;
        }
        let mut pauses = PAUSES.into_iter();
        loop {
            match self.attempt().await? {
                End::Done => return Ok(self.outcome()),
                End::Again(problem) => sleep(pauses.next().ok_or(problem)?).await,
                End::Failed(problem) => return Err(problem),
            }
        }
    }

    /// Only learns what became of the claimed job, and finishes a rebuild. `None` if that says nothing new.
    pub async fn resume(mut self) -> Result<Option<Outcome>, Problem> {
        let end = self.settle(&Jobs::of(self.sink, &self.base).await?, false).await?;
        if self.state(|state| state.is_aside) {
            return match self.swap(&mut Objects::new(&self.sink.table, Vec::new())).await? {
                End::Done => Ok(Some(self.outcome())),
                End::Again(problem) | End::Failed(problem) => Err(problem),
            };
        }
        match end {
            End::Done => Ok(Some(self.outcome())),
            // Why a job was cancelled says more than that it has stopped.
            End::Failed(problem) if self.state(|state| state.failure.is_none()) => Err(problem),
            End::Failed(_) | End::Again(_) => Ok(None),
        }
    }

    fn outcome(self) -> Outcome {
        let verdict = if self.done.is_empty() { Verdict::Unchanged } else { Verdict::Compacted };
        Outcome { verdict, rows: self.done.into_iter().sum(), problem: None }
    }

    async fn attempt(&mut self) -> Result<End, Problem> {
        let mut objects = Objects::new(&self.sink.table, Vec::new());
        if let unfinished @ (End::Again(_) | End::Failed(_)) = self.swap(&mut objects).await? {
            return Ok(unfinished);
        }
        let release = |_: &Problem| compaction::handle(&self.sink.table, Event::Released);
        let Plan { goal, wanted, work } = loop {
            let plan = self.plan(&mut objects).await?;
            if self.fits(plan.work.as_ref()).await.inspect_err(release)? || !self.sink.table.coarsen() {
                break plan;
            }
            self.handle(Event::Released);
        };
        self.prepare(&mut objects, goal, &wanted, work.as_ref()).await.inspect_err(release)?;
        let Some(work) = work else { return Ok(End::Done) };
        match self.run_job(&work.sql).await? {
            End::Done if work.action == Action::Rebuild => {
                self.swap(&mut Objects::new(&self.sink.table, Vec::new())).await
            }
            end => Ok(end),
        }
    }

    /// Puts a table that has been filled in the base table's place, if there is one.
    async fn swap(&mut self, objects: &mut Objects) -> Result<End, Problem> {
        let table = &self.sink.table;
        let plan = |objects: &mut Objects| rebuild::plan_swap(table, objects, unix_ms());
        let Some(sql) = self.drive(objects, plan).await? else { return Ok(End::Done) };
        *objects = Objects::new(table, Vec::new());
        self.run_job(&sql).await
    }

    /// Starts the claimed job, and waits for its end.
    async fn run_job(&mut self, sql: &str) -> Result<End, Problem> {
        let release = |_: &Problem| self.handle(Event::Released);
        let jobs = Jobs::of(self.sink, &self.base).await.inspect_err(release)?;
        let is_new = match jobs.start(self.state(|state| state.next_job), sql).await {
            // It may have begun all the same.
            Err(error) if error.kind == ErrorKind::Transient => Err(explain(error)),
            started => started.map_err(explain).inspect_err(release),
        }?;
        self.settle(&jobs, !is_new).await
    }

    /// Claims the next job, if one is needed.
    async fn plan(&self, objects: &mut Objects) -> Result<Plan, Problem> {
        let (table, started) = (&self.sink.table, Instant::now());
        let actual = self.drive(objects, |objects| objects.get(&self.base.table)).await?;
        loop {
            objects.forget(&table.choices.bq_name);
            let history = self.drive(objects, |objects| objects.get(&table.choices.bq_name)).await?;
            match compaction::plan(table, history.as_ref(), actual.as_ref(), unix_ms())? {
                Some(plan) => return Ok(plan),
                None if started.elapsed() < self.sink.services.request_timeout => sleep(COLUMN_POLL).await,
                None => {
                    let message = format!("{} is missing, or lacks a column", table.public_table());
                    return Err(Problem::new(message, "To see why, run: SELECT * FROM bq_cdc.tables;"));
                }
            }
        }
    }

    /// All that comes before the job.
    async fn prepare(
        &self,
        objects: &mut Objects,
        goal: Base,
        wanted: &Object,
        work: Option<&Work>,
    ) -> Result<(), Problem> {
        let (table, name) = (&self.sink.table, &self.base.table);
        if work.is_some_and(|work| work.action == Action::Rebuild) {
            return self.drive(objects, |objects| rebuild::prepare(table, objects, &goal, wanted)).await;
        }
        let patch = |objects: &mut Objects| {
            let (actual, mut wanted) = (objects.get(name)?.unwrap_or_default(), wanted.clone());
            let gained: Vec<_> =
                definition::missing_fields(&actual, &wanted).map(|field| field.name.clone()).collect();
            rebuild::protect_new_columns(table, objects, &goal, &mut wanted, |name| {
                gained.iter().any(|new| new == name)
            })?;
            objects.put(name, &wanted)
        };
        self.drive(objects, patch).await?;
        if work.is_none_or(|work| work.action == Action::Merge) {
            self.handle(Event::Patched(goal));
        }
        Ok(())
    }

    /// Fails unless the sidecar's identity sees all that a job reads.
    async fn require_whole(&self) -> Result<(), Error> {
        self.sink.require_whole(&[]).await?;
        match self.sink.require_whole_of(&self.base, &[]).await {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// Whether the job and its table stay within BigQuery's limits on partitions. Splitting the job would show
    /// readers half a compaction.
    async fn fits(&self, work: Option<&Work>) -> Result<bool, Problem> {
        let Some(work) = work else { return Ok(true) };
        self.require_whole().await.map_err(explain)?;
        let Some(query) = &work.count_partitions else { return Ok(true) };
        let cells = self.sink.execute(query).await.map_err(explain)?.into_iter().flatten().flatten();
        match cells.filter_map(|count| count.parse::<u64>().ok()).collect::<Vec<_>>()[..] {
            [changed, all] => Ok(changed <= MAX_PARTITIONS_OF_A_JOB && all <= MAX_PARTITIONS),
            _ => Err(Problem::new("BigQuery did not count the partitions", "Call bq_cdc.compact again.")),
        }
    }

    async fn finish_swap(&self) -> Result<(), Problem> {
        let mut objects = Objects::new(&self.sink.table, Vec::new());
        objects.note_made(&self.base.table);
        self.drive(&mut objects, |objects| rebuild::finish(&self.sink.table, objects)).await
    }

    /// Waits for the claimed job and stores its end. `was_taken` if starting it has just shown that.
    ///
    /// Letting go of a claim is always safe: should the job run after all, it takes the id from the
    /// next one, and counts as someone else's.
    async fn settle(&mut self, jobs: &Jobs<'_>, was_taken: bool) -> Result<End, Problem> {
        let (number, claim) = self.state(|state| (state.next_job, state.claim.clone()));
        let Some(Claim { digest, started_ms, goal, is_aside }) = claim else { return Ok(End::Done) };
        Ok(match jobs.wait(number, Some(&digest), started_ms).await? {
            Ending::Ours(Ok(rows)) => {
                if goal.is_none() {
                    self.finish_swap().await?;
                } else if let Err(error) = self.require_whole().await {
                    if error.kind == ErrorKind::Denied {
                        self.handle(Event::Doubted);
                        return Ok(End::Failed(explain(error)));
                    } else if error.kind != ErrorKind::NotFound {
                        return Err(explain(error));
                    }
                }
                let rows = rows.filter(|_| !is_aside);
                self.handle(Event::Succeeded(rows));
                self.done.push(rows);
                End::Done
            }
            Ending::Ours(Err(error)) => {
                self.handle(Event::Failed);
                if error.kind == ErrorKind::Transient {
                    End::Again(explain(error))
                } else {
                    End::Failed(explain(error))
                }
            }
            Ending::Missing => {
                self.handle(Event::Released);
                End::Again(Problem::new("BigQuery does not have the job", "Call bq_cdc.compact again."))
            }
            Ending::Hidden(error) if !was_taken => {
                self.handle(Event::Released);
                End::Again(explain(error))
            }
            Ending::Foreign | Ending::Hidden(_) => {
                let free = jobs.catch_up(number).await?;
                self.handle(Event::Overtaken(free));
                let message = format!("someone else keeps compacting {}", self.base);
                End::Again(Problem::new(message, "Check that no other server replicates to it."))
            }
        })
    }
}
