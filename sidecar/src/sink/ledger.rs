//! Writes to the table behind a dataset's `_bq_cdc_sync`.

use bq_cdc_bigquery::{Appender, ErrorKind, TableRef};
use bq_cdc_core::failure::{Failure, silence};
use bq_cdc_core::freshness::store::{self, Row};
use bq_cdc_protocol::message::Problem;
use tokio::time::timeout;

use crate::support::retry::retry;
use crate::support::services::Services;

/// With the longest names, a request of so many has 5 MB.
const ROWS_PER_REQUEST: usize = 5000;

pub struct Ledger {
    pub table: TableRef,
    appender: Option<Appender>,
}

impl Ledger {
    pub fn new(project: &str, dataset: &str) -> Self {
        Self { table: store::table(project, dataset), appender: None }
    }

    /// Makes the table and its view. True if the table was missing.
    pub async fn make(&mut self, Services { client, .. }: &Services) -> Result<bool, Failure> {
        let mut was_missing = false;
        'objects: for (name, wanted) in store::objects(&self.table) {
            // Its creation, its expiry, and room for a race with another server.
            for _ in 0..4 {
                let written = match retry(|| client.get_table(&name)).await? {
                    None => {
                        if name == self.table {
                            (was_missing, self.appender) = (true, None);
                        }
                        retry(|| client.insert_table(&name, &wanted)).await
                    }
                    Some(actual) => match store::patch(&name, &actual, &wanted)? {
                        Some(patch) => retry(|| client.patch_table(&name, &patch)).await,
                        None => continue 'objects,
                    },
                };
                match written {
                    Err(error) if matches!(error.kind, ErrorKind::AlreadyExists | ErrorKind::Stale) => {}
                    written => written?,
                }
            }
            return Err(
                Problem::new(format!("someone else keeps changing {name}"), "Leave it to bq_cdc.").into()
            );
        }
        Ok(was_missing)
    }

    pub async fn write(&mut self, services: &Services, rows: &[Row]) -> Result<(), Failure> {
        for rows in rows.chunks(ROWS_PER_REQUEST) {
            let connect = || services.client.append(&self.table.default_stream(), &store::descriptor());
            let mut appender = self.appender.take().unwrap_or_else(connect);
            appender.send(None, store::encode(rows));
            let answer = timeout(services.request_timeout, appender.next()).await;
            answer.unwrap_or_else(|_| Err(silence(&self.table, services.request_timeout))).flatten()?;
            self.appender = Some(appender);
        }
        Ok(())
    }
}
