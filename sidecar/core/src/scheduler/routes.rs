//! Hands each table its segments of the two streams, and keeps the slot's progress in step with that.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::Segment;
use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::rows::{EntryWriter, Note};
use bytes::Bytes;
use event_listener::Event;
use parking_lot::Mutex;

use super::memory::{self, Budget, Memory, Share};
use super::shared::Shared;
use super::slot::{SlotProgress, Stream};
use super::wait::until;

/// While memory keeps coming back, a table that holds less than this part of it is not what the others wait for.
const SHED_ABOVE: usize = 8;

pub enum Item {
    /// Every commit that a snapshot taken from now on does not contain will arrive.
    Following,
    /// A schema note, for the rows of a stream that the table joins in its middle.
    Joined(Bytes),
    Segment(Parcel),
    /// Nothing more comes.
    End,
}

pub struct Parcel {
    pub entries: Bytes,
    /// Dropped once BigQuery has the rows.
    pub memory: Option<Memory>,
}

/// What a table has yet to take.
struct Queue {
    items: VecDeque<Item>,
    ready: Arc<Event>,
    share: Arc<Share>,
    is_closed: bool,
}

impl Queue {
    fn push(&mut self, item: Item) {
        self.items.push_back(item);
        self.ready.notify(1);
    }
}

pub(super) struct Routes {
    pub slot: SlotProgress,
    queues: BTreeMap<TableId, Queue>,
    halted: HashSet<TableId>,
    /// These three are as the decoder has last said on its present connection.
    following: HashSet<TableId>,
    departed: HashSet<TableId>,
    schemas: HashMap<TableId, Bytes>,
}

pub(super) struct Router {
    pub routes: Mutex<Routes>,
    pub shared: Arc<Shared>,
    /// Notified when a table's acknowledged LSN, or the need for a replayer, may have changed.
    pub progress: Event,
    /// Notified when the configuration changes or the session ends.
    pub control: Event,
}

impl Routes {
    fn send(&mut self, table: TableId, item: Item) {
        if let Some(queue) = self.queues.get_mut(&table).filter(|queue| !queue.is_closed) {
            queue.push(item);
        }
    }

    /// Tells a table that has just come to the decoder's stream what its next rows look like.
    fn welcome(&mut self, table: TableId) {
        let is_joining = self.slot.stream(table) == Some(Stream::Decoder);
        if let Some(schema) = self.schemas.get(&table).filter(|_| is_joining) {
            self.send(table, Item::Joined(schema.clone()));
        }
    }

    /// The table's feed ends after what it already holds.
    pub fn close(&mut self, table: TableId) {
        if let Some(queue) = self.queues.get_mut(&table) {
            queue.is_closed = true;
            queue.ready.notify(1);
        }
        self.slot.close(table);
    }

    pub fn remove(&mut self, table: TableId) {
        self.close(table);
        self.slot.remove(table);
        self.halted.remove(&table);
        self.schemas.remove(&table);
    }

    /// While a table is halted, each feed that it takes is closed.
    pub fn set_halted(&mut self, table: TableId, halted: bool) {
        if halted {
            self.halted.insert(table);
            self.close(table);
        } else {
            self.halted.remove(&table);
        }
    }

    pub fn follow(&mut self, tables: Vec<TableId>, departed: Vec<TableId>) {
        let before = std::mem::replace(&mut self.following, tables.iter().copied().collect());
        for table in tables.into_iter().filter(|table| !before.contains(table)) {
            self.send(table, Item::Following);
        }
        self.departed = departed.into_iter().collect();
    }

    /// Whether BigQuery has the last changes of a table that has been removed.
    pub fn has_departed(&self, table: TableId) -> bool {
        self.departed.contains(&table) && self.slot.floor(table).is_none()
    }

    /// False if the table takes the segment and has no memory for it. `entries` is called only if it is kept.
    pub fn offer(
        &mut self,
        stream: Stream,
        segment: &Segment,
        entries: impl FnOnce() -> Bytes,
    ) -> Result<bool, FrameError> {
        let table = segment.table;
        let queue = self.queues.get(&table).filter(|_| self.slot.stream(table) == Some(stream));
        let memory = queue.map(|queue| queue.share.try_take(cost(segment)));
        if matches!(memory, Some(None)) {
            return Ok(false);
        }
        if let Some(schema) = segment.schema.clone().filter(|_| stream == Stream::Decoder) {
            let mut note = EntryWriter::default();
            note.note(0, &Note::Schema(schema))?;
            self.schemas.insert(table, Bytes::copy_from_slice(note.bytes()));
        }
        if self.slot.enter(stream, table, segment.last_commit) {
            self.send(table, Item::Segment(Parcel { entries: entries(), memory: memory.flatten() }));
        }
        Ok(true)
    }

    /// The stream has waited too long for memory for this segment. Sheds the table that is to blame, if one is.
    /// `is_stuck` is whether it has waited all that time for this one segment.
    pub fn shed(
        &mut self,
        stream: Stream,
        segment: &Segment,
        budget: &Budget,
        is_stuck: bool,
    ) -> Option<TableId> {
        let held = |(&table, queue): (&TableId, &Queue)| {
            (queue.share.held() + if table == segment.table { cost(segment) } else { 0 }, table)
        };
        let open = self.queues.iter().filter(|&(&table, _)| self.slot.stream(table).is_some());
        let (_, table) =
            open.map(held).max().filter(|&(bytes, _)| is_stuck || bytes >= budget.total() / SHED_ABOVE)?;
        if !self.slot.serves_others(stream, table) {
            return None;
        }
        let items = &mut self.queues.get_mut(&table)?.items;
        let segments = items.iter().filter(|item| matches!(item, Item::Segment(_))).count();
        items.retain(|item| matches!(item, Item::Following));
        self.slot.shed(table, segments);
        if table == segment.table {
            // It misses this segment. Otherwise, with nothing to drain, it would return to it at once.
            self.slot.enter(stream, table, segment.last_commit);
        }
        self.acknowledge(table, 0);
        Some(table)
    }

    fn acknowledge(&mut self, table: TableId, segments: usize) {
        let was_open = self.slot.stream(table).is_some();
        self.slot.acknowledge(table, segments);
        if !was_open {
            self.welcome(table);
        }
    }

    pub fn advance(&mut self, stream: Stream, decoded: Lsn) {
        match stream {
            Stream::Decoder => self.slot.advance(decoded),
            Stream::Replayer => {
                for table in self.slot.advance_replay(decoded) {
                    self.welcome(table);
                }
            }
        }
    }

    pub fn disconnect(&mut self, stream: Stream) {
        if stream == Stream::Replayer {
            return self.slot.end_replay();
        }
        self.slot.rewind();
        self.following.clear();
        self.departed.clear();
        self.schemas.clear();
    }
}

fn cost(segment: &Segment) -> usize {
    memory::cost(segment.bytes as usize, segment.rows as usize)
}

impl Router {
    pub fn new(confirmed: Lsn, shared: Arc<Shared>) -> Self {
        let routes = Routes {
            slot: SlotProgress::new(confirmed),
            queues: BTreeMap::new(),
            halted: HashSet::new(),
            following: HashSet::new(),
            departed: HashSet::new(),
            schemas: HashMap::new(),
        };
        Self { routes: Mutex::new(routes), shared, progress: Event::new(), control: Event::new() }
    }

    /// Makes a change that may let the slot move, or bear on the replayer.
    pub fn change<T>(&self, change: impl FnOnce(&mut Routes) -> T) -> T {
        let result = change(&mut self.routes.lock());
        self.progress.notify(usize::MAX);
        self.shared.news.notify(usize::MAX);
        result
    }

    pub fn attach(self: &Arc<Self>, table: TableId, share: &Arc<Share>) -> Feed {
        let ready = Arc::new(Event::new());
        self.change(|routes| {
            let is_closed = routes.halted.contains(&table);
            let queue = Queue {
                items: VecDeque::new(),
                ready: Arc::clone(&ready),
                share: Arc::clone(share),
                is_closed,
            };
            routes.queues.insert(table, queue);
            if !is_closed {
                routes.slot.open(table);
                routes.welcome(table);
            }
            if routes.following.contains(&table) {
                routes.send(table, Item::Following);
            }
        });
        Feed { router: Arc::clone(self), table, ready }
    }
}

/// One table's share of the streams. Dropping it holds the slot at what was not acknowledged.
pub struct Feed {
    router: Arc<Router>,
    table: TableId,
    ready: Arc<Event>,
}

impl Feed {
    /// `None` if nothing is waiting.
    pub fn try_next(&self) -> Option<Item> {
        let mut routes = self.router.routes.lock();
        let Some(queue) = routes.queues.get_mut(&self.table) else { return Some(Item::End) };
        queue.items.pop_front().or(queue.is_closed.then_some(Item::End))
    }

    /// Cancel-safe.
    pub async fn next(&self) -> Item {
        until(&self.ready, || self.try_next()).await
    }

    /// The oldest segments are in BigQuery, and the table's record says so.
    pub(crate) fn acknowledge(&self, segments: usize) {
        self.router.change(|routes| routes.acknowledge(self.table, segments));
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.router.change(|routes| {
            routes.close(self.table);
            routes.queues.remove(&self.table);
        });
    }
}
