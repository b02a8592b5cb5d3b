//! How far the slot may move, and which stream each table takes its changes from.
//!
//! The slot never passes a change that BigQuery lacks. Each segment is entered with its *floor*: the
//! position that its stream had reached before it, from which a replay would bring it again. A table has
//! reached its oldest floor, and the slot may follow the slowest table.
//!
//! The decoder never goes back for one table. A table that has missed some of its segments gets them from
//! a second stream, the replayer, and returns to the decoder once that has sent nothing which it lacks.
//!
//! ```text
//!   ┌───────────── it has missed nothing ──────────────┐
//!   │                                                  ▼
//! Closed ─ open ─► Waiting ─► Open(Replayer) ─► Open(Decoder)      Any of these is closed when its
//!                     ▲             │ shed             │ shed      table fails or is paused.
//!                     └─ drained ─ Shed ◄──────────────┘
//! ```
//!
//! Say that BigQuery stops answering for `orders`, which takes many rows.
//!
//! 1. Its segments fill its share of the memory, and the decoder has to wait. So it is *shed*: the segments
//!    that it has not begun are dropped, their first floor stays, and the decoder goes on for the others.
//! 2. BigQuery answers again, and `orders` has drained. It waits for a replayer, which starts at that floor.
//! 3. The replayer passes the last commit that the decoder has sent for `orders`, which then rejoins.

use std::collections::{BTreeMap, HashMap, VecDeque};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::Replay;
use bq_cdc_protocol::position::Lsn;

/// Tables that are this many bytes of WAL apart share a replay. One that is further behind has its turn afterwards.
const NEAR: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Decoder,
    Replayer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Gate {
    Open(Stream),
    Closed,
    Shed,
    Waiting,
    /// Will be copied again, so it needs none of its changes.
    Released,
}

#[derive(Debug)]
struct Flow {
    gate: Gate,
    /// Of the segments that the table has been given, and has not acknowledged.
    floors: VecDeque<Lsn>,
    /// The floor of the first that it has not been given.
    missed: Option<Lsn>,
}

impl Flow {
    fn new(gate: Gate) -> Self {
        Self { gate, floors: VecDeque::new(), missed: None }
    }

    /// A later floor can be lower, but then its segment repeats what was there before.
    fn floor(&self) -> Option<Lsn> {
        self.floors.front().copied().into_iter().chain(self.missed).min()
    }
}

#[derive(Debug, Default)]
pub struct SlotProgress {
    decoded: Lsn,
    delivered: Lsn,
    flows: BTreeMap<TableId, Flow>,
    /// By table, the last commit that the decoder has sent on its present connection.
    last_commits: HashMap<TableId, Lsn>,
    has_replayer: bool,
    /// A table has been opened since the replay began, and should not wait for a longer one to end.
    has_newcomer: bool,
}

impl SlotProgress {
    pub fn new(confirmed: Lsn) -> Self {
        Self { decoded: confirmed, delivered: confirmed, ..Self::default() }
    }

    /// Starts to keep a table's place, closed.
    pub fn add(&mut self, table: TableId) {
        self.flows.insert(table, Flow::new(Gate::Closed));
    }

    pub fn remove(&mut self, table: TableId) {
        self.flows.remove(&table);
        self.last_commits.remove(&table);
    }

    /// The table has dropped whatever it had, and takes segments again.
    pub fn open(&mut self, table: TableId) {
        let Some(flow) = self.flows.get_mut(&table) else { return };
        flow.missed = flow.floor();
        flow.floors.clear();
        self.resume(table);
        self.has_newcomer |= self.stream(table).is_none();
    }

    fn resume(&mut self, table: TableId) {
        let Some(flow) = self.flows.get_mut(&table) else { return };
        // What it missed on an earlier connection lies ahead of this one, if that has sent nothing for it.
        flow.missed.take_if(|_| !self.last_commits.contains_key(&table));
        flow.gate = if flow.missed.is_some() { Gate::Waiting } else { Gate::Open(Stream::Decoder) };
    }

    /// Segments that the table already has can still be acknowledged.
    pub fn close(&mut self, table: TableId) {
        if let Some(flow) = self.flows.get_mut(&table).filter(|flow| flow.gate != Gate::Released) {
            flow.gate = Gate::Closed;
        }
    }

    /// Takes an open table off its stream until it has drained, and takes back its newest segments.
    pub fn shed(&mut self, table: TableId, segments: usize) {
        let Some(flow) = self.flows.get_mut(&table) else { return };
        let taken_back = flow.floors.drain(flow.floors.len().saturating_sub(segments)..);
        flow.missed = taken_back.chain(flow.missed).min();
        flow.gate = Gate::Shed;
    }

    /// Gives up a closed table's place.
    pub fn release(&mut self, table: TableId) {
        if let Some(flow) = self.flows.get_mut(&table) {
            *flow = Flow::new(Gate::Released);
        }
    }

    /// The one that the table takes segments from, if any.
    pub fn stream(&self, table: TableId) -> Option<Stream> {
        match self.flows.get(&table)?.gate {
            Gate::Open(stream) => Some(stream),
            _ => None,
        }
    }

    /// Whether the table has a feed, and the decoder has left it behind.
    pub fn is_catching_up(&self, table: TableId) -> bool {
        let gate = self.flows.get(&table).map(|flow| flow.gate);
        matches!(gate, Some(Gate::Shed | Gate::Waiting | Gate::Open(Stream::Replayer)))
    }

    /// Whether any other table waits while this stream does.
    pub fn serves_others(&self, stream: Stream, table: TableId) -> bool {
        let waits = |gate| gate == Gate::Open(stream) || stream == Stream::Replayer && gate == Gate::Waiting;
        self.flows.iter().any(|(&id, flow)| id != table && waits(flow.gate))
    }

    /// Enters a segment. True if the table takes it, and will [`SlotProgress::acknowledge`] it.
    pub fn enter(&mut self, stream: Stream, table: TableId, last_commit: Lsn) -> bool {
        let Some(flow) = self.flows.get_mut(&table) else { return false };
        if stream == Stream::Decoder {
            let last = self.last_commits.entry(table).or_default();
            *last = last_commit.max(*last);
        }
        match (flow.gate, stream) {
            (Gate::Open(Stream::Decoder), Stream::Decoder) => flow.floors.push_back(self.decoded),
            (Gate::Open(Stream::Replayer), Stream::Replayer) => flow.floors.extend(flow.missed),
            (Gate::Closed | Gate::Shed, Stream::Decoder) => flow.missed = flow.missed.or(Some(self.decoded)),
            _ => {}
        }
        flow.gate == Gate::Open(stream)
    }

    /// The table's oldest segments are in BigQuery, and its record says so.
    pub fn acknowledge(&mut self, table: TableId, segments: usize) {
        let Some(flow) = self.flows.get_mut(&table) else { return };
        flow.floors.drain(..segments.min(flow.floors.len()));
        if flow.gate == Gate::Shed && flow.floors.is_empty() {
            self.resume(table);
        }
    }

    /// The decoder has entered every commit before this position.
    pub fn advance(&mut self, decoded: Lsn) {
        self.decoded = self.decoded.max(decoded);
    }

    /// The replayer has entered every commit before this position. Returns the tables that rejoin the decoder.
    pub fn advance_replay(&mut self, replayed: Lsn) -> Vec<TableId> {
        let mut rejoined = Vec::new();
        for (&table, flow) in
            self.flows.iter_mut().filter(|(_, flow)| flow.gate == Gate::Open(Stream::Replayer))
        {
            flow.missed = flow.missed.max(Some(replayed));
            if flow.missed > self.last_commits.get(&table).copied() {
                (flow.gate, flow.missed) = (Gate::Open(Stream::Decoder), None);
                rejoined.push(table);
            }
        }
        rejoined
    }

    fn has_gate(&self, gate: Gate) -> bool {
        self.flows.values().any(|flow| flow.gate == gate)
    }

    pub fn wants_replayer(&self) -> bool {
        !self.has_replayer && self.has_gate(Gate::Waiting)
    }

    /// Puts the waiting tables that are least behind on a new replayer. `None` if it is not needed.
    pub fn begin_replay(&mut self) -> Option<Replay> {
        let waiting = |flow: &Flow| flow.missed.filter(|_| flow.gate == Gate::Waiting);
        let newest = self.flows.values().filter_map(waiting).max().filter(|_| !self.has_replayer)?;
        let mut replay = Replay { start: newest, tables: Vec::new() };
        for (&table, flow) in &mut self.flows {
            if let Some(missed) = waiting(flow).filter(|&missed| newest.since(missed) <= NEAR) {
                flow.gate = Gate::Open(Stream::Replayer);
                replay.start = replay.start.min(missed);
                replay.tables.push(table);
            }
        }
        (self.has_replayer, self.has_newcomer) = (true, false);
        Some(replay)
    }

    /// Whether the replayer's connection should be ended.
    pub fn is_replay_over(&self) -> bool {
        !self.has_gate(Gate::Open(Stream::Replayer)) || self.has_newcomer && self.has_gate(Gate::Waiting)
    }

    pub fn end_replay(&mut self) {
        self.has_replayer = false;
        for flow in self.flows.values_mut().filter(|flow| flow.gate == Gate::Open(Stream::Replayer)) {
            flow.gate = Gate::Waiting;
        }
    }

    /// The decoder's connection has ended. The next one starts at or before [`SlotProgress::delivered`], and
    /// so brings all that any table has missed.
    pub fn rewind(&mut self) {
        self.decoded = self.delivered();
        self.last_commits.clear();
        for flow in self.flows.values_mut() {
            if matches!(flow.gate, Gate::Waiting | Gate::Open(_)) {
                (flow.gate, flow.missed) = (Gate::Open(Stream::Decoder), None);
            }
        }
    }

    /// Where the table holds the slot, if it does.
    pub fn floor(&self, table: TableId) -> Option<Lsn> {
        self.flows.get(&table)?.floor()
    }

    /// The table has all its commits before this position.
    pub fn acknowledged(&self, table: TableId) -> Lsn {
        self.floor(table).map_or(self.decoded, |floor| floor.min(self.decoded))
    }

    /// Every table has all its commits before this position. It never moves back.
    pub fn delivered(&mut self) -> Lsn {
        let least = self.flows.values().filter_map(Flow::floor).fold(self.decoded, Lsn::min);
        self.delivered = self.delivered.max(least);
        self.delivered
    }
}
