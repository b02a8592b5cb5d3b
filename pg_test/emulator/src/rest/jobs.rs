//! Query jobs: `jobs.query`, `jobs.insert`, `jobs.get` and `getQueryResults`.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value as Json, json};
use tokio::sync::watch;

use super::Request;
use super::data::Page;
use crate::control::{Micros, SECOND};
use crate::error::{ApiError, ApiResult, integer, parse, require};
use crate::sql::{self, Outcome, Statement};
use crate::{Emulator, names, schema, wire};

const REQUEST_ID_LIFETIME: Micros = 15 * 60 * SECOND;
const DEFAULT_WAIT_MS: usize = 10_000;
const MAX_WAIT_MS: usize = 200_000;

struct Job {
    id: String,
    project: String,
    /// The query configuration as it was sent.
    query: Json,
    dry_run: bool,
    /// Given by the client, or else taken from the first dataset that the statement names.
    location: OnceLock<String>,
    started: Micros,
    ended: OnceLock<(Micros, ApiResult<Outcome>)>,
    done: watch::Sender<bool>,
}

#[derive(Default)]
pub struct Jobs(Mutex<Vec<Arc<Job>>>);

impl Jobs {
    pub fn log(&self) -> Json {
        let seconds = |at: Micros| at as f64 / 1e6;
        let entry = |job: &Arc<Job>| {
            let end = job.ended.get().map(|(at, _)| seconds(*at));
            json!({"id": job.id, "sql": job.query["query"], "start": seconds(job.started), "end": end})
        };
        self.0.lock().iter().map(entry).collect()
    }

    fn find(&self, project: &str, id: &str, location: Option<&str>) -> ApiResult<Arc<Job>> {
        let reachable = |job: &Job| match location {
            Some(given) => given.eq_ignore_ascii_case(job.location()),
            None => ["US", "EU"].iter().any(|region| region.eq_ignore_ascii_case(job.location())),
        };
        let found = self
            .0
            .lock()
            .iter()
            .rfind(|job| job.id == id && job.project == project && reachable(job))
            .cloned();
        found.ok_or_else(|| ApiError::not_found(format!("Job {project}:{id}")))
    }
}

impl Job {
    fn location(&self) -> &str {
        self.location.get().map_or("US", String::as_str)
    }

    fn outcome(&self) -> Option<&ApiResult<Outcome>> {
        self.ended.get().map(|(_, outcome)| outcome)
    }

    async fn wait(&self, millis: Option<usize>) {
        let limit = Duration::from_millis(millis.unwrap_or(DEFAULT_WAIT_MS).min(MAX_WAIT_MS) as u64);
        let _ = tokio::time::timeout(limit, self.done.subscribe().wait_for(|done| *done)).await;
    }

    /// A reference must name the location for good, and analysis is what finds it.
    async fn wait_for_location(&self) {
        while self.location.get().is_none() && self.outcome().is_none() {
            self.wait(Some(10)).await;
        }
    }

    fn reference(&self) -> Json {
        json!({"projectId": self.project, "jobId": self.id, "location": self.location()})
    }

    fn to_json(&self) -> Json {
        let millis = |at: Micros| json!((at / 1000).to_string());
        let mut job = json!({
            "kind": "bigquery#job",
            "id": format!("{}:{}.{}", self.project, self.location(), self.id),
            "jobReference": self.reference(),
            "configuration": {"jobType": "QUERY", "query": self.query, "dryRun": self.dry_run},
            "status": {"state": "RUNNING"},
            "statistics": {"creationTime": millis(self.started), "startTime": millis(self.started)},
        });
        if let Some((at, outcome)) = self.ended.get() {
            job["statistics"]["endTime"] = millis(*at);
            job["status"] = match outcome {
                Ok(outcome) => {
                    let schema = json!({"fields": schema::to_json(&outcome.fields)});
                    job["statistics"]["query"] =
                        json!({"statementType": outcome.statement_type, "schema": schema});
                    json!({"state": "DONE"})
                }
                Err(error) => {
                    json!({"state": "DONE", "errorResult": error.entry(), "errors": [error.entry()]})
                }
            };
        }
        job
    }

    fn results(&self, kind: &str, page: &Page) -> ApiResult<Json> {
        let outcome = self.outcome();
        let mut answer =
            json!({"kind": kind, "jobReference": self.reference(), "jobComplete": outcome.is_some()});
        if let Some(outcome) = outcome {
            let Outcome { fields, rows, .. } = outcome.as_ref().map_err(Clone::clone)?;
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

struct Submission<'a> {
    project: &'a str,
    id: Option<&'a str>,
    location: Option<&'a str>,
    query: &'a Json,
    dry_run: bool,
}

fn start(emulator: &Arc<Emulator>, submission: Submission<'_>) -> ApiResult<Arc<Job>> {
    let Submission { project, id, location, query, dry_run } = submission;
    let statement = Statement::from_configuration(project, query, dry_run)?;
    let now = emulator.clock.now();
    let mut jobs = emulator.jobs.0.lock();
    if let Some(request_id) = parse::<Option<&str>>(&query["requestId"])? {
        require(request_id.is_ascii() && request_id.len() <= 36, || "Invalid requestId".into())?;
        // Only a statement that changes something is deduplicated. One that is still running may be such.
        let repeats = |job: &&Arc<Job>| {
            (job.project == project && job.query == *query)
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
    if let Some(id) = id {
        names::check_job(id)?;
        if jobs.iter().any(|job| job.id == id && job.project == project) {
            return Err(ApiError::duplicate(format!("Job {project}:{id}")));
        }
    }
    let job = Arc::new(Job {
        id: id.map_or_else(|| format!("job_{now:x}_{}", jobs.len()), str::to_owned),
        project: project.to_owned(),
        query: query.clone(),
        dry_run,
        location: location
            .filter(|text| !text.is_empty())
            .map_or_else(OnceLock::new, |text| text.to_owned().into()),
        started: now,
        ended: OnceLock::new(),
        done: watch::Sender::new(false),
    });
    if !dry_run {
        jobs.push(job.clone());
    }
    let (emulator, running) = (emulator.clone(), job.clone());
    tokio::spawn(async move {
        let outcome = sql::execute(&emulator, &statement, &running.location).await;
        running.ended.get_or_init(|| (emulator.clock.now(), outcome));
        running.done.send_replace(true);
    });
    Ok(job)
}

pub async fn query(emulator: &Arc<Emulator>, project: &str, request: &Request) -> ApiResult<Json> {
    let body = &request.body;
    let number = |key: &str| integer(&body[key]).and_then(|number| usize::try_from(number).ok());
    let location = parse(&body["location"])?;
    let job = start(
        emulator,
        Submission { project, id: None, location, query: body, dry_run: body["dryRun"] == true },
    )?;
    job.wait(if job.dry_run { Some(MAX_WAIT_MS) } else { number("timeoutMs") }).await;
    job.wait_for_location().await;
    let int64_timestamps = body["formatOptions"]["useInt64Timestamp"] == true;
    job.results("bigquery#queryResponse", &Page { start: 0, most: number("maxResults"), int64_timestamps })
}

pub async fn insert(emulator: &Arc<Emulator>, project: &str, request: &Request) -> ApiResult<Json> {
    let (reference, configuration) = (&request.body["jobReference"], &request.body["configuration"]);
    let query = configuration.get("query").ok_or_else(|| ApiError::unsupported("jobs other than queries"))?;
    let (id, location) = (parse(&reference["jobId"])?, parse(&reference["location"])?);
    let job = start(
        emulator,
        Submission { project, id, location, query, dry_run: configuration["dryRun"] == true },
    )?;
    job.wait_for_location().await;
    if job.dry_run {
        job.wait(Some(MAX_WAIT_MS)).await;
        if let Some(Err(error)) = job.outcome() {
            return Err(error.clone());
        }
    }
    Ok(job.to_json())
}

pub fn get(emulator: &Emulator, project: &str, id: &str, request: &Request) -> ApiResult<Json> {
    Ok(emulator.jobs.find(project, id, request.text("location"))?.to_json())
}

pub async fn results(emulator: &Emulator, project: &str, id: &str, request: &Request) -> ApiResult<Json> {
    let job = emulator.jobs.find(project, id, request.text("location"))?;
    job.wait(request.number("timeoutMs")?).await;
    job.results("bigquery#getQueryResultsResponse", &Page::of(request)?)
}
