//! When a table works, and when it waits.
//!
//! It works in *attempts*. Each starts from the table's record and from what BigQuery has, and any
//! failure ends it: the table drops its rows, holds the slot where it stopped, and says why.
//!
//! ```text
//!            ┌──────── new orders ────────┐
//!            ▼                            │
//! Paused ◄─► Waiting ── time is up ──► Preparing ── prepared ──► Working
//!            ▲                            │ failed                  │ failed, paused or draining
//!            └────────────────────────────┴─────────────────────────┘
//! ```
//!
//! Say that BigQuery denies an append of `orders`.
//!
//! 1. The attempt ends, and its feed with it. The slot stays before the first change that was not acknowledged.
//! 2. After 200 ms the table prepares again, which repeats that one append as a *probe*. It is denied too.
//! 3. The delays double. Other tables go on, and nothing is decoded twice.
//! 4. Someone grants the right, and the probe succeeds. The table takes a new feed, and a replayer brings what it has missed.
//!
//! Should the slot pass its limit before that, the table is *evicted*: it records a gap, and is copied again.

use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use crate::failure::{Failure, Probe};
use crate::scheduler::{Feed, Orders, Table};
use crate::state::TableState;
use crate::time::{Backoff, Time};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(15));
/// An attempt that lasted this long had got over the failure before it.
const STEADY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Paused,
    Waiting { until: Time },
    Preparing,
    Working { since: Time },
}

/// What to do until [`Delivery::is_interrupted`], or until it is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// For ever, if no time is given.
    Wait(Option<Time>),
    /// Inspect the objects, run the [`Delivery::probe`] and recover the lanes.
    Prepare {
        is_first: bool,
    },
    End,
}

pub struct Delivery {
    table: Arc<Table>,
    state: State,
    /// As they were when the state was entered.
    orders: Orders,
    /// The one that the table started with, until its first attempt.
    feed: Option<Feed>,
    probe: Option<Box<Probe>>,
    backoff: Backoff,
    is_first: bool,
}

impl Delivery {
    pub fn new(table: &Arc<Table>, feed: Option<Feed>, now: Time) -> Self {
        Self {
            table: Arc::clone(table),
            state: State::Waiting { until: now },
            orders: table.orders(),
            feed,
            probe: None,
            backoff: RETRIES,
            is_first: true,
        }
    }

    pub fn poll(&mut self, now: Time) -> Next {
        let (is_interrupted, is_first) = (self.is_interrupted(), std::mem::take(&mut self.is_first));
        self.orders = self.table.orders();
        if self.orders.draining {
            return Next::End;
        } else if self.orders.paused {
            self.feed = None;
        }
        if self.feed.is_none() {
            self.stand_aside();
        }
        match self.state {
            _ if self.orders.paused => {
                self.state = State::Paused;
                Next::Wait(None)
            }
            State::Waiting { until } if now < until && !is_interrupted => Next::Wait(Some(until)),
            _ => {
                self.table.forget_unblocked();
                self.state = State::Preparing;
                Next::Prepare { is_first }
            }
        }
    }

    /// Whether something has happened that changes what the table should do next.
    pub fn is_interrupted(&self) -> bool {
        self.table.orders() != self.orders
            || self.feed.is_none() && self.table.must_be_evicted()
            || matches!(self.state, State::Waiting { .. }) && self.table.is_unblocked()
    }

    /// A table without a feed holds the slot, unless it has nothing to go on from or is evicted.
    fn stand_aside(&self) {
        if self.table.must_be_evicted() {
            self.table.edit(TableState::end_run);
            let limits = "bq_cdc.max_retained_wal or bq_cdc.max_catalog_xmin_age";
            self.table.log("gap", format!("It held the slot back by more than {limits} allows."));
        }
        self.table.release_slot();
    }

    /// The write that failed, if it was to the table that rows still go to.
    pub fn probe(&self) -> Option<&Probe> {
        let physical = self.table.state(|state| state.sound_run().and(state.physical.clone()))?;
        self.probe.as_deref().filter(|probe| probe.table.table == physical.name)
    }

    /// The orders that the attempt was prepared for.
    pub fn orders(&self) -> Orders {
        self.orders
    }

    /// The table can be written. It works until the feed ends, which is how a pause and a shutdown arrive.
    pub fn handle_prepared(&mut self, now: Time) -> Feed {
        (self.state, self.probe) = (State::Working { since: now }, None);
        self.table.set_problem(None);
        self.feed.take().unwrap_or_else(|| self.table.attach())
    }

    /// The attempt is over, and its feed has been dropped.
    pub fn handle_ended(&mut self, outcome: Result<(), Failure>, now: Time) {
        if matches!(self.state, State::Working { since } if now.since(since) > STEADY) {
            self.backoff.reset();
        }
        (self.feed, self.orders, self.state) = (None, self.table.orders(), State::Waiting { until: now });
        let Err(Failure { problem, probe, .. }) = outcome else { return };
        // Each try at a blocking commit takes a replay.
        let delay = self.backoff.delay() * if self.table.blocking_commit().is_some() { 4 } else { 1 };
        warn!(error = problem.message.as_str(), "trying again in {delay:.1?}");
        self.table.set_problem(Some(problem));
        (self.probe, self.state) = (probe.or(self.probe.take()), State::Waiting { until: now + delay });
    }
}
