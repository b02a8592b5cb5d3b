//! One database's scheduler, and the tasks of its tables.

use std::collections::HashMap;
use std::sync::Arc;

use bq_cdc_core::scheduler::{Feed, Scheduler, Table};
use bq_cdc_protocol::TableId;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::Task;
use super::router::Router;
use crate::sink::{Datasets, Sink};
use crate::support::services::Services;

pub struct Database {
    pub services: Arc<Services>,
    pub scheduler: Arc<Scheduler>,
    pub datasets: Datasets,
    pub router: Router,
    tasks: Mutex<HashMap<TableId, Task>>,
    started: Notify,
}

impl Database {
    pub fn new(services: Arc<Services>, scheduler: Scheduler, datasets: Datasets) -> Self {
        let scheduler = Arc::new(scheduler);
        let router = Router::new(Arc::clone(&scheduler), Arc::clone(&services.budget));
        Self { services, scheduler, datasets, router, tasks: Mutex::default(), started: Notify::new() }
    }

    pub fn start(&self, table: Arc<Table>, feed: Option<Feed>, running: &mut JoinSet<()>) {
        let (id, dataset) = (table.id, self.datasets.get(&table.destination));
        let sink = Sink::new(Arc::clone(&self.services), Arc::clone(&self.scheduler), dataset, table);
        self.tasks.lock().insert(id, Task::start(sink, feed, running));
        self.started.notify_waiters();
    }

    pub fn stop(&self, id: TableId) {
        if let Some(task) = self.tasks.lock().remove(&id) {
            task.stop();
        }
    }

    pub fn task(&self, id: TableId) -> Option<Task> {
        self.tasks.lock().get(&id).cloned()
    }

    /// Waits until the table has been taken up, which may be never.
    pub async fn until_task(&self, id: TableId) -> Task {
        loop {
            let started = self.started.notified();
            if let Some(task) = self.task(id) {
                return task;
            }
            started.await;
        }
    }
}
