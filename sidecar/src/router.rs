//! Reads the decoder's frames and hands each table its segments, within the memory budget.
//!
//! When the budget is used up it stops reading, and the socket holds the decoder back.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::{FromDecoder, Segment};
use bq_cdc_protocol::position::Lsn;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Notify, watch};

use crate::budget::{Budget, Memory};
use crate::ledger::Ledger;
use crate::link::{Link, LinkError};

pub enum Item {
    /// Every commit that a snapshot taken from now on does not contain will arrive.
    Following,
    Segment(Parcel),
}

pub struct Parcel {
    pub entries: Bytes,
    /// To keep until the rows are acknowledged.
    pub memory: Option<Memory>,
}

struct Routes {
    ledger: Ledger,
    feeds: HashMap<TableId, UnboundedSender<Item>>,
    halted: HashSet<TableId>,
    following: HashSet<TableId>,
}

pub struct Router {
    routes: Mutex<Routes>,
    budget: Budget,
    /// Raised to end the decoder's connection.
    hang_up: watch::Sender<u64>,
    /// Held by the one connection that is being read.
    reading: tokio::sync::Mutex<()>,
    /// The user's requests are applied up to this epoch. `None` once the session has ended.
    epoch: watch::Sender<Option<u64>>,
    progress: Arc<Notify>,
    /// The tables whose lock has ended, until each has heard of it.
    unblocked: watch::Sender<HashSet<TableId>>,
}

impl Router {
    /// `progress` is notified whenever [`Router::delivered`] may have moved.
    pub fn new(confirmed: Lsn, budget: Budget, progress: Arc<Notify>) -> Self {
        let (feeds, halted, following) = Default::default();
        Self {
            routes: Mutex::new(Routes { ledger: Ledger::new(confirmed), feeds, halted, following }),
            budget,
            hang_up: watch::Sender::new(0),
            reading: Default::default(),
            epoch: watch::Sender::new(Some(0)),
            progress,
            unblocked: watch::Sender::default(),
        }
    }

    pub fn add(&self, table: TableId) {
        self.routes.lock().ledger.add(table);
    }

    pub fn remove(&self, table: TableId) {
        let mut routes = self.routes.lock();
        routes.ledger.remove(table);
        routes.feeds.remove(&table);
        routes.halted.remove(&table);
    }

    /// While a table is halted, its feed ends after what it already holds.
    pub fn set_halted(&self, table: TableId, halted: bool) {
        let mut routes = self.routes.lock();
        if halted {
            routes.halted.insert(table);
            routes.feeds.remove(&table);
            routes.ledger.close(table);
        } else {
            routes.halted.remove(&table);
        }
    }

    /// Rows that were committed after a `pause` wait for this, and so never slip past it.
    pub fn set_epoch(&self, epoch: u64) {
        self.epoch.send_replace(Some(epoch));
    }

    pub fn shut(&self) {
        self.epoch.send_replace(None);
    }

    /// Whether the user's requests are applied up to this epoch.
    pub fn has_applied(&self, epoch: u64) -> bool {
        *self.epoch.borrow() >= Some(epoch)
    }

    pub fn is_shut(&self) -> bool {
        self.epoch.borrow().is_none()
    }

    pub async fn await_shut(&self) {
        let _ = self.epoch.subscribe().wait_for(Option::is_none).await;
    }

    /// Waits until the decoder says that the lock which stopped the table has ended.
    pub async fn await_unblocked(&self, table: TableId) {
        let _ = self.unblocked.subscribe().wait_for(|tables| tables.contains(&table)).await;
        self.unblocked.send_if_modified(|tables| tables.remove(&table));
    }

    /// The table's segments from where it stopped. It has one feed at a time.
    pub fn attach(self: &Arc<Self>, table: TableId) -> Feed {
        let (sender, items) = unbounded_channel();
        let mut routes = self.routes.lock();
        if !routes.halted.contains(&table) {
            if !routes.ledger.open(table) {
                self.hang_up.send_modify(|count| *count += 1);
            } else if routes.following.contains(&table) {
                let _ = sender.send(Item::Following);
            }
            routes.feeds.insert(table, sender);
        }
        Feed { router: Arc::clone(self), table, items }
    }

    /// Gives up the place of a table that has no feed.
    pub fn release(&self, table: TableId) {
        self.routes.lock().ledger.release(table);
        self.progress.notify_one();
    }

    pub fn reach(&self, table: TableId) -> Lsn {
        self.routes.lock().ledger.reach(table)
    }

    pub fn holds_before(&self, table: TableId, position: Lsn) -> bool {
        self.routes.lock().ledger.floor(table).is_some_and(|floor| floor < position)
    }

    pub fn delivered(&self) -> Lsn {
        self.routes.lock().ledger.delivered()
    }

    /// Reads a decoder's connection until it ends, a table needs a replay, or the session is over.
    pub async fn serve(&self, link: Link, start: Lsn) -> Result<(), LinkError> {
        self.hang_up.send_modify(|count| *count += 1);
        let _reading = self.reading.lock().await;
        if start > self.delivered() {
            return Err(FrameError::Malformed("the decoder starts past what has been delivered").into());
        }
        let (mut hang_up, mut epoch) = (self.hang_up.subscribe(), self.epoch.subscribe());
        let outcome = tokio::select! {
            outcome = self.read(link) => outcome,
            _ = hang_up.changed() => Ok(()),
            _ = epoch.wait_for(Option::is_none) => Ok(()),
        };
        let mut routes = self.routes.lock();
        routes.ledger.rewind();
        routes.following.clear();
        outcome
    }

    async fn read(&self, mut link: Link) -> Result<(), LinkError> {
        let mut applied = self.epoch.subscribe();
        loop {
            match link.receive().await? {
                (FromDecoder::Following(tables), _) => self.follow(tables),
                (FromDecoder::Unblocked(table), _) => {
                    self.unblocked.send_if_modified(|tables| tables.insert(table));
                }
                (FromDecoder::Changes { decoded, epoch, segments }, payload) => {
                    let _ = applied.wait_for(|applied| *applied >= Some(epoch)).await;
                    self.route(&segments, payload).await?;
                    self.routes.lock().ledger.advance(decoded);
                    self.progress.notify_one();
                }
            }
        }
    }

    fn follow(&self, tables: Vec<TableId>) {
        let mut routes = self.routes.lock();
        let tables: HashSet<_> = tables.into_iter().collect();
        for table in tables.difference(&routes.following).filter(|&&table| routes.ledger.is_open(table)) {
            routes.feeds.get(table).map(|feed| feed.send(Item::Following));
        }
        routes.following = tables;
    }

    async fn route(&self, segments: &[Segment], mut payload: Bytes) -> Result<(), FrameError> {
        if segments.iter().map(|segment| u64::from(segment.bytes)).sum::<u64>() != payload.len() as u64 {
            return Err(FrameError::Malformed("the segments do not add up to the payload"));
        }
        for segment in segments {
            let mut entries = payload.split_to(segment.bytes as usize);
            let mut memory = None;
            if self.routes.lock().ledger.is_open(segment.table) {
                memory = Some(self.budget.for_changes(entries.len(), segment.rows as usize).await);
                // Or a slow table's few rows would keep whole frames in memory.
                if segments.len() > 1 {
                    entries = Bytes::copy_from_slice(&entries);
                }
            }
            let mut routes = self.routes.lock();
            if routes.ledger.enter(segment.table) {
                routes
                    .feeds
                    .get(&segment.table)
                    .map(|feed| feed.send(Item::Segment(Parcel { entries, memory })));
            }
        }
        Ok(())
    }
}

/// One table's share of the stream. Dropping it holds the slot at what was not acknowledged.
pub struct Feed {
    router: Arc<Router>,
    table: TableId,
    pub items: UnboundedReceiver<Item>,
}

impl Feed {
    pub fn acknowledge(&self, segments: usize) {
        self.router.routes.lock().ledger.acknowledge(self.table, segments);
        self.router.progress.notify_one();
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        let mut routes = self.router.routes.lock();
        routes.feeds.remove(&self.table);
        routes.ledger.close(self.table);
    }
}
