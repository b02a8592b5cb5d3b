//! One compaction of one table: ends the job that is claimed, and then runs the one that is needed.

use std::time::Duration;

use bq_cdc_bigquery::{ErrorKind, Table as Object, TableRef};
use bq_cdc_core::compaction::{self, Action, Plan, Work};
use bq_cdc_core::objects::{Objects, Step};
use bq_cdc_core::state::compaction::{Base, Claim, Event, State};
use bq_cdc_protocol::compact::{Outcome, Verdict};
use bq_cdc_protocol::message::Problem;
use tokio::time::{Instant, sleep};

use super::jobs::{Ending, Jobs, explain};
use crate::sink::{Sink, objects};
use crate::support::clock::unix_ms;

/// BigQuery's limit on the partitions that one job changes.
const MAX_PARTITIONS: u64 = 4000;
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

    /// Only learns what became of the claimed job. `None` if that says nothing new.
    pub async fn resume(mut self) -> Result<Option<Outcome>, Problem> {
        match self.settle(&Jobs::of(self.sink, &self.base).await?, false).await? {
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
        let Plan { goal, wanted, work } = self.plan(&mut objects).await?;
        let release = |_: &Problem| self.handle(Event::Released);
        self.prepare(&mut objects, goal, &wanted, work.as_ref()).await.inspect_err(release)?;
        let Some(work) = work else { return Ok(End::Done) };
        let jobs = Jobs::of(self.sink, &self.base).await.inspect_err(release)?;
        let is_new = match jobs.start(self.state(|state| state.next_job), &work.sql).await {
            // It may have begun all the same.
            Err(error) if error.kind == ErrorKind::Transient => Err(explain(error)),
            started => started.map_err(explain).inspect_err(release),
        }?;
        let end = self.settle(&jobs, !is_new).await?;
        if matches!(end, End::Done) && !work.action.is_in_place() {
            // The new table lacks the descriptions. Should this fail, the next round adds them.
            let name = &self.base.table;
            objects.forget(name);
            let describe =
                |objects: &mut Objects| objects.get(name)?.map_or(Ok(()), |_| objects.put(name, &wanted));
            let _ = self.drive(&mut objects, describe).await;
        }
        Ok(end)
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
        if work.is_none_or(|work| work.action.is_in_place()) {
            self.drive(objects, |objects| objects.put(&self.base.table, wanted)).await?;
            if work.is_none_or(|work| work.action == Action::Merge) {
                self.handle(Event::Patched(goal));
            }
        } else {
            // A job that was stopped halfway has left it.
            let successor = compaction::successor(&self.base).table;
            self.drive(objects, |objects| {
                objects.get(&successor)?.map_or(Ok(()), |_| objects.delete(&successor))
            })
            .await?;
        }
        match work.and_then(|work| work.count_partitions.as_ref()) {
            Some(query) => self.check_partitions(query).await,
            None => Ok(()),
        }
    }

    /// Splitting the job would show readers half a compaction, so it is refused.
    async fn check_partitions(&self, query: &str) -> Result<(), Problem> {
        let services = &self.sink.services;
        let rows = services.client.query_within(&self.base.project, query, services.job_timeout).await;
        let count = rows.map_err(explain)?.into_iter().flatten().flatten().next();
        match count.and_then(|count| count.parse::<u64>().ok()) {
            Some(..=MAX_PARTITIONS) => Ok(()),
            Some(count) => Err(Problem::new(
                format!(
                    "the job would change {count} partitions of {}, and BigQuery allows {MAX_PARTITIONS}",
                    self.base
                ),
                "Partition it by month or by year, with bq_cdc.alter_table's partition_by.",
            )),
            None => Err(Problem::new("BigQuery did not count the partitions", "Call bq_cdc.compact again.")),
        }
    }

    /// Waits for the claimed job and stores its end. `was_taken` if starting it has just shown that.
    ///
    /// Letting go of a claim is always safe: should the job run after all, it takes the id from the
    /// next one, and counts as someone else's.
    async fn settle(&mut self, jobs: &Jobs<'_>, was_taken: bool) -> Result<End, Problem> {
        let (number, claim) = self.state(|state| (state.next_job, state.claim.clone()));
        let Some(Claim { digest, started_ms, .. }) = claim else { return Ok(End::Done) };
        Ok(match jobs.wait(number, Some(&digest), started_ms).await? {
            Ending::Ours(Ok(rows)) => {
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
