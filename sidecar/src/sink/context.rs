//! What the code that talks to BigQuery knows of a table.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery::{Error, RateLimit, Turn};
use bq_cdc_core::objects::views::{Facets, Wanted};
use bq_cdc_core::scheduler::{Scheduler, Table};
use bq_cdc_core::state::Physical;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::dataset::Dataset;
use crate::support::retry::retry;
use crate::support::services::Services;

const WATCH_EVERY_PER_CALL: Duration = Duration::from_millis(200);
/// BigQuery limits the changes to an object within this time.
const UPDATE_PERIOD: Duration = Duration::from_secs(10);

pub struct Sink {
    pub services: Arc<Services>,
    pub table: Arc<Table>,
    pub scheduler: Arc<Scheduler>,
    /// Held by whoever may have a job claimed.
    pub lease: tokio::sync::Mutex<()>,
    pub(super) dataset: Arc<Dataset>,
    /// What [`super::views`] is to make, and what it has last tried to.
    pub(super) wanted_views: watch::Sender<Option<Wanted>>,
    pub(super) tried_views: watch::Sender<Option<Wanted>>,
    pub(super) tried_facets: watch::Sender<Option<Facets>>,
    /// The `plain_since` of the queries that a history has in BigQuery, if it has them.
    pub(super) made_views: Mutex<Option<Option<i64>>>,
    /// By the object's name.
    updates: Mutex<HashMap<String, RateLimit>>,
    started_at: Instant,
}

impl Sink {
    pub fn new(
        services: Arc<Services>,
        scheduler: Arc<Scheduler>,
        dataset: Arc<Dataset>,
        table: Arc<Table>,
    ) -> Self {
        Self {
            services,
            table,
            scheduler,
            dataset,
            wanted_views: watch::Sender::new(None),
            tried_views: watch::Sender::new(None),
            tried_facets: watch::Sender::new(None),
            lease: tokio::sync::Mutex::default(),
            made_views: Mutex::default(),
            updates: Mutex::default(),
            started_at: Instant::now(),
        }
    }

    /// How long to leave between two looks at BigQuery that take so many calls.
    pub(super) fn watch_period(&self, calls: u32) -> Duration {
        let period =
            self.services.watch_every.max(WATCH_EVERY_PER_CALL * calls * self.scheduler.table_count() as u32);
        period.mul_f64(1.0 - fastrand::f64() / 4.0)
    }

    /// Waits until the table's state is stored, for a change to BigQuery that no machine releases.
    pub async fn stored(&self) {
        if let Some(ticket) = self.table.unstored() {
            self.table.until_stored(ticket).await;
        }
    }

    /// Makes a call that changes the object, and is safe to repeat.
    pub(super) async fn update<T, F: Future<Output = Result<T, Error>>>(
        &self,
        name: &str,
        mut call: impl FnMut() -> F,
    ) -> Result<T, Error> {
        let _turn = self.admit_update(name).await;
        let is_early = self.started_at.elapsed() < UPDATE_PERIOD;
        match retry(&mut call).await {
            // The table's last session may have used the turns up.
            Err(error) if error.is_rate_limit && is_early => {
                sleep_until(self.started_at + UPDATE_PERIOD).await;
                retry(call).await
            }
            outcome => outcome,
        }
    }

    /// Waits for a turn within BigQuery's limit on changes to one object, which is higher for a partitioned table.
    async fn admit_update(&self, name: &str) -> Turn {
        let bq_name = &self.table.choices.bq_name;
        let calls = if !self.table.is_mirror() && name == bq_name { 50 } else { 5 };
        let is_physical = |name: &str| name.strip_prefix(bq_name).is_some_and(Physical::is_mirror_suffix);
        let limit = {
            let mut updates = self.updates.lock();
            updates.retain(|other, _| other == name || !(is_physical(other) && is_physical(name)));
            updates.entry(name.into()).or_insert_with(|| RateLimit::new(calls, UPDATE_PERIOD)).clone()
        };
        limit.admit().await
    }
}
