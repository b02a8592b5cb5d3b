//! What one attempt of a table has in BigQuery: its objects, and its streams.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery::TableRef;
use bq_cdc_core::delivery::Streams;
use bq_cdc_core::encode::Plan;
use bq_cdc_core::failure::Failure;
use bq_cdc_core::objects::{Objects, Step};
use bq_cdc_protocol::schema::Schema;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::{Appends, Sink, objects, views};

/// How long rows wait for a look at their table.
const LOOK_LIMIT: Duration = Duration::from_millis(700);

pub struct Target {
    pub sink: Arc<Sink>,
    pub streams: Arc<Streams<Appends>>,
    /// The table's task and its copy jobs take turns.
    objects: Mutex<Objects>,
}

impl Target {
    /// Looks at what BigQuery has, checks that it is ours, and mends what is missing. A session's first
    /// look may go by a listing of the dataset.
    pub async fn inspect(sink: &Arc<Sink>, is_first: bool) -> Result<Self, Failure> {
        let (services, table) = (&sink.services, &sink.table);
        let listed = match is_first {
            true => sink.dataset.listing.take(&services.client, table, sink.scheduler.table_count()).await,
            false => Vec::new(),
        };
        let _turn = services.inspections.acquire().await;
        sink.dataset.check_location(&services.client).await?;
        let target = Self {
            sink: Arc::clone(sink),
            streams: Streams::new(Appends(Arc::clone(services)), &services.lanes),
            objects: Mutex::new(Objects::new(table, listed)),
        };
        target.drive(Objects::inspect).await?;
        Ok(target)
    }

    /// Also says whether the views are to change.
    async fn drive<T>(&self, poll: impl FnMut(&mut Objects) -> Step<T>) -> Result<(T, bool), Failure> {
        let mut objects = self.objects.lock().await;
        let result = objects::drive(&self.sink, &mut objects, poll).await?;
        Ok((result, objects.take_views().map(|wanted| views::want(&self.sink, wanted)).is_some()))
    }

    /// The highest generation that BigQuery has now.
    pub async fn seen_generation(&self) -> Result<Option<u64>, Failure> {
        self.objects.lock().await.forget(&self.sink.table.choices.bq_name);
        Ok(self.drive(|objects| objects.seen_generation()).await?.0)
    }

    /// Rows wait for this only briefly, and only another server's mark stops them.
    pub async fn renew_epoch(&self) -> Result<(), Failure> {
        let (table, mut is_raised) = (&self.sink.table, false);
        let renew = async {
            self.objects.lock().await.forget(&table.choices.bq_name);
            self.drive(|objects| objects.renew_epoch(&mut is_raised)).await
        };
        match timeout(LOOK_LIMIT, renew).await {
            Ok(Err(failure)) if table.is_forked() || table.state(|state| state.run.is_none()) => Err(failure),
            _ => Ok(()),
        }
    }

    /// Does at once what [`Self::watch`] would. Rows do not depend on BigQuery's answering it.
    pub async fn look_at(&self, name: &TableRef) -> Result<(), Failure> {
        match timeout(LOOK_LIMIT, self.sink.services.client.get_table(name)).await {
            Ok(Ok(found)) => self.objects.lock().await.handle_watched(&name.table, found),
            _ => Ok(()),
        }
    }

    pub async fn plan(&self, schema: &Schema, upcoming: &[Schema]) -> Result<Arc<Plan>, Failure> {
        let (plan, changes_views) = self.drive(|objects| objects.plan(schema, upcoming)).await?;
        if changes_views {
            views::settle(&self.sink).await;
        }
        Ok(plan)
    }

    pub async fn reconcile(&self) -> Result<(), Failure> {
        self.drive(Objects::reconcile).await?;
        if !self.sink.table.is_mirror() {
            views::settle(&self.sink).await;
        }
        Ok(())
    }

    /// Looks at the objects from time to time, and ends when someone else has interfered with one.
    pub async fn watch(&self) -> Failure {
        // The lock is never waited for: this future is not polled while its task writes.
        let existing = || self.objects.try_lock().map_or(Vec::new(), |objects| objects.existing());
        loop {
            sleep(self.sink.watch_period(1)).await;
            for name in existing() {
                if let Ok(found) = self.sink.services.client.get_table(&self.sink.table.object(&name)).await
                    && let Ok(mut objects) = self.objects.try_lock()
                    && let Err(failure) = objects.handle_watched(&name, found)
                {
                    return failure;
                }
            }
        }
    }
}
