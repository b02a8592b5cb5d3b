//! Hands each table its segments of the decoder's stream, and keeps the slot's progress in step with that.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::position::Lsn;
use bytes::Bytes;
use event_listener::Event;
use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use parking_lot::Mutex;

use super::shared::Shared;
use super::slot::SlotProgress;

pub enum Item {
    /// Every commit that a snapshot taken from now on does not contain will arrive.
    Following,
    Segment(Parcel),
}

pub struct Parcel {
    pub entries: Bytes,
    /// Gives the rows' memory back when it is dropped, which is once BigQuery has them.
    pub memory: Option<Box<dyn Send + Sync>>,
}

pub(super) struct Routes {
    pub slot: SlotProgress,
    feeds: HashMap<TableId, UnboundedSender<Item>>,
    halted: HashSet<TableId>,
    following: HashSet<TableId>,
    /// A table waits for the decoder to start again from the slot.
    pub wants_replay: bool,
}

pub(super) struct Router {
    pub routes: Mutex<Routes>,
    pub shared: Arc<Shared>,
    /// Notified when a table's acknowledged LSN may have moved.
    pub progress: Event,
    /// Notified when the decoder's connection should go on or end.
    pub control: Event,
}

impl Routes {
    fn send(&self, table: TableId, item: Item) {
        if let Some(feed) = self.feeds.get(&table) {
            // A feed leaves the map before its receiver is dropped.
            let _ = feed.unbounded_send(item);
        }
    }

    fn close(&mut self, table: TableId) {
        self.feeds.remove(&table);
        self.slot.close(table);
    }

    pub fn remove(&mut self, table: TableId) {
        self.slot.remove(table);
        self.feeds.remove(&table);
        self.halted.remove(&table);
    }

    /// While a table is halted, its feed ends after what it already holds.
    pub fn set_halted(&mut self, table: TableId, halted: bool) {
        if halted {
            self.halted.insert(table);
            self.close(table);
        } else {
            self.halted.remove(&table);
        }
    }

    pub fn follow(&mut self, tables: HashSet<TableId>) {
        for &table in tables.difference(&self.following).filter(|&&table| self.slot.is_open(table)) {
            self.send(table, Item::Following);
        }
        self.following = tables;
    }

    pub fn deliver(&mut self, table: TableId, parcel: Parcel) {
        if self.slot.enter(table) {
            self.send(table, Item::Segment(parcel));
        }
    }

    pub fn rewind(&mut self) {
        self.slot.rewind();
        self.following.clear();
        self.wants_replay = false;
    }
}

impl Router {
    pub fn new(confirmed: Lsn, shared: Arc<Shared>) -> Self {
        let routes = Routes {
            slot: SlotProgress::new(confirmed),
            feeds: HashMap::new(),
            halted: HashSet::new(),
            following: HashSet::new(),
            wants_replay: false,
        };
        Self { routes: Mutex::new(routes), shared, progress: Event::new(), control: Event::new() }
    }

    /// Makes a change that may let the slot move.
    pub fn advance(&self, change: impl FnOnce(&mut SlotProgress)) {
        change(&mut self.routes.lock().slot);
        self.progress.notify(usize::MAX);
        self.shared.news.notify(usize::MAX);
    }

    pub fn attach(self: &Arc<Self>, table: TableId) -> Feed {
        let (sender, items) = unbounded();
        let mut routes = self.routes.lock();
        if !routes.halted.contains(&table) {
            routes.feeds.insert(table, sender);
            if !routes.slot.open(table) {
                routes.wants_replay = true;
                self.control.notify(usize::MAX);
            } else if routes.following.contains(&table) {
                routes.send(table, Item::Following);
            }
        }
        Feed { router: Arc::clone(self), table, items }
    }
}

/// One table's share of the stream. Dropping it holds the slot at what was not acknowledged.
pub struct Feed {
    router: Arc<Router>,
    table: TableId,
    pub items: UnboundedReceiver<Item>,
}

impl Feed {
    /// The oldest segments are in BigQuery, and the table's record says so.
    pub(crate) fn acknowledge(&self, segments: usize) {
        self.router.advance(|slot| slot.acknowledge(self.table, segments));
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.router.routes.lock().close(self.table);
    }
}
