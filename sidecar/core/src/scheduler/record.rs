//! A table's state and lanes, and what of them Postgres has yet to store.
//!
//! Each report is stored in one transaction, so whatever is stored was true at some moment.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bq_cdc_protocol::erasure::Erasure;
use bq_cdc_protocol::intent::TableIntent;
use bq_cdc_protocol::message::{LaneState, Problem, TableReport, TableStatus, Totals};
use bq_cdc_protocol::position::{Lsn, Moment};

use crate::encode::Tally;
use crate::lanes::lane_set;
use crate::state::TableState;
use crate::time::Time;

/// Counts the changes to a table's record that must be stored before BigQuery is next written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// What a table is asked to do. A change interrupts whatever it is waiting for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Orders {
    /// Rises while `take_over` claims the table's objects. What was known of them before is then out of date.
    pub claims: u64,
    /// By a user, or while something else happens under its name in BigQuery.
    pub paused: bool,
    /// The process is about to end.
    pub draining: bool,
    pub resyncs: i64,
    /// Raised when the table's placement changes.
    pub placements: u64,
}

pub(super) struct Record {
    pub intent: TableIntent,
    pub erasures: Arc<[Erasure]>,
    pub orders: Orders,
    pub state: TableState,
    pub lanes: BTreeMap<i64, LaneState>,
    pub problem: Option<Problem>,
    /// The commit that the problem is about, if it is about one.
    pub blocking_commit: Option<Lsn>,
    pub is_removed: bool,
    /// The lock that stopped the table has ended.
    pub is_unblocked: bool,
    /// The table must not hold the slot before this.
    pub evict_before: Lsn,
    /// Someone wants a read of a polled source that began after this time.
    pub demand: Option<i64>,
    /// When it last raised its fencing epoch because that was due.
    pub fenced_at: Option<Time>,
    /// It has been removed, and has delivered all that it can.
    pub has_departed: bool,
    pub vouched: Option<Moment>,
    pub pending: TableReport,
    /// Since the session began.
    pub totals: Totals,
    pub flagged: u64,
    pub ticket: Ticket,
    pub stored: Ticket,
    reported: Ticket,
    /// The status that Postgres has.
    reported_status: Option<TableStatus>,
    has_new_state: bool,
    changed_lanes: BTreeSet<i64>,
}

impl Record {
    pub fn new(intent: TableIntent, state: TableState, lanes: Vec<LaneState>) -> Self {
        Self {
            intent,
            erasures: Arc::default(),
            orders: Orders::default(),
            state,
            lanes: lanes.into_iter().map(|lane| (lane.lane, lane)).collect(),
            problem: None,
            blocking_commit: None,
            is_removed: false,
            is_unblocked: false,
            evict_before: Lsn(0),
            demand: None,
            fenced_at: None,
            has_departed: false,
            vouched: None,
            pending: TableReport::default(),
            totals: Totals::default(),
            flagged: 0,
            ticket: Ticket(0),
            stored: Ticket(0),
            reported: Ticket(0),
            reported_status: None,
            has_new_state: false,
            changed_lanes: BTreeSet::new(),
        }
    }

    pub fn raise_ticket(&mut self) -> Ticket {
        self.ticket.0 += 1;
        self.ticket
    }

    /// Also says whether the state is now different. Lanes that it no longer refers to go with it.
    pub fn edit<T>(&mut self, edit: impl FnOnce(&mut TableState) -> T) -> (T, bool) {
        let before = self.state.clone();
        let result = edit(&mut self.state);
        let differs = self.state != before;
        if differs {
            self.has_new_state = true;
            self.raise_ticket();
            let retired = self.lanes.extract_if(.., |&lane, _| !self.state.has_set(lane_set::of(lane)));
            self.pending.retired_lanes.extend(retired.map(|(lane, _)| lane));
        }
        (result, differs)
    }

    pub fn count(&mut self, Tally { flagged, totals }: Tally) {
        self.flagged += flagged.iter().map(|flagged| flagged.count).sum::<u64>();
        self.totals += totals;
        self.pending.flagged.extend(flagged);
        self.pending.totals += totals;
    }

    /// Progress on a stream can be counted again after a crash, and so may be stored late. Which stream
    /// a lane writes to cannot, and neither can what was counted on a stream that it has left.
    pub fn put_lane(&mut self, lane: &LaneState) {
        let old = self.lanes.get(&lane.lane);
        if !self.state.has_set(lane_set::of(lane.lane)) || old == Some(lane) {
            return;
        }
        let is_progress = match old {
            Some(old) if old.stream_name.is_some() => {
                (&old.stream_name, old.width, old.settled) == (&lane.stream_name, lane.width, lane.settled)
            }
            _ => lane.stream_name.is_none(),
        };
        if !is_progress {
            self.raise_ticket();
        }
        self.changed_lanes.insert(lane.lane);
        self.lanes.insert(lane.lane, lane.clone());
        self.pending.retired_lanes.retain(|&retired| retired != lane.lane);
    }

    /// Replaces all the lanes of a set.
    pub fn put_lane_set(&mut self, lanes: &[LaneState]) {
        let Some(last) = lanes.last() else { return };
        let all = lane_set::lanes(&self.lanes, lane_set::of(last.lane)).map(|lane| lane.lane);
        for gone in all.filter(|&lane| lane > last.lane).collect::<Vec<_>>() {
            self.lanes.remove(&gone);
            self.pending.retired_lanes.push(gone);
        }
        for lane in lanes {
            self.put_lane(lane);
        }
    }

    pub fn status(&self) -> TableStatus {
        self.state.status(&self.lanes, self.problem.clone())
    }

    /// What has changed since the last call.
    pub fn take_report(&mut self) -> TableReport {
        let (status, changed_lanes) = (self.status(), std::mem::take(&mut self.changed_lanes));
        let has_new_status = self.reported_status.replace(status.clone()).as_ref() != Some(&status);
        self.reported = self.ticket;
        TableReport {
            id: self.intent.id,
            state: std::mem::take(&mut self.has_new_state).then(|| self.state.to_json()),
            status: has_new_status.then_some(status),
            lanes: changed_lanes.iter().filter_map(|lane| self.lanes.get(lane).cloned()).collect(),
            ..std::mem::take(&mut self.pending)
        }
    }

    /// Postgres has committed the last report. False if nobody can have waited for that.
    pub fn confirm(&mut self) -> bool {
        std::mem::replace(&mut self.stored, self.reported) != self.reported
    }
}
