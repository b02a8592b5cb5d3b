//! Query jobs under names of the caller's choosing, which can be looked up after a crash.

use std::collections::BTreeMap;
use std::fmt;

use http::Method;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::error::malformed;
use crate::rest::{RATE_LIMIT, if_found, kind_of_reason};
use crate::{Client, Error, ErrorKind, quote_identifier, quote_string};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobRef {
    pub project: String,
    /// That of the datasets that the job uses. Outside the US and EU, a job is not found without it.
    pub location: String,
    /// Letters, digits, underscores and dashes. BigQuery accepts each only once.
    pub id: String,
}

impl JobRef {
    /// GoogleSQL that shows what became of the job.
    pub fn lookup_query(&self) -> String {
        format!(
            "SELECT state, error_result FROM {}.{}.INFORMATION_SCHEMA.JOBS WHERE job_id = {}",
            quote_identifier(&self.project),
            quote_identifier(&format!("region-{}", self.location.to_lowercase())),
            quote_string(&self.id)
        )
    }
}

impl fmt::Display for JobRef {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}.{}", self.project, self.location, self.id)
    }
}

#[derive(Clone, Debug)]
pub struct Job {
    pub labels: BTreeMap<String, String>,
    /// `None` until it has ended. Then the rows that it inserted, updated or deleted, if it was DML.
    pub outcome: Option<Result<Option<u64>, Error>>,
}

impl Client {
    /// Starts GoogleSQL. Fails with [`ErrorKind::AlreadyExists`] if the id has been used.
    pub async fn insert_job(&self, job: &JobRef, sql: &str, labels: &[(&str, &str)]) -> Result<(), Error> {
        let body = json!({
            "jobReference": { "projectId": job.project, "location": job.location, "jobId": job.id },
            "configuration": {
                "labels": labels.iter().copied().collect::<BTreeMap<_, _>>(),
                "query": { "query": sql, "useLegacySql": false },
            },
        });
        let path = ["projects", &job.project, "jobs"];
        let answer = self.transport.rest(Method::POST, &path, |post| post.json(&body)).await;
        answer.map(|_: IgnoredAny| ()).map_err(|error| error.during(format_args!("jobs.insert {job}")))
    }

    pub async fn get_job(&self, job: &JobRef) -> Result<Option<Job>, Error> {
        let path = ["projects", &job.project, "jobs", &job.id];
        let answer =
            self.transport.rest(Method::GET, &path, |get| get.query(&[("location", &job.location)])).await;
        let answer = answer.and_then(|body| read(&job.id, &body));
        if_found(answer).map_err(|error| error.during(format_args!("jobs.get {job}")))
    }

    /// Only asks. The job may go on, and may yet succeed.
    pub async fn cancel_job(&self, job: &JobRef) -> Result<(), Error> {
        let path = ["projects", &job.project, "jobs", &job.id, "cancel"];
        // Google's front end refuses a POST without a length.
        let complete = |post: reqwest::RequestBuilder| {
            post.query(&[("location", &job.location)]).header(http::header::CONTENT_LENGTH, 0)
        };
        let answer = self.transport.rest(Method::POST, &path, complete).await;
        answer.map(|_: IgnoredAny| ()).map_err(|error| error.during(format_args!("jobs.cancel {job}")))
    }
}

fn read(id: &str, body: &Value) -> Result<Job, Error> {
    let state = body["status"]["state"].as_str().ok_or_else(|| malformed("the job has no state"))?;
    let labels = body["configuration"]["labels"].as_object().into_iter().flatten();
    let rows = body["statistics"]["query"]["numDmlAffectedRows"].as_str().and_then(|rows| rows.parse().ok());
    Ok(Job {
        labels: labels.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into()))).collect(),
        outcome: (state == "DONE").then(|| check(id, body).map(|()| rows)),
    })
}

/// A job that has failed is an ordinary answer, with the failure inside.
pub(crate) fn check(id: &str, job: &Value) -> Result<(), Error> {
    let failure = &job["status"]["errorResult"];
    if failure.is_null() {
        return Ok(());
    }
    let [reason, message] = ["reason", "message"].map(|key| failure[key].as_str().unwrap_or_default());
    let kind = kind_of_reason(reason).unwrap_or(ErrorKind::Invalid);
    let message = format!("job {id} failed: {reason}: {message}");
    Err(Error { is_rate_limit: reason == RATE_LIMIT, ..Error::new(kind, message) })
}
