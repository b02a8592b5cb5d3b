//! One compaction of one table: ends the job that is claimed, and then runs the one that is needed.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery::{ErrorKind, Table as Object, TableRef};
use bq_cdc_protocol::compact::{Outcome, Verdict};
use bq_cdc_protocol::message::Problem;
use tokio::time::{Instant, sleep};

use super::jobs::{self, Ending, Jobs, explain};
use super::sql::{self, Statements};
use super::state::{Base, Claim, Column, State};
use super::step::{self, Action, Situation};
use super::{edit, now_ms};
use crate::failure::Failure;
use crate::history::{self, COMPACTED, Model};
use crate::table::objects::Objects;
use crate::table::{Table, TableState, definition};

/// BigQuery's limit on the partitions that one job changes.
const MAX_PARTITIONS: u64 = 4000;
/// Before each further attempt. Together they outlast BigQuery's limit on changes to a table in ten seconds.
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(3), Duration::from_secs(8)];
/// A label on the base table: a recent job's number, for a server that has none stored. BigQuery
/// forgets jobs after six months, so counting from zero might find a free id while a later job runs.
const RECENT_JOB: &str = "bq_cdc_job";
/// The label moves in steps, since a table may change only so often.
const RECENT_JOB_STEP: u64 = 16;
const COLUMN_POLL: Duration = Duration::from_millis(200);

fn plain(failure: Failure) -> Problem {
    failure.problem
}

/// What is to be done, as of one moment of the table's state.
struct Plan {
    goal: Base,
    wanted: Object,
    work: Option<Work>,
}

struct Work {
    action: Action,
    count_partitions: Option<String>,
    sql: String,
}

/// How an attempt has ended, with no job left running.
enum End {
    Done,
    /// Another may succeed at once.
    Again(Problem),
    Failed(Problem),
}

pub struct Round<'a> {
    table: &'a Arc<Table>,
    base: TableRef,
    /// Of the jobs that have succeeded.
    done: Vec<Option<u64>>,
}

impl<'a> Round<'a> {
    pub fn new(table: &'a Arc<Table>) -> Self {
        let base = table.dataset.table(&format!("{}{}", table.choices.bq_name, COMPACTED));
        Self { table, base, done: Vec::new() }
    }

    fn state<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        self.table.journal.state(|state| read(&state.compaction))
    }

    pub async fn run(mut self) -> Result<Outcome, Problem> {
        if self.state(|state| state.claim.is_some()) {
            // If it has failed, the next may not.
            self.settle(&Jobs::of(self.table, &self.base).await?, false).await?;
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
        match self.settle(&Jobs::of(self.table, &self.base).await?, false).await? {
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
        let (table, mut objects) = (self.table, Objects::new(self.table));
        let Plan { goal, wanted, work } = self.plan(&mut objects).await?;
        let release = |_: &Problem| edit(table, State::release);
        self.prepare(&mut objects, goal, &wanted, work.as_ref()).await.inspect_err(release)?;
        let Some(work) = work else { return Ok(End::Done) };
        let jobs = Jobs::of(table, &self.base).await.inspect_err(release)?;
        table.journal.flush().await;
        let is_new = match jobs.start(self.state(|state| state.next_job), &work.sql).await {
            // It may have begun all the same.
            Err(error) if error.kind == ErrorKind::Transient => Err(explain(error)),
            started => started.map_err(explain).inspect_err(release),
        }?;
        let end = self.settle(&jobs, !is_new).await?;
        if matches!(end, End::Done) && !work.action.is_in_place() {
            // The new table lacks the descriptions. Should this fail, the next round adds them.
            objects.forget(&self.base.table);
            if let Ok(Some(_)) = objects.get(&self.base.table).await {
                let _ = objects.put(&self.base.table, &wanted).await;
            }
        }
        Ok(end)
    }

    /// Claims the next job, if one is needed.
    async fn plan(&self, objects: &mut Objects) -> Result<Plan, Problem> {
        let (table, started) = (self.table, Instant::now());
        let actual = objects.get(&self.base.table).await.map_err(plain)?;
        loop {
            objects.forget(&table.choices.bq_name);
            let history = objects.get(&table.choices.bq_name).await.map_err(plain)?;
            match self.decide(history.as_ref(), actual.as_ref())? {
                Some(plan) => return Ok(plan),
                None if started.elapsed() < table.services().request_timeout => sleep(COLUMN_POLL).await,
                None => {
                    let message = format!("{} is missing, or lacks a column", table.public_table());
                    return Err(Problem::new(message, "To see why, run: SELECT * FROM bq_cdc.tables;"));
                }
            }
        }
    }

    /// `None` while the table's task has yet to give the history a column.
    fn decide(&self, history: Option<&Object>, actual: Option<&Object>) -> Result<Option<Plan>, Problem> {
        let table = self.table;
        // No commit is noted between here and the cut. The state is read after the reach, so it
        // knows all the DDL before that.
        let in_flight = table.compactor.in_flight.lock();
        let (reach, state) = (table.reach(), table.journal.state(TableState::clone));
        let (generation, snapshot_time) = super::complete_generation(&state)?;
        if history.and_then(definition::generation) > Some(generation) {
            let hint = "Remove the table here, or call bq_cdc.resync to take it back.";
            return Err(Problem::new(
                format!("another server has taken over {}", table.public_table()),
                hint,
            ));
        }
        let has = |name: &String| history.is_some_and(|it| it.fields.iter().any(|field| field.name == *name));
        let model = Model::new(table.public_table(), &state);
        let model = model.filter(|_| state.layout.fields.iter().all(|field| has(&field.name)));
        let Some((mut wanted, model)) = model.and_then(|it| Some((table.compacted_object(&it)?, it))) else {
            return Ok(None);
        };
        let column = |column: &history::Column| Column {
            attnum: column.attnum,
            name: column.name.clone(),
            bq_type: column.bq_type,
            default: column.default.as_ref().map(|fill| fill.literal.clone()),
        };
        let goal = Base { generation, columns: model.columns.iter().map(column).collect() };

        let mut next = state.compaction;
        next.trail.enter(generation);
        let recent = actual.and_then(|actual| actual.labels.get(RECENT_JOB)?.parse::<u32>().ok());
        if let Some(recent) = recent.map(u64::from).filter(|&recent| recent > next.next_job) {
            next.follow(recent);
        }
        wanted
            .labels
            .insert(RECENT_JOB.into(), (next.next_job - next.next_job % RECENT_JOB_STEP).to_string());
        let held = next.base.clone();
        let now = Situation { goal: &goal, snapshot_time, reach, wanted: &wanted, actual };
        let work = step::next(&next, &now).map(|step| {
            let statements = Statements {
                model: &model,
                base: &self.base,
                held: held.as_ref(),
                goal: &goal,
                wanted: &wanted,
                step,
            };
            let sql = statements.job(actual);
            next.claim = Some(Claim { digest: jobs::digest(&sql), started_ms: now_ms(), goal: goal.clone() });
            next.trail.cut(step.before, &in_flight);
            // What calls for a rebuild may be patched away before the job fails.
            next.base.take_if(|_| step.starts_over());
            Work { action: step.action, count_partitions: statements.count_partitions(), sql }
        });
        edit(table, |state| *state = next);
        Ok(Some(Plan { goal, wanted, work }))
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
            objects.put(&self.base.table, wanted).await.map_err(plain)?;
            if work.is_none_or(|work| work.action == Action::Merge) {
                edit(self.table, |state| state.base = Some(goal));
            }
        } else {
            // A job that was stopped halfway has left it.
            let successor = sql::successor(&self.base).table;
            if objects.get(&successor).await.map_err(plain)?.is_some() {
                objects.delete(&successor).await.map_err(plain)?;
            }
        }
        match work.and_then(|work| work.count_partitions.as_ref()) {
            Some(query) => self.check_partitions(query).await,
            None => Ok(()),
        }
    }

    /// Splitting the job would show readers half a compaction, so it is refused.
    async fn check_partitions(&self, query: &str) -> Result<(), Problem> {
        let services = self.table.services();
        let rows = services.client.query_within(&self.base.project, query, services.compactions.budget).await;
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
        let (table, (number, claim)) =
            (self.table, self.state(|state| (state.next_job, state.claim.clone())));
        let Some(Claim { digest, started_ms, .. }) = claim else { return Ok(End::Done) };
        Ok(match jobs.wait(number, Some(&digest), started_ms).await? {
            Ending::Ours(Ok(rows)) => {
                edit(table, |state| state.succeed(rows));
                self.done.push(rows);
                End::Done
            }
            Ending::Ours(Err(error)) => {
                edit(table, State::fail);
                if error.kind == ErrorKind::Transient {
                    End::Again(explain(error))
                } else {
                    End::Failed(explain(error))
                }
            }
            Ending::Missing => {
                edit(table, State::release);
                End::Again(Problem::new("BigQuery does not have the job", "Call bq_cdc.compact again."))
            }
            Ending::Hidden(error) if !was_taken => {
                edit(table, State::release);
                End::Again(explain(error))
            }
            Ending::Foreign | Ending::Hidden(_) => {
                let free = jobs.catch_up(number).await?;
                edit(table, |state| state.follow(free));
                let message = format!("someone else keeps compacting {}", self.base);
                End::Again(Problem::new(message, "Check that no other server replicates to it."))
            }
        })
    }
}
