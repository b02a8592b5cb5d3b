//! What a table tells its scheduler.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::Event as Logged;
use bq_cdc_protocol::position::Lsn;
use event_listener::Event;
use parking_lot::Mutex;

use super::memory::Budget;
use crate::time::Time;

/// What stays the same for a whole session. [`bq_cdc_protocol::message::Start`] explains the fields.
pub struct Server {
    pub slot_incarnation: Option<i64>,
    pub booted: Lsn,
    pub standby_set: String,
    pub owner: String,
    pub catalog: String,
}

/// What goes into the next report.
#[derive(Default)]
pub(super) struct Outbox {
    pub changed: BTreeSet<TableId>,
    pub copiers: BTreeMap<TableId, usize>,
    pub done: Vec<TableId>,
    pub events: Vec<Logged>,
    pub synced: BTreeMap<TableId, Option<i64>>,
    pub forked: bool,
    /// Someone is waiting for it.
    pub urgent: bool,
}

pub(super) struct Shared {
    pub server: Server,
    pub budget: Arc<Budget>,
    pub outbox: Mutex<Outbox>,
    /// When a table last raised its fencing epoch because it was due.
    pub fenced_at: Mutex<Option<Time>>,
    /// Notified when a report may have become due.
    pub news: Event,
}

impl Shared {
    pub fn new(server: Server, budget: &Arc<Budget>) -> Self {
        Self {
            server,
            budget: Arc::clone(budget),
            outbox: Mutex::default(),
            fenced_at: Mutex::default(),
            news: Event::new(),
        }
    }

    pub fn post(&self, change: impl FnOnce(&mut Outbox)) {
        change(&mut self.outbox.lock());
        self.news.notify(usize::MAX);
    }
}
