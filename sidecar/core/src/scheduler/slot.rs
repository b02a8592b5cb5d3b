//! How far the slot may move.
//!
//! The slot never passes a change that BigQuery lacks. Each segment is entered with its *floor*:
//! the position that decoding had reached before it, from which a replay would bring it again.
//! A table has reached its oldest open floor, and the slot may follow the slowest table.
//!
//! A table that fails or pauses is closed. Its segments are dropped, the floor of the first one
//! stays, and the others go on. Opening it again takes a replay, unless it has missed nothing.

use std::collections::{HashMap, HashSet, VecDeque};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::position::Lsn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Gate {
    Open,
    /// Keeps the floor of the first segment that it drops.
    Closed {
        missed: bool,
    },
    /// As `Closed`, and opens when the next replay starts.
    Waiting {
        missed: bool,
    },
    /// Will be copied again, so it needs none of its changes.
    Released,
}

#[derive(Debug)]
struct Flow {
    gate: Gate,
    floors: VecDeque<Lsn>,
}

#[derive(Debug)]
pub struct SlotProgress {
    decoded: Lsn,
    delivered: Lsn,
    flows: HashMap<TableId, Flow>,
    /// The tables that the present replay has sent anything for. It sends a schema only once.
    seen: HashSet<TableId>,
}

impl SlotProgress {
    pub fn new(confirmed: Lsn) -> Self {
        Self { decoded: confirmed, delivered: confirmed, flows: HashMap::new(), seen: HashSet::new() }
    }

    /// Starts to keep a table's place, closed.
    pub fn add(&mut self, table: TableId) {
        self.flows.insert(table, Flow { gate: Gate::Closed { missed: false }, floors: VecDeque::new() });
    }

    pub fn remove(&mut self, table: TableId) {
        self.flows.remove(&table);
    }

    /// False if the table has to wait for a replay, which the caller must then bring about.
    pub fn open(&mut self, table: TableId) -> bool {
        let needs_replay = self.seen.contains(&table);
        let Some(flow) = self.flows.get_mut(&table) else { return true };
        if needs_replay {
            flow.gate = Gate::Waiting { missed: !flow.floors.is_empty() };
        } else {
            // Floors left from an earlier replay lie ahead of this one, or it would have been seen.
            *flow = Flow { gate: Gate::Open, floors: VecDeque::new() };
        }
        !needs_replay
    }

    /// Segments that the table already has can still be acknowledged.
    pub fn close(&mut self, table: TableId) {
        if let Some(flow) = self.flows.get_mut(&table) {
            match flow.gate {
                Gate::Open => flow.gate = Gate::Closed { missed: false },
                Gate::Waiting { missed } => flow.gate = Gate::Closed { missed },
                Gate::Closed { .. } | Gate::Released => {}
            }
        }
    }

    /// Gives up a closed table's place.
    pub fn release(&mut self, table: TableId) {
        if let Some(flow) = self.flows.get_mut(&table) {
            *flow = Flow { gate: Gate::Released, floors: VecDeque::new() };
        }
    }

    pub fn is_open(&self, table: TableId) -> bool {
        self.flows.get(&table).is_some_and(|flow| flow.gate == Gate::Open)
    }

    /// Enters a segment. True if the table takes it, and will [`SlotProgress::acknowledge`] it.
    pub fn enter(&mut self, table: TableId) -> bool {
        self.seen.insert(table);
        let Some(flow) = self.flows.get_mut(&table) else { return false };
        match &mut flow.gate {
            Gate::Open => flow.floors.push_back(self.decoded),
            Gate::Closed { missed } | Gate::Waiting { missed } if !*missed => {
                *missed = true;
                flow.floors.push_back(self.decoded);
            }
            _ => {}
        }
        flow.gate == Gate::Open
    }

    /// The table's oldest segments are in BigQuery, and its record says so.
    pub fn acknowledge(&mut self, table: TableId, segments: usize) {
        if let Some(flow) = self.flows.get_mut(&table) {
            flow.floors.drain(..segments.min(flow.floors.len()));
        }
    }

    /// Every commit before this position has been entered.
    pub fn advance(&mut self, decoded: Lsn) {
        self.decoded = self.decoded.max(decoded);
    }

    /// The decoder's connection has ended. The next one starts at or before [`SlotProgress::delivered`].
    pub fn rewind(&mut self) {
        self.decoded = self.delivered();
        self.seen.clear();
        for flow in self.flows.values_mut().filter(|flow| matches!(flow.gate, Gate::Waiting { .. })) {
            *flow = Flow { gate: Gate::Open, floors: VecDeque::new() };
        }
    }

    /// Where the table holds the slot, if it does.
    pub fn floor(&self, table: TableId) -> Option<Lsn> {
        self.flows.get(&table)?.floors.front().copied()
    }

    /// The table has all its commits before this position.
    pub fn acknowledged(&self, table: TableId) -> Lsn {
        self.least(self.flows.get(&table))
    }

    /// Every table has all its commits before this position. It never moves back.
    pub fn delivered(&mut self) -> Lsn {
        self.delivered = self.delivered.max(self.least(self.flows.values()));
        self.delivered
    }

    /// A later floor can be lower after a rewind, but then its segment repeats what was there before.
    fn least<'a>(&self, flows: impl IntoIterator<Item = &'a Flow>) -> Lsn {
        flows
            .into_iter()
            .filter_map(|flow| flow.floors.front())
            .fold(self.decoded, |least, &floor| least.min(floor))
    }
}
