//! One query job: its life, and the forms in which it is shown.

use std::sync::OnceLock;
use std::time::Duration;

use serde_json::{Value as Json, json};
use tokio::sync::watch;

use super::data::Page;
use crate::control::{Effect, Micros, millis};
use crate::error::{ApiError, ApiResult, integer};
use crate::sql::{self, Outcome, Statement};
use crate::{Emulator, schema, wire};

const DEFAULT_WAIT_MS: usize = 10_000;
pub const MAX_WAIT_MS: usize = 200_000;

pub struct Job {
    pub id: String,
    pub project: String,
    /// As it was sent.
    pub configuration: Json,
    /// Given by the client, or else taken from the first dataset that the statement names.
    pub location: OnceLock<String>,
    pub started: Micros,
    ended: OnceLock<(Micros, ApiResult<Outcome>)>,
    done: watch::Sender<bool>,
    cancelled: watch::Sender<bool>,
}

impl Job {
    pub fn new(id: String, project: &str, configuration: Json, location: Option<&str>, now: Micros) -> Self {
        Self {
            id,
            project: project.to_owned(),
            configuration,
            location: location.map_or_else(OnceLock::new, |text| text.to_owned().into()),
            started: now,
            ended: OnceLock::new(),
            done: watch::Sender::new(false),
            cancelled: watch::Sender::new(false),
        }
    }

    pub async fn run(&self, emulator: &Emulator, statement: Statement) {
        let fired = emulator.faults.fire("job", self.sql(), |_| false).filter(|_| !self.is_dry_run());
        let work = async {
            match fired.as_ref().map(|fired| (&fired.effect, fired.clone())) {
                Some((Effect::Error(failure), _)) => return Err(failure.job_error()),
                Some((Effect::Hang {}, mut fired)) => {
                    self.locate(emulator, &statement).await;
                    fired.until_cleared().await;
                }
                Some((Effect::Delay { ms }, _)) => {
                    self.locate(emulator, &statement).await;
                    emulator.clock.sleep_until(self.started + millis(*ms)).await
                }
                _ => {}
            }
            sql::execute(emulator, &statement, &self.location).await
        };
        let outcome = tokio::select! {
            biased;
            error = self.stopped(emulator) => Err(error),
            outcome = work => outcome,
        };
        // The work is done, so it is too late to stop it.
        if let Some(mut fired) = fired.filter(|fired| matches!(fired.effect, Effect::StoreAndHang {})) {
            fired.until_cleared().await;
        }
        self.ended.get_or_init(|| (emulator.clock.now(), outcome));
        self.done.send_replace(true);
    }

    /// Finds the location of a job that is held, since its submitter waits for that.
    async fn locate(&self, emulator: &Emulator, statement: &Statement) {
        if self.location.get().is_none() {
            let _ = sql::execute(emulator, &statement.dry_run(), &self.location).await;
            self.location.get_or_init(|| "US".to_owned());
        }
    }

    /// Ends when the job is to stop.
    async fn stopped(&self, emulator: &Emulator) -> ApiError {
        let cancelled = async {
            let _ = self.cancelled.subscribe().wait_for(|cancelled| *cancelled).await;
        };
        let limit = integer(&self.configuration["jobTimeoutMs"]).map(|limit| limit.saturating_mul(1000));
        let cause = tokio::select! {
            () = cancelled => "User requested cancellation",
            () = emulator.clock.sleep_until(self.started.saturating_add(limit.unwrap_or(0))), if limit.is_some() => {
                "Job timed out"
            }
        };
        if emulator.settings().unstoppable_jobs {
            std::future::pending::<()>().await;
        }
        ApiError::new(400, "stopped", format!("Job execution was cancelled: {cause}"))
    }

    pub fn cancel(&self) {
        self.cancelled.send_replace(true);
    }

    pub fn is_dry_run(&self) -> bool {
        self.configuration["dryRun"] == true
    }

    pub fn sql(&self) -> &str {
        self.configuration["query"]["query"].as_str().unwrap_or_default()
    }

    pub fn location(&self) -> &str {
        self.location.get().map_or("US", String::as_str)
    }

    pub fn outcome(&self) -> Option<&ApiResult<Outcome>> {
        self.ended.get().map(|(_, outcome)| outcome)
    }

    pub fn ended_at(&self) -> Option<Micros> {
        self.ended.get().map(|(at, _)| *at)
    }

    pub fn state(&self) -> &'static str {
        if self.ended.get().is_some() { "DONE" } else { "RUNNING" }
    }

    pub async fn wait(&self, millis: Option<usize>) {
        let limit = Duration::from_millis(millis.unwrap_or(DEFAULT_WAIT_MS).min(MAX_WAIT_MS) as u64);
        let _ = tokio::time::timeout(limit, self.done.subscribe().wait_for(|done| *done)).await;
    }

    /// A reference must name the location for good, and analysis is what finds it.
    pub async fn wait_for_location(&self) {
        while self.location.get().is_none() && self.outcome().is_none() {
            self.wait(Some(10)).await;
        }
    }

    fn reference(&self) -> Json {
        json!({"projectId": self.project, "jobId": self.id, "location": self.location()})
    }

    /// Its entry in the control API's log.
    pub fn log_entry(&self) -> Json {
        let seconds = |at: Micros| at as f64 / 1e6;
        let outcome = self.outcome().map(Result::as_ref);
        let done = outcome.and_then(Result::ok);
        json!({
            "id": self.id,
            "sql": self.sql(),
            "labels": self.configuration.get("labels").unwrap_or(&json!({})),
            "start": seconds(self.started),
            "end": self.ended_at().map(seconds),
            "state": self.state(),
            "type": done.map(|done| &done.statement_type),
            "affected_rows": done.and_then(|done| done.changed).map(sql::Changed::total),
            "error": outcome.and_then(Result::err).map(ApiError::entry),
            "cancel_requested": *self.cancelled.borrow(),
        })
    }

    pub fn to_json(&self) -> Json {
        let millis = |at: Micros| json!((at / 1000).to_string());
        let mut job = json!({
            "kind": "bigquery#job",
            "id": format!("{}:{}.{}", self.project, self.location(), self.id),
            "jobReference": self.reference(),
            "configuration": self.configuration,
            "status": {"state": "RUNNING"},
            "statistics": {"creationTime": millis(self.started), "startTime": millis(self.started)},
        });
        job["configuration"]["jobType"] = json!("QUERY");
        if let Some((at, outcome)) = self.ended.get() {
            job["statistics"]["endTime"] = millis(*at);
            job["status"] = match outcome {
                Ok(outcome) => {
                    let schema = json!({"fields": schema::to_json(&outcome.fields)});
                    let mut query = json!({"statementType": outcome.statement_type, "schema": schema});
                    add_figures(&mut query, outcome);
                    job["statistics"]["totalBytesProcessed"] = query["totalBytesProcessed"].clone();
                    job["statistics"]["query"] = query;
                    json!({"state": "DONE"})
                }
                Err(error) => {
                    json!({"state": "DONE", "errorResult": error.entry(), "errors": [error.entry()]})
                }
            };
        }
        job
    }

    pub fn results(&self, kind: &str, page: &Page) -> ApiResult<Json> {
        let outcome = self.outcome();
        let mut answer =
            json!({"kind": kind, "jobReference": self.reference(), "jobComplete": outcome.is_some()});
        if let Some(outcome) = outcome {
            let outcome @ Outcome { fields, rows, .. } = outcome.as_ref().map_err(Clone::clone)?;
            add_figures(&mut answer, outcome);
            if !fields.is_empty() {
                answer["schema"] = json!({"fields": schema::to_json(fields)});
                let columns: Vec<_> = (0..fields.len()).collect();
                let total = wire::items(rows).count();
                tokio::task::block_in_place(|| {
                    page.fill(&mut answer, fields, &columns, wire::items(rows), total)
                })?;
            }
        }
        Ok(answer)
    }
}

fn add_figures(answer: &mut Json, outcome: &Outcome) {
    answer["totalBytesProcessed"] = json!(outcome.bytes_read.to_string());
    let Some(changed) = outcome.changed else { return };
    answer["numDmlAffectedRows"] = json!(changed.total().to_string());
    let counts = [
        ("insertedRowCount", changed.inserted),
        ("updatedRowCount", changed.updated),
        ("deletedRowCount", changed.deleted),
    ];
    // Google's JSON leaves out a count of zero.
    answer["dmlStats"] = counts
        .into_iter()
        .filter(|(_, count)| *count > 0)
        .map(|(key, count)| (key, count.to_string()))
        .collect();
}
