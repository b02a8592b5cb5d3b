//! A base table's jobs, whose ids are also the lease on it.
//!
//! The ids hold the table's name and a number. BigQuery accepts an id once, and nobody starts a job
//! before seeing the end of the one numbered before it. So one runs at a time, whichever sidecar or
//! server started it, and the lease needs no clock: it lasts exactly as long as the job.

use std::time::Duration;

use bq_cdc_bigquery::{Client, Error, ErrorKind, Job, JobRef, TableRef};
use bq_cdc_core::compaction::{Search, digest};
use bq_cdc_core::failure;
use bq_cdc_core::time::Backoff;
use bq_cdc_protocol::intent::Destination;
use bq_cdc_protocol::message::Problem;
use tokio::time::{Instant, sleep};

use crate::sink::Sink;
use crate::support::clock::unix_ms;
use crate::support::retry::retry;

const STATEMENT: &str = "bq_cdc_statement";
const SOURCE: &str = "bq_cdc_source";
const POLLS: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(3));
/// More jobs than a table can have had.
const MAX_STRIDE: u64 = 1 << 24;

/// Why a compaction has failed, in its own words.
pub fn explain(error: Error) -> Problem {
    let hint = match error.kind {
        ErrorKind::Credentials => failure::CHECK_CREDENTIALS,
        ErrorKind::Quota => "Wait, raise the project's BigQuery quota, or compact less often.",
        _ => {
            "The history has every change, and the next compaction takes them up. To try now, call bq_cdc.compact."
        }
    };
    failure::explain(error, hint)
}

pub enum Ending {
    /// Nobody has used the id.
    Missing,
    /// Someone else has.
    Foreign,
    /// The sidecar's identity may not look: it has lost its rights, or the job is another identity's.
    Hidden(Error),
    Ours(Result<Option<u64>, Error>),
}

pub struct Jobs<'a> {
    sink: &'a Sink,
    client: &'a Client,
    /// With the part of the id that all have.
    stem: JobRef,
}

impl<'a> Jobs<'a> {
    pub async fn of(sink: &'a Sink, base: &TableRef) -> Result<Self, Problem> {
        let (client, TableRef { project, dataset, .. }) = (&sink.services.client, base);
        let found = retry(|| client.get_dataset(project, dataset)).await.map_err(explain)?;
        let missing =
            || Problem::new(format!("the dataset {project}.{dataset} was deleted"), "It is made again.");
        let id = format!("bq_cdc_compact_{}", digest(&base.to_string()));
        let stem = JobRef { project: project.clone(), location: found.ok_or_else(missing)?.location, id };
        Ok(Self { sink, client, stem })
    }

    fn name(&self, number: u64) -> JobRef {
        JobRef { id: format!("{}_{number}", self.stem.id), ..self.stem.clone() }
    }

    /// False if the id was taken: by someone else, or by a request whose answer was lost.
    pub async fn start(&self, number: u64, sql: &str) -> Result<bool, Error> {
        let (job, labels) =
            (self.name(number), [(STATEMENT, &*digest(sql)), (SOURCE, &self.sink.table.source)]);
        self.sink.stored().await;
        match retry(|| self.client.insert_job(&job, sql, &labels)).await {
            Err(error) if error.kind == ErrorKind::AlreadyExists => Ok(false),
            other => other.map(|()| true),
        }
    }

    async fn get(&self, number: u64) -> Result<Option<Job>, Error> {
        let job = self.name(number);
        retry(|| self.client.get_job(&job)).await
    }

    /// Waits for the end of a job, which is ours if it has this digest. On an error it may still be running.
    pub async fn wait(&self, number: u64, digest: Option<&str>, started_ms: u64) -> Result<Ending, Problem> {
        let services = &self.sink.services;
        let (budget, mut polls, mut heard_at) = (services.job_timeout, POLLS, Instant::now());
        let is_ours = |job: &Job| digest.is_none() || job.labels.get(STATEMENT).map(String::as_str) == digest;
        loop {
            match self.get(number).await {
                Ok(None) => return Ok(Ending::Missing),
                Ok(Some(job)) if !is_ours(&job) => return Ok(Ending::Foreign),
                Ok(Some(Job { outcome: Some(outcome), .. })) => {
                    let Destination { project, dataset, .. } = &self.sink.table.destination;
                    return Ok(Ending::Ours(
                        outcome.map_err(|error| self.client.advise(error, project, dataset)),
                    ));
                }
                Ok(Some(_)) => heard_at = Instant::now(),
                Err(error) if error.kind == ErrorKind::Denied => return Ok(Ending::Hidden(error)),
                Err(error) if heard_at.elapsed() > services.request_timeout => return Err(explain(error)),
                Err(_) => {}
            }
            match budget.checked_sub(Duration::from_millis(unix_ms().saturating_sub(started_ms))) {
                Some(left) => sleep(polls.delay().min(left)).await,
                None => return Err(self.give_up(number, budget).await),
            }
        }
    }

    async fn give_up(&self, number: u64, budget: Duration) -> Problem {
        let job = self.name(number);
        let cancel = match retry(|| self.client.cancel_job(&job)).await {
            Ok(()) => "was cancelled, but".into(),
            Err(error) => format!("could not be cancelled ({error}), so it"),
        };
        Problem::new(
            format!(
                "job {} did not end within {budget:?} and {cancel} may still be running; to look it up, run in BigQuery: {}",
                job.id,
                job.lookup_query()
            ),
            "No other job starts on the table until it has ended. To wait longer, raise the sidecar's --job-timeout.",
        )
    }

    /// Waits for the end of the last job that anyone has started, and returns the first free number.
    ///
    /// One that is hidden counts as ended, or new credentials would stop compaction for good.
    pub async fn catch_up(&self, taken: u64) -> Result<u64, Problem> {
        let mut search = Search::from(taken);
        while let Some(number) = search.probe() {
            let is_taken = match self.get(number).await {
                Err(error) if error.kind == ErrorKind::Denied && number - taken < MAX_STRIDE => true,
                found => found.map_err(explain)?.is_some(),
            };
            search.learn(number, is_taken);
        }
        self.wait(search.taken, None, unix_ms()).await?;
        Ok(search.taken + 1)
    }
}
