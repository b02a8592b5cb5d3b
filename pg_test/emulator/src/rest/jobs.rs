//! The `jobs` methods: `query`, `insert`, `get`, `cancel` and `getQueryResults`.

use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::data::Page;
use super::job;
use super::request::Request;
use crate::control::{Micros, SECOND};
use crate::emulator::Emulator;
use crate::error::{ApiError, ApiResult, integer, parse, require};
use crate::job::{Job, Jobs, MAX_WAIT_MS};
use crate::sql::{Purpose, Statement};
use crate::{definition, names};

const REQUEST_ID_LIFETIME: Micros = 15 * 60 * SECOND;

fn find(jobs: &Jobs, project: &str, id: &str, request: &Request) -> ApiResult<Arc<Job>> {
    let locations = request.text("location").map_or(vec!["US", "EU"], |given| vec![given]);
    let found = locations.iter().flat_map(|location| jobs.of(project, location)).find(|job| job.id == id);
    found.ok_or_else(|| ApiError::not_found(format!("Job {project}:{id}")))
}

fn start(
    emulator: &Arc<Emulator>,
    project: &str,
    member: &str,
    reference: &Json,
    configuration: Json,
) -> ApiResult<Arc<Job>> {
    let query = configuration.get("query").ok_or_else(|| ApiError::unsupported("jobs other than queries"))?;
    let purpose = if configuration["dryRun"] == true { Purpose::DryRun } else { Purpose::Run };
    let statement = Statement::from_configuration(project, member, query, purpose)?;
    definition::check_labels(&configuration)?;
    let location = parse::<Option<&str>>(&reference["location"])?.filter(|text| !text.is_empty());
    let now = emulator.clock.now();
    let mut jobs = emulator.jobs.lock();
    if let Some(request_id) = parse::<Option<&str>>(&query["requestId"])? {
        require(request_id.is_ascii() && request_id.len() <= 36, || "Invalid requestId".into())?;
        // Only a statement that changes something is deduplicated. One that is still running may be such.
        let repeats = |job: &&Arc<Job>| {
            (job.project == project && job.configuration == configuration)
                && job
                    .outcome()
                    .is_none_or(|outcome| outcome.as_ref().is_ok_and(|done| done.fields.is_empty()))
        };
        if let Some(job) =
            jobs.iter().rev().take_while(|job| now < job.started + REQUEST_ID_LIFETIME).find(repeats)
        {
            return Ok(job.clone());
        }
    }
    let id = parse::<Option<String>>(&reference["jobId"])?
        .unwrap_or_else(|| format!("job_{now:x}_{}", jobs.len()));
    names::check_job(&id)?;
    if jobs.iter().any(|job| job.id == id && job.project == project) {
        return Err(ApiError::duplicate(format!("Job {project}:{id}")));
    }
    let job = Arc::new(Job::new(id, project, configuration, location, now));
    if !job.is_dry_run() {
        jobs.push(job.clone());
    }
    let (emulator, running) = (emulator.clone(), job.clone());
    tokio::spawn(async move { job::run(&running, &emulator, statement).await });
    Ok(job)
}

pub async fn query(emulator: &Arc<Emulator>, project: &str, request: &Request) -> ApiResult<Json> {
    let body = &request.body;
    let number = |key: &str| integer(&body[key]).and_then(|number| usize::try_from(number).ok());
    let mut configuration: Json = ["dryRun", "labels", "jobTimeoutMs"]
        .into_iter()
        .filter_map(|key| Some((key, body.get(key)?.clone())))
        .collect();
    configuration["query"] = body.clone();
    let job =
        start(emulator, project, &request.member, &json!({"location": body["location"]}), configuration)?;
    job.wait(if job.is_dry_run() { Some(MAX_WAIT_MS) } else { number("timeoutMs") }).await;
    job.wait_for_location().await;
    let int64_timestamps = body["formatOptions"]["useInt64Timestamp"] == true;
    job::results(
        &job,
        "bigquery#queryResponse",
        &Page { start: 0, most: number("maxResults"), int64_timestamps },
    )
}

pub async fn insert(emulator: &Arc<Emulator>, project: &str, request: &Request) -> ApiResult<Json> {
    let job = start(
        emulator,
        project,
        &request.member,
        &request.body["jobReference"],
        request.body["configuration"].clone(),
    )?;
    job.wait_for_location().await;
    if job.is_dry_run() {
        job.wait(Some(MAX_WAIT_MS)).await;
        if let Some(Err(error)) = job.outcome() {
            return Err(error.clone());
        }
    }
    Ok(job.to_json())
}

pub fn get(emulator: &Emulator, project: &str, id: &str, request: &Request) -> ApiResult<Json> {
    Ok(find(&emulator.jobs, project, id, request)?.to_json())
}

/// Only asks. The answer shows the job as it was, and the caller must poll to learn how it ends.
pub fn cancel(emulator: &Emulator, project: &str, id: &str, request: &Request) -> ApiResult<Json> {
    let job = find(&emulator.jobs, project, id, request)?;
    let answer = json!({"kind": "bigquery#jobCancelResponse", "job": job.to_json()});
    job.cancel();
    Ok(answer)
}

pub async fn results(emulator: &Emulator, project: &str, id: &str, request: &Request) -> ApiResult<Json> {
    let job = find(&emulator.jobs, project, id, request)?;
    job.wait(request.number("timeoutMs")?).await;
    job::results(&job, "bigquery#getQueryResultsResponse", &Page::of(request)?)
}
