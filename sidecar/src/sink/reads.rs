//! Queries on a table's rows.
//!
//! Row access policies and masks change what a query returns without an error. So the identity is checked
//! before each query and after it, and a result that may have been filtered is never used.

use std::time::Duration;

use bq_cdc_bigquery::{Error, ErrorKind, Pages, Rows, TableRef};
use bq_cdc_core::failure::Failure;

use super::Sink;
use crate::support::retry::retry;

impl Sink {
    /// Runs a statement whose result no policy can have filtered, or whose caller has seen to that.
    pub async fn execute(&self, sql: &str) -> Result<Rows, Error> {
        self.query(&self.table.public_table(), sql, self.services.job_timeout).await
    }

    /// Runs a statement about any table, in its project.
    pub async fn query(&self, about: &TableRef, sql: &str, limit: Duration) -> Result<Rows, Error> {
        retry(|| self.services.client.query(about, sql, limit)).await
    }

    /// Runs a query on these columns of the physical table, or on any if none is named.
    pub async fn read(&self, sql: &str, columns: &[&str], limit: Duration) -> Result<Rows, Error> {
        self.require_whole(columns).await?;
        let rows = self.query(&self.table.public_table(), sql, limit).await?;
        self.require_whole(columns).await.map(|()| rows)
    }

    /// As [`Self::read`], for rows that may be too many to hold. Gives their first page too.
    pub async fn read_pages(&self, sql: &str) -> Result<(Option<Rows>, Pages), Error> {
        self.require_whole(&[]).await?;
        let about = self.table.public_table();
        let mut pages =
            retry(|| self.services.client.query_pages(&about, sql, self.services.job_timeout)).await?;
        let first = pages.next().await?;
        self.require_whole(&[]).await.map(|()| (first, pages))
    }

    pub async fn require_whole(&self, columns: &[&str]) -> Result<(), Error> {
        match self.table.state(|state| state.physical.clone().filter(|physical| physical.created)) {
            Some(physical) => self.require_whole_of(&self.table.object(&physical.name), columns).await,
            None => Ok(()),
        }
    }

    pub async fn require_whole_of(&self, name: &TableRef, columns: &[&str]) -> Result<(), Error> {
        retry(|| self.services.client.require_whole(name, columns)).await
    }

    /// An upsert needs to see every row and the key. BigQuery denies it in the same words for any cause.
    pub async fn explain(&self, failure: Failure) -> Failure {
        let is_upsert = failure.is_denied && self.table.is_mirror();
        let Some(name) = failure.probe.as_ref().map(|probe| &probe.table).filter(|_| is_upsert) else {
            return failure;
        };
        let client = &self.services.client;
        let Ok(Some(table)) = client.get_table(name).await else { return failure };
        match client.require_whole(name, &Vec::from_iter(table.primary_key.iter().map(String::as_str))).await
        {
            Err(error) if error.kind == ErrorKind::Denied => Failure { probe: failure.probe, ..error.into() },
            _ => failure,
        }
    }
}
