//! The record of each query job, which both REST and `INFORMATION_SCHEMA` show.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value as Json, json};
use tokio::sync::watch;

use crate::billing::Charge;
use crate::control::Micros;
use crate::error::{ApiError, ApiResult};
use crate::schema::{self, Field};

const DEFAULT_WAIT_MS: usize = 10_000;
pub const MAX_WAIT_MS: usize = 200_000;

#[derive(Clone, Copy, Default)]
pub struct Changed {
    pub inserted: usize,
    pub updated: usize,
    pub deleted: usize,
}

impl Changed {
    pub fn total(self) -> usize {
        self.inserted + self.updated + self.deleted
    }
}

pub struct Outcome {
    pub statement_type: String,
    /// Empty unless the statement is a query.
    pub fields: Vec<Field>,
    /// A list of encoded `Cells`.
    pub rows: Vec<u8>,
    pub charge: Charge,
    /// A table that it has read has row access policies, whether or not they hid a row.
    pub met_row_policies: bool,
    pub changed: Option<Changed>,
    /// The statements that are still to run, if it is a script.
    pub script: Vec<String>,
}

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

    pub fn end(&self, now: Micros, outcome: ApiResult<Outcome>) {
        self.ended.get_or_init(|| (now, outcome));
        self.done.send_replace(true);
    }

    pub async fn until_cancelled(&self) {
        let _ = self.cancelled.subscribe().wait_for(|cancelled| *cancelled).await;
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

    pub fn reference(&self) -> Json {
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
            "affected_rows": done.and_then(|done| done.changed).map(Changed::total),
            "bytes_processed": done.map(|done| done.charge.processed),
            "bytes_billed": done.map(|done| done.charge.billed),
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
                    if outcome.met_row_policies {
                        job["statistics"]["rowLevelSecurityStatistics"] =
                            json!({"rowLevelSecurityApplied": true});
                    }
                    json!({"state": "DONE"})
                }
                Err(error) => {
                    json!({"state": "DONE", "errorResult": error.entry(), "errors": [error.entry()]})
                }
            };
        }
        job
    }
}

pub fn add_figures(answer: &mut Json, outcome: &Outcome) {
    answer["totalBytesProcessed"] = json!(outcome.charge.processed.to_string());
    answer["totalBytesBilled"] = json!(outcome.charge.billed.to_string());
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

#[derive(Default)]
pub struct Jobs(Mutex<Vec<Arc<Job>>>);

impl Jobs {
    pub fn log(&self) -> Json {
        self.0.lock().iter().map(|job| job.log_entry()).collect()
    }

    pub fn of(&self, project: &str, location: &str) -> Vec<Arc<Job>> {
        let is_there =
            |job: &&Arc<Job>| job.project == project && location.eq_ignore_ascii_case(job.location());
        self.0.lock().iter().filter(is_there).cloned().collect()
    }

    pub fn lock(&self) -> MutexGuard<'_, Vec<Arc<Job>>> {
        self.0.lock()
    }
}
