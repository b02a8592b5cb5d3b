//! Runs a statement to its end and collects its rows.

use std::time::Duration;

use http::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::error::malformed;
use crate::{Client, Error, ErrorKind, JobRef, TableRef, jobs};

const MAX_ROWS: usize = 1_000_000;
const MAX_SERVER_WAIT: Duration = Duration::from_secs(10);
/// A job cannot be cancelled until the first answer has named it.
const FIRST_WAIT: Duration = Duration::from_secs(2);
/// Before a poll that has failed is made again. Giving up would waste the job.
const REPOLL_PAUSES_MS: [u64; 3] = [100, 500, 2000];
/// BigQuery may answer a poll at once instead of holding it.
const POLL_PAUSE: Duration = Duration::from_millis(100);

pub type Rows = Vec<Vec<Option<String>>>;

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
    /// Runs GoogleSQL about a table, and returns its cells as text, timestamps as microseconds since 1970.
    ///
    /// Cells must be scalars. Gives up after a million rows, or after `limit`; the statement may then still take effect.
    pub async fn query(&self, about: &TableRef, sql: &str, limit: Duration) -> Result<Rows, Error> {
        let rows = async { self.query_pages(about, sql, limit).await?.collect().await };
        tokio::time::timeout(limit, rows)
            .await
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Transient, format!("not done within {limit:?}"))))
            .map_err(|error| error.during(format_args!("jobs.query in project {}", about.project)))
    }

    /// Starts a query whose rows may be too many to hold. BigQuery ends it after `limit`.
    pub async fn query_pages(&self, about: &TableRef, sql: &str, limit: Duration) -> Result<Pages, Error> {
        let body = json!({
            "query": sql,
            "useLegacySql": false,
            "useQueryCache": false,
            "timeoutMs": self.wait().min(FIRST_WAIT).as_millis(),
            "jobTimeoutMs": limit.as_millis().to_string(),
            "formatOptions": { "useInt64Timestamp": true },
        });
        let (client, about) = (self.clone(), about.clone());
        // In a task of its own, so that the job's name is learnt, and the job cancelled, even if the caller has left.
        let started = tokio::spawn(async move {
            let path = ["projects", &about.project, "queries"];
            let answer = client.transport.rest::<Page>(Method::POST, &path, |post| post.json(&body)).await;
            let mut page = answer.map_err(|error| client.advise(error, &about.project, &about.dataset))?;
            let (job, is_running) = (page.job_reference.take(), !page.job_complete);
            Ok(Pages { client, about, job, is_running, next: Next::Read(page) })
        });
        started.await.unwrap_or_else(|_| Err(Error::new(ErrorKind::Transient, "the call was interrupted")))
    }

    /// Runs a query, and says whether a table that it reads has row access policies.
    pub(crate) async fn meets_row_policies(
        &self,
        about: &TableRef,
        sql: &str,
        limit: Duration,
    ) -> Result<bool, Error> {
        let mut pages = self.query_pages(about, sql, limit).await?;
        pages.collect().await?;
        Ok(pages.read_job().await?["statistics"]["rowLevelSecurityStatistics"]["rowLevelSecurityApplied"]
            == true)
    }

    /// The server must stop waiting before we do.
    fn wait(&self) -> Duration {
        (self.transport.timeout / 2).min(MAX_SERVER_WAIT)
    }
}

/// The rows of a query, as BigQuery hands them out. Dropping it cancels a job that is still running.
pub struct Pages {
    client: Client,
    about: TableRef,
    job: Option<Job>,
    is_running: bool,
    next: Next,
}

impl Drop for Pages {
    fn drop(&mut self) {
        let Some(Job { job_id: id, location }) = self.job.take().filter(|_| self.is_running) else { return };
        let job = JobRef { project: self.about.project.clone(), location: location.unwrap_or_default(), id };
        let client = self.client.clone();
        // Should this fail, the job still ends at its limit.
        self.client.transport.runtime.spawn(async move { client.cancel_job(&job).await });
    }
}

enum Next {
    Read(Page),
    /// With the page's token, once the job is complete.
    Fetch(Option<String>),
    End,
}

impl Pages {
    async fn collect(&mut self) -> Result<Rows, Error> {
        let mut rows = Rows::new();
        while let Some(page) = self.next().await? {
            rows.extend(page);
            if rows.len() > MAX_ROWS {
                return Err(Error::new(ErrorKind::Invalid, format!("the result has over {MAX_ROWS} rows")));
            }
        }
        Ok(rows)
    }

    /// Waits for the next page. `None` after the last, and after an error.
    pub async fn next(&mut self) -> Result<Option<Rows>, Error> {
        loop {
            let page = match std::mem::replace(&mut self.next, Next::End) {
                Next::Read(page) => page,
                Next::Fetch(token) => self.poll(token).await.map_err(|error| self.advise(error))?,
                Next::End => return Ok(None),
            };
            let token = page.page_token.filter(|token| !token.is_empty());
            self.is_running = !page.job_complete;
            if self.is_running {
                self.next = Next::Fetch(token);
                tokio::time::sleep(POLL_PAUSE).await;
                continue;
            } else if token.is_none() && page.errors.is_some_and(|errors| !errors.is_empty()) {
                // They may be mere warnings. Only the job says whether it failed.
                jobs::check(&self.job()?.job_id, &self.read_job().await?)
                    .map_err(|error| self.advise(error))?;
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

    fn advise(&self, error: Error) -> Error {
        self.client.advise(error, &self.about.project, &self.about.dataset)
    }

    async fn read_job(&self) -> Result<Value, Error> {
        let job = self.job()?;
        let path = ["projects", &self.about.project, "jobs", &job.job_id];
        self.client.transport.rest(Method::GET, &path, |get| get.query(&[("location", &job.location)])).await
    }

    async fn poll(&self, token: Option<String>) -> Result<Page, Error> {
        let mut pauses = REPOLL_PAUSES_MS.into_iter().map(Duration::from_millis);
        loop {
            match (self.fetch(token.clone()).await, pauses.next()) {
                (Err(error), Some(pause)) if error.kind == ErrorKind::Transient => {
                    tokio::time::sleep(pause).await
                }
                (answer, _) => return answer,
            }
        }
    }

    async fn fetch(&self, token: Option<String>) -> Result<Page, Error> {
        let job = self.job()?;
        let parameters = [
            ("location", job.location.clone()),
            ("pageToken", token),
            ("timeoutMs", Some(self.client.wait().as_millis().to_string())),
            ("formatOptions.useInt64Timestamp", Some("true".to_owned())),
        ];
        let path = ["projects", &self.about.project, "queries", &job.job_id];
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
