//! Runs a statement to its end and collects its rows.

use std::time::Duration;

use http::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::error::malformed;
use crate::{Client, Error, ErrorKind, jobs};

/// A whole query, with its polls and pages, may take this many times the timeout of one request.
const TIMEOUTS_PER_QUERY: u32 = 10;
const MAX_ROWS: usize = 1_000_000;
const MAX_SERVER_WAIT: Duration = Duration::from_secs(10);
/// BigQuery may answer a poll at once instead of holding it.
const POLL_PAUSE: Duration = Duration::from_millis(100);

type Rows = Vec<Vec<Option<String>>>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    job_reference: Option<Job>,
    #[serde(default)]
    job_complete: bool,
    page_token: Option<String>,
    rows: Option<Vec<Row>>,
    errors: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Job {
    job_id: String,
    /// Outside the US and EU, a job is not found without it.
    location: Option<String>,
}

#[derive(Deserialize)]
struct Row {
    f: Vec<Cell>,
}

#[derive(Deserialize)]
struct Cell {
    #[serde(default)]
    v: Value,
}

impl Client {
    /// Runs GoogleSQL and returns its cells as text, timestamps as microseconds since 1970.
    ///
    /// Cells must be scalars. Gives up after a million rows, or after ten times the timeout; the
    /// statement may then still take effect.
    pub async fn query(&self, project: &str, sql: &str) -> Result<Vec<Vec<Option<String>>>, Error> {
        self.query_within(project, sql, self.transport.timeout * TIMEOUTS_PER_QUERY).await
    }

    /// As [`Client::query`], with another limit on the time.
    pub async fn query_within(&self, project: &str, sql: &str, limit: Duration) -> Result<Rows, Error> {
        tokio::time::timeout(limit, self.run_query(project, sql, limit))
            .await
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Transient, format!("not done within {limit:?}"))))
            .map_err(|error| error.during(format_args!("jobs.query in project {project}")))
    }

    /// Starts a query whose rows may be too many to hold. BigQuery ends it after `limit`.
    pub async fn query_pages(&self, project: &str, sql: &str, limit: Duration) -> Result<Pages<'_>, Error> {
        let body = json!({
            "query": sql,
            "useLegacySql": false,
            "timeoutMs": self.wait_ms(),
            "jobTimeoutMs": limit.as_millis().to_string(),
            "formatOptions": { "useInt64Timestamp": true },
        });
        let path = ["projects", project, "queries"];
        let mut page: Page = self.transport.rest(Method::POST, &path, |post| post.json(&body)).await?;
        Ok(Pages {
            client: self,
            project: project.into(),
            job: page.job_reference.take(),
            next: Next::Read(page),
        })
    }

    /// The server must stop waiting before we do, or we would never learn the job's name.
    fn wait_ms(&self) -> u128 {
        (self.transport.timeout / 2).min(MAX_SERVER_WAIT).as_millis()
    }

    async fn run_query(&self, project: &str, sql: &str, limit: Duration) -> Result<Rows, Error> {
        let (mut pages, mut rows) = (self.query_pages(project, sql, limit).await?, Rows::new());
        while let Some(page) = pages.next().await? {
            rows.extend(page);
            if rows.len() > MAX_ROWS {
                return Err(Error::new(ErrorKind::Invalid, format!("the result has over {MAX_ROWS} rows")));
            }
        }
        Ok(rows)
    }

    /// The errors listed with a result may be mere warnings. Only the job says whether it failed.
    async fn check_job(&self, project: &str, job: &Job) -> Result<(), Error> {
        let path = ["projects", project, "jobs", &job.job_id];
        let body: Value =
            self.transport.rest(Method::GET, &path, |get| get.query(&[("location", &job.location)])).await?;
        jobs::check(&job.job_id, &body)
    }
}

/// The rows of a query, as BigQuery hands them out.
pub struct Pages<'a> {
    client: &'a Client,
    project: String,
    job: Option<Job>,
    next: Next,
}

enum Next {
    Read(Page),
    /// With the page's token, once the job is complete.
    Fetch(Option<String>),
    End,
}

impl Pages<'_> {
    /// Waits for the next page. `None` after the last, and after an error.
    pub async fn next(&mut self) -> Result<Option<Rows>, Error> {
        loop {
            let page = match std::mem::replace(&mut self.next, Next::End) {
                Next::Read(page) => page,
                Next::Fetch(token) => self.fetch(token).await?,
                Next::End => return Ok(None),
            };
            let token = page.page_token.filter(|token| !token.is_empty());
            if !page.job_complete {
                self.next = Next::Fetch(token);
                tokio::time::sleep(POLL_PAUSE).await;
                continue;
            } else if token.is_none() && page.errors.is_some_and(|errors| !errors.is_empty()) {
                self.client.check_job(&self.project, self.job()?).await?;
            }
            let rows = page.rows.into_iter().flatten().map(|row| row.f.into_iter().map(scalar).collect());
            let rows = rows.collect::<Result<_, _>>()?;
            self.next = if token.is_some() { Next::Fetch(token) } else { Next::End };
            return Ok(Some(rows));
        }
    }

    fn job(&self) -> Result<&Job, Error> {
        self.job.as_ref().ok_or_else(|| malformed("it names no job"))
    }

    async fn fetch(&self, token: Option<String>) -> Result<Page, Error> {
        let job = self.job()?;
        let parameters = [
            ("location", job.location.clone()),
            ("pageToken", token),
            ("timeoutMs", Some(self.client.wait_ms().to_string())),
            ("formatOptions.useInt64Timestamp", Some("true".to_owned())),
        ];
        let path = ["projects", &self.project, "queries", &job.job_id];
        self.client.transport.rest(Method::GET, &path, |get| get.query(&parameters)).await
    }
}

fn scalar(cell: Cell) -> Result<Option<String>, Error> {
    match cell.v {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text)),
        _ => Err(Error::new(ErrorKind::Invalid, "the result has a cell that is not a scalar")),
    }
}
