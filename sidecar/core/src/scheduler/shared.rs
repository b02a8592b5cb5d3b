//! What a table tells its scheduler.

use std::collections::{BTreeMap, BTreeSet};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::Event as Logged;
use bq_cdc_protocol::position::Lsn;
use event_listener::Event;
use parking_lot::Mutex;

/// What stays the same for a whole session. [`bq_cdc_protocol::message::Start`] explains the fields.
pub struct Server {
    pub slot_incarnation: Option<i64>,
    pub booted: Lsn,
    pub standby_set: String,
}

/// What goes into the next report.
#[derive(Default)]
pub(super) struct Outbox {
    pub changed: BTreeSet<TableId>,
    pub copiers: BTreeMap<TableId, usize>,
    pub removed: Vec<TableId>,
    pub events: Vec<Logged>,
    pub forked: bool,
    /// Someone is waiting for it.
    pub urgent: bool,
}

pub(super) struct Shared {
    pub server: Server,
    pub outbox: Mutex<Outbox>,
    /// Notified when a report may have become due.
    pub news: Event,
}

impl Shared {
    pub fn post(&self, change: impl FnOnce(&mut Outbox)) {
        change(&mut self.outbox.lock());
        self.news.notify(usize::MAX);
    }
}

/// Looks again whenever the event is notified.
pub(super) async fn until<T>(event: &Event, mut look: impl FnMut() -> Option<T>) -> T {
    loop {
        let listener = event.listen();
        if let Some(found) = look() {
            return found;
        }
        listener.await;
    }
}
