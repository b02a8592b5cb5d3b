//! One compaction of one table: ends the job that is claimed, and then runs the one that is needed.

use std::time::Duration;

use bq_cdc_bigquery::{Error, ErrorKind, Table as Object, TableRef};
use bq_cdc_core::compaction::{self, Action, Plan, Statements, Survey, rebuild};
use bq_cdc_core::failure::SEE_TABLES;
use bq_cdc_core::objects::{Objects, Step, definition};
use bq_cdc_core::state::compaction::{Base, Claim, Event, State};
use bq_cdc_protocol::compact::{Outcome, Verdict};
use bq_cdc_protocol::message::Problem;
use tokio::time::{Instant, sleep, timeout};

use super::jobs::{Ending, Jobs, explain};
use crate::sink::{Sink, objects, views};
use crate::support::clock::unix_ms;

/// Before each further attempt. Together they outlast BigQuery's limit on changes to a table in ten seconds.
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(3), Duration::from_secs(8)];
/// How often to ask BigQuery whether the history has gained a column.
const COLUMN_POLL: Duration = Duration::from_millis(200);

/// Longer than a view's rate limit can hold an update back.
const VIEW_LIMIT: Duration = Duration::from_secs(60);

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
    was_overtaken: bool,
}

impl<'a> Round<'a> {
    pub fn new(sink: &'a Sink) -> Self {
        Self { sink, base: compaction::base_table(&sink.table), done: Vec::new(), was_overtaken: false }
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
        if !self.state(State::is_unfinished) {
            return Ok(None);
        }
        let compacts = self.state(|state| state.claim.as_ref().is_none_or(|claim| !claim.forgets));
        let end = self.settle(&Jobs::of(self.sink, &self.base).await?, false).await?;
        if !compacts {
            return Ok(None);
        } else if self.state(|state| state.is_aside) {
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

    /// Runs the job that has been claimed to delete from the history. False if someone else had used its id.
    pub async fn forget(mut self, sql: &str) -> Result<bool, Problem> {
        // So that the lanes' stored watermarks are past all that it deletes.
        self.sink.table.flush().await;
        match self.run_job(sql).await? {
            End::Done => Ok(true),
            End::Again(_) if self.was_overtaken => Ok(false),
            End::Again(problem) | End::Failed(problem) => Err(problem),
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
        let (Plan { goal, wanted, work }, survey) = loop {
            let plan = self.plan(&mut objects).await?;
            let survey = self.survey(plan.work.as_ref()).await.inspect_err(release)?;
            if survey.as_ref().is_none_or(Survey::fits) || !self.sink.table.coarsen() {
                break (plan, survey);
            }
            self.handle(Event::Released);
        };
        self.prepare(&mut objects, goal, &wanted, work.as_ref().map(Statements::action))
            .await
            .inspect_err(release)?;
        let Some(work) = work else { return Ok(End::Done) };
        let sql = work.job(survey.as_ref());
        self.handle(Event::Worded(compaction::digest(&sql), survey.and_then(|survey| survey.share())));
        match self.run_job(&sql).await? {
            End::Done if work.action() == Action::Rebuild => {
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
        let is_read = |_| Problem::new("its _current view cannot be updated", SEE_TABLES);
        timeout(VIEW_LIMIT, views::until_right(self.sink)).await.map_err(is_read).inspect_err(release)?;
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
            let reached = self.sink.scheduler.moment_reached(table).map(|moment| moment.time);
            match compaction::plan(table, history.as_ref(), actual.as_ref(), (reached, unix_ms()))? {
                Some(plan) => return Ok(plan),
                None if started.elapsed() < self.sink.services.request_timeout => sleep(COLUMN_POLL).await,
                None => {
                    let message = format!("{} is missing, or lacks a column", table.public_table());
                    return Err(Problem::new(message, SEE_TABLES));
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
        action: Option<Action>,
    ) -> Result<(), Problem> {
        let (table, name) = (&self.sink.table, &self.base.table);
        if action == Some(Action::Rebuild) {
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
        if action.is_none_or(|action| action == Action::Merge) {
            self.handle(Event::Patched(goal));
        }
        Ok(())
    }

    /// Fails unless the sidecar's identity sees all that a job reads.
    pub async fn require_whole(&self) -> Result<(), Error> {
        self.sink.require_whole(&[]).await?;
        match self.sink.require_whole_of(&self.base, &[]).await {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    async fn survey(&self, work: Option<&Statements>) -> Result<Option<Survey>, Problem> {
        let Some(work) = work else { return Ok(None) };
        self.require_whole().await.map_err(explain)?;
        let Some(query) = work.survey() else { return Ok(None) };
        let survey = Survey::read(self.sink.execute(&query).await.map_err(explain)?);
        // A policy that came and went could have hidden the partition that a row leaves.
        self.require_whole().await.map_err(explain)?;
        survey
            .map(Some)
            .ok_or_else(|| Problem::new("BigQuery did not list the partitions", "Call bq_cdc.compact again."))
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
        let Some(Claim { digest, started_ms, goal, is_aside, forgets, .. }) = claim else {
            return Ok(End::Done);
        };
        Ok(match jobs.wait(number, Some(&digest), started_ms).await? {
            Ending::Ours(Ok(_)) if forgets => {
                self.handle(Event::Succeeded(None));
                End::Done
            }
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
                self.was_overtaken = true;
                let message = format!("someone else keeps compacting {}", self.base);
                End::Again(Problem::new(message, "Check that no other server replicates to it."))
            }
        })
    }
}

/// One of the table's own objects.
pub async fn get(sink: &Sink, name: &TableRef) -> Result<Option<Object>, Problem> {
    let mut known = Objects::new(&sink.table, Vec::new());
    objects::drive(sink, &mut known, |known| known.get(&name.table)).await.map_err(|failure| failure.problem)
}

/// Ends the job that is claimed, and brings the base table up to date if there is one.
pub async fn compact(sink: &Sink) -> Result<(), Problem> {
    let base = compaction::base_table(&sink.table);
    Round::new(sink).resume().await?;
    if get(sink, &base).await?.is_none() && get(sink, &compaction::successor(&base)).await?.is_none() {
        compaction::handle(&sink.table, Event::Lost);
        return Ok(());
    }
    let outcome = Round::new(sink).run().await;
    compaction::conclude(&sink.table, outcome.as_ref().err());
    outcome.map(drop).map_err(|Problem { message, hint }| {
        Problem::new(
            format!("{base} cannot be brought up to date: {message}"),
            format!("{hint} Or delete that table."),
        )
    })
}
