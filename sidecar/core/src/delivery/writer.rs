//! Deals a sequence of rows out to its lanes, has them encoded, and keeps as many lanes as it needs.
//!
//! Each `poll_` method either has its result, or returns the [`Action`] that it needs first. Call it
//! again once that is done. No row is encoded before all that the table's record then held is stored.

use std::sync::Arc;

use bq_cdc_bigquery_types::{Error, TableRef};
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::intent::Granularity;
use bq_cdc_protocol::limits::MAX_PARTITIONS;
use bq_cdc_protocol::message::{LaneState, Problem};
use bq_cdc_protocol::position::Position;
use bq_cdc_protocol::schema::Schema;
use bytes::Bytes;
use tracing::info;

use super::recovery::{self, Recovery, Scope};
use super::sender::{Answer, Sender, is_alike};
use super::streams::{Spare, Streams, Transport};
use crate::encode::{Batch, Change, Plan, Request, Stamp};
use crate::failure::{Failure, Pending, Probe};
use crate::lanes::lane_set::{self, LaneSetId};
use crate::lanes::{Admission, Autoscaler, Grant, Lane};
use crate::scheduler::{self, Memory, Share, Table, Ticket};
use crate::time::Time;

/// How much of what is waiting makes one round of requests, for the first lane and for each other.
const ROUND_BYTES: (usize, usize) = (768 << 10, 192 << 10);

pub enum Action {
    /// Wait for one of the [`Writer::connections`] to answer, or for the [`Writer::deadline`].
    Await,
    /// Wait until Postgres has stored this.
    Store(Ticket),
    /// Then [`Writer::handle_recovered`], for each even if one fails: a stream's count may be impossible
    /// to get a second time.
    Recover(Vec<Recovery>),
    /// Then [`Writer::handle_stream`], for each of so many. In between, look at the table for
    /// [`crate::objects::Objects::handle_watched`]: a stream is made by name, which may be another's by now.
    CreateStreams(TableRef, usize),
    /// Finalize these streams, which no lane has any more, once the record is stored. A failure does not matter.
    Retire(Vec<String>),
    /// Then for each, in this order: [`Writer::foresee`], a wait until what that changes is stored and
    /// [`crate::state::TableState::are_shortcuts_right`], and [`Writer::handle_encoded`], which sends the rows.
    Encode(Vec<Encoding>),
    /// Call [`Share::take_growth`], and then [`Writer::handle_growth`].
    Grow(Arc<Share>),
    /// Ask [`crate::objects::Objects::plan`], for [`Writer::handle_plan`].
    Plan(Box<Schema>, Vec<Schema>),
    /// Run [`crate::objects::Objects::reconcile`].
    Reconcile,
    /// Run [`crate::objects::Objects::renew_epoch`], if that can be done at once.
    RenewEpoch,
}

pub type Step<T> = Result<T, Pending<Action>>;

/// A machine that returns [`Action`]s, and so has a writer whenever one of them needs it.
pub trait Writes<T: Transport> {
    fn writer(&mut self) -> Option<&mut Writer<T>>;
}

/// Rows to make one request of, on any thread.
pub struct Encoding {
    lane: usize,
    plan: Arc<Plan>,
    rows: Batch,
    /// They are in BigQuery, and only need to be tallied.
    is_counted: bool,
    /// For the first row.
    growth: Option<Memory>,
}

/// With the bytes of the cells that went into the request.
pub struct Encoded(Encoding, Result<Request, FrameError>, usize);

impl Encoding {
    pub fn bytes(&self) -> usize {
        self.rows.bytes()
    }

    /// `now` is in microseconds since 2000.
    pub fn run(mut self, now: i64) -> Encoded {
        let (before, may_grow) = (self.rows.bytes(), self.is_counted || self.growth.is_some());
        let request = self.plan.encode(&mut self.rows, now, may_grow);
        let taken = before - self.rows.bytes();
        Encoded(self, request, taken)
    }
}

/// A lane, and its rows that are admitted and not yet encoded.
struct Slot<T: Transport> {
    sender: Sender<T>,
    new: Batch,
    counted: Batch,
    /// Its unsettled stream could not be finalized, so a query has to count its rows.
    needs_query: bool,
}

impl<T: Transport> Slot<T> {
    fn new(table: &Arc<Table>, streams: &Arc<Streams<T>>, state: LaneState) -> Self {
        let sender = Sender::new(table, streams, state);
        Self { sender, new: Batch::default(), counted: Batch::default(), needs_query: false }
    }

    fn state(&self) -> &LaneState {
        self.sender.lane.state()
    }

    fn rows(&mut self, is_counted: bool) -> &mut Batch {
        if is_counted { &mut self.counted } else { &mut self.new }
    }
}

pub struct Writer<T: Transport> {
    table: Arc<Table>,
    streams: Arc<Streams<T>>,
    set: LaneSetId,
    scope: Scope,
    memory: Arc<Share>,
    slots: Vec<Slot<T>>,
    /// The furthest row that has come by.
    last: Option<Position>,
    /// For the rows that are pushed, and for the requests in flight.
    plan: Option<Arc<Plan>>,
    plan_in_flight: Option<Arc<Plan>>,
    submitted: u64,
    submitted_at: Time,
    autoscaler: Autoscaler,
    grant: Grant,
    /// The number of lanes to have once all is acknowledged.
    resizing: Option<u16>,
    is_recovered: bool,
    /// The rows that are pushed have their streams, and wait for this at most.
    claimed: Option<Option<Ticket>>,
    /// A lane whose next row grows far past its cells, and the memory for that once it is there.
    outgrown: Option<usize>,
    growth: Option<Memory>,
}

impl<T: Transport> Writes<T> for Writer<T> {
    fn writer(&mut self) -> Option<&mut Writer<T>> {
        Some(self)
    }
}

impl<T: Transport> Writer<T> {
    /// Takes up a lane set from the table's record. It takes rows once [`Self::poll_recover`] is done.
    pub fn new(
        table: &Arc<Table>,
        streams: &Arc<Streams<T>>,
        set: LaneSetId,
        scope: Scope,
        now: Time,
    ) -> Result<Self, Failure> {
        let mut lanes: Vec<_> = table.read(|_, lanes| lane_set::lanes(lanes, set).cloned().collect());
        let mut grant = streams.allowance.restore(lanes.len() as u16);
        if lanes.is_empty() {
            let wanted = if scope.is_copy() { *streams.copy_lanes.lock() } else { 1 };
            lanes = lane_set::resize(set, &[], None, grant.resize(wanted, now));
            table.put_lane_set(&lanes);
        } else if !lane_set::is_whole(&lanes) {
            let hint = "Remove the table with force => true, and add it again for a new copy.";
            return Err(Problem::new("some of the table's rows of bq_cdc.lanes are missing", hint).into());
        }
        Ok(Self {
            table: Arc::clone(table),
            streams: Arc::clone(streams),
            set,
            scope,
            memory: Arc::clone(if scope.is_copy() { &table.copy_memory } else { &table.changes_memory }),
            autoscaler: Autoscaler::new(lanes.len() as u16, now),
            slots: lanes.into_iter().map(|lane| Slot::new(table, streams, lane)).collect(),
            last: None,
            plan: None,
            plan_in_flight: None,
            submitted: 0,
            submitted_at: now,
            grant,
            resizing: None,
            is_recovered: false,
            claimed: None,
            outgrown: None,
            growth: None,
        })
    }

    /// Closes the streams that may hold more than the record says, and accounts for the excess.
    pub fn poll_recover(&mut self) -> Step<()> {
        if self.is_recovered {
            return Ok(());
        }
        let needed = |(index, slot): (usize, &Slot<T>)| {
            let stream = slot.sender.lane.unsettled_stream()?.to_owned();
            let query = slot.needs_query.then(|| self.scope.count(&self.table.public_table(), slot.state()));
            Some(Recovery { lane: index, stream, query })
        };
        let recoveries: Vec<_> = self.slots.iter().enumerate().filter_map(needed).collect();
        self.is_recovered = recoveries.is_empty();
        if self.is_recovered { Ok(()) } else { Err(Pending::Action(Action::Recover(recoveries))) }
    }

    pub fn handle_recovered(&mut self, recovery: &Recovery, rows: Result<u64, Error>) -> Result<(), Failure> {
        let slot = &mut self.slots[recovery.lane];
        slot.needs_query = !recovery::apply(&self.table, &mut slot.sender.lane, recovery, rows)?;
        Ok(())
    }

    /// Takes a row, unless its lane has had it. `cells` is a part of `frame`.
    #[inline]
    pub fn push(&mut self, stamp: Stamp, frame: &Bytes, cells: &[u8]) {
        let before = self.last;
        self.last = before.max(Some(stamp.position));
        let index = lane_set::lane_of(stamp.position, self.slots.len());
        let slot = &mut self.slots[index];
        match slot.sender.lane.admit(stamp.position) {
            Admission::New => slot.new.push(stamp, frame, cells),
            Admission::Counted => slot.counted.push(stamp, frame, cells),
            Admission::Known if self.last != before && self.must_repeat(stamp.change) => {
                // The same delete, which is not tallied again.
                self.slots[index].new.push(Stamp { change: Change::UpdateDelete, ..stamp }, frame, cells);
            }
            Admission::Known => {}
        }
    }

    /// Whether a row is sent again although its lane has had it. BigQuery remembers a mirror's delete for only two
    /// days, and after that an earlier upsert which another lane has yet to send would bring the row back.
    fn must_repeat(&self, change: Change) -> bool {
        matches!(change, Change::Delete | Change::UpdateDelete)
            && self.table.is_mirror()
            && self.slots.len() > 1
    }

    /// Forgets the rows that were pushed. Only a mirror may, having no offsets to keep.
    pub(super) fn discard(&mut self) {
        for slot in &mut self.slots {
            slot.new = Batch::default();
        }
    }

    pub fn handle_plan(&mut self, plan: Arc<Plan>) {
        self.plan = Some(
            self.scope.anchor().map_or_else(|| Arc::clone(&plan), |anchor| plan.anchored(anchor).into()),
        );
    }

    pub fn plan(&self) -> Option<&Arc<Plan>> {
        self.plan.as_ref()
    }

    pub fn has_plan(&self) -> bool {
        self.plan.is_some()
    }

    /// The rows that come next have another schema, or go to another table.
    pub fn forget_plan(&mut self) {
        self.plan = None;
    }

    /// How many rows BigQuery is known to have from this set.
    pub fn row_count(&self) -> u64 {
        self.slots.iter().map(|slot| slot.state().row_count + slot.state().skip).sum()
    }

    pub fn has_rows(&self) -> bool {
        self.slots.iter().any(|slot| !slot.new.is_empty() || !slot.counted.is_empty())
    }

    /// How many bytes of rows are worth sending together.
    pub fn round_bytes(&self) -> usize {
        ROUND_BYTES.0 + ROUND_BYTES.1 * (self.slots.len() - 1)
    }

    /// How many requests have been sent.
    pub fn submitted(&self) -> u64 {
        self.submitted
    }

    /// How many of the first requests are all acknowledged.
    pub fn acknowledged(&self) -> u64 {
        self.slots.iter().filter_map(|slot| slot.sender.oldest()).min().unwrap_or(self.submitted)
    }

    pub fn is_busy(&self) -> bool {
        self.slots.iter().any(|slot| slot.sender.oldest().is_some())
    }

    pub fn has_room(&self) -> bool {
        // A set that takes turns, or whose requests have grown past the budget, has one in flight at a time.
        let is_rationed = || self.grant.is_short() || self.memory.is_overdrawn();
        self.slots.iter().all(|slot| slot.sender.has_room()) && !(self.is_busy() && is_rationed())
    }

    /// Sends the rows that were pushed, which need a plan. It waits for room, and not for answers,
    /// unless the descriptor or the number of lanes changes.
    pub fn poll_send(&mut self, now: Time) -> Step<()> {
        let Some(plan) = self.plan.clone().filter(|_| self.has_rows()) else {
            self.claimed = None;
            self.poll_resize(now)?;
            return self.poll_retire(now);
        };
        if self.claimed.is_none() {
            self.check_upper_bound()?;
            self.encode(&plan, true)?;
            if self.plan_in_flight.as_ref().is_some_and(|old| !is_alike(old, &plan)) {
                self.poll_drain()?;
            }
            let waiting = self.slots.iter_mut().filter(|slot| !slot.new.is_empty());
            let lacking = waiting.map(|slot| slot.sender.claim(now)).filter(|has_stream| !has_stream).count();
            if lacking > 0 {
                return Err(Pending::Action(Action::CreateStreams(plan.table.clone(), lacking)));
            }
            (self.claimed, self.plan_in_flight) = (Some(self.table.unstored()), Some(Arc::clone(&plan)));
        }
        match self.claimed.flatten() {
            Some(ticket) if !self.table.is_stored(ticket) => Err(Pending::Action(Action::Store(ticket))),
            _ if !self.has_room() => Err(Pending::Action(Action::Await)),
            _ => self.encode(&plan, false),
        }
    }

    fn encode(&mut self, plan: &Arc<Plan>, is_counted: bool) -> Step<()> {
        if self.outgrown.is_some() && self.growth.is_none() {
            // Its own requests may hold the memory that it is about to wait for.
            self.poll_drain()?;
            return Err(Pending::Action(Action::Grow(Arc::clone(&self.memory))));
        }
        let (only, mut growth) = (self.outgrown.take(), self.growth.take());
        let take = |(lane, slot): (usize, &mut Slot<T>)| {
            let rows = Some(slot.rows(is_counted));
            let rows =
                std::mem::take(rows.filter(|rows| !rows.is_empty() && only.is_none_or(|only| only == lane))?);
            Some(Encoding { lane, plan: Arc::clone(plan), rows, is_counted, growth: growth.take() })
        };
        let most = if self.grant.is_short() || self.memory.is_overdrawn() { 1 } else { self.slots.len() };
        let encodings: Vec<_> = self.slots.iter_mut().enumerate().filter_map(take).take(most).collect();
        if self.grant.is_short() && !is_counted && !encodings.is_empty() {
            self.slots.iter_mut().for_each(|slot| slot.sender.hang_up());
        }
        if encodings.is_empty() { Ok(()) } else { Err(Pending::Action(Action::Encode(encodings))) }
    }

    pub fn handle_growth(&mut self, memory: Memory) {
        self.growth = Some(memory);
    }

    /// Notes what the rows mean for a history's queries. True if that has changed the state.
    pub fn foresee(&self, Encoded(_, request, _): &Encoded) -> bool {
        let lack = request.as_ref().ok().and_then(|request| request.tally.lacks_values_until());
        lack.filter(|_| !self.table.is_mirror()).is_some_and(|(commit, time)| {
            self.table.edit_and_compare(|state| state.note_lacking_values(commit, time)).1
        })
    }

    pub fn handle_encoded(
        &mut self,
        Encoded(encoding, request, taken): Encoded,
        now: Time,
    ) -> Result<(), Failure> {
        let (slot, request) = (&mut self.slots[encoding.lane], request?);
        *slot.rows(encoding.is_counted) = encoding.rows;
        if encoding.is_counted {
            self.table.put_lane(slot.state(), request.tally);
            return Ok(());
        }
        self.outgrown = request.is_outgrown.then_some(encoding.lane).or(self.outgrown);
        if request.count > 0 {
            request.hours.map_or(Ok(()), |hours| admit_hours(&self.table, hours))?;
            // Escapes and long numbers can make a row many times what it was admitted as.
            let growth = request.rows.len().checked_sub(scheduler::cost(2 * taken, request.count as usize));
            let memory = match encoding.growth {
                Some(memory) => Some(memory.shrunk_to(request.rows.len())),
                None => growth.map(|bytes| self.memory.charge(bytes)),
            };
            slot.sender.submit(&encoding.plan, request, (self.submitted, memory), now);
            (self.submitted, self.submitted_at) = (self.submitted + 1, now);
            self.observe(0, now);
        }
        Ok(())
    }

    pub fn handle_stream(
        &mut self,
        table: &TableRef,
        name: Result<String, Error>,
        now: Time,
    ) -> Result<(), Failure> {
        let probe = || Some(Box::new(Probe { table: table.clone(), append: None }));
        let name = name.map_err(|error| Failure { probe: probe(), ..error.into() })?;
        self.streams.allowance.note_stream(now);
        self.streams.put(Spare { stream: Some((name, 0)), line: None }, now);
        Ok(())
    }

    /// What was sent before the server last started was committed before then. So a count that reaches
    /// later commits, before any of those was sent, is of rows that this server never had.
    fn check_upper_bound(&self) -> Result<(), Failure> {
        let (table, booted) = (&self.table, self.table.server().booted);
        let is_past =
            |position: Option<Position>| position.is_some_and(|position| position.major >= booted.0);
        if self.scope.is_copy()
            || table.is_mirror()
            || !is_past(self.last)
            || table.state(|state| state.sent_since == booted)
        {
            return Ok(());
        }
        let is_foreign = |slot: &Slot<T>| {
            slot.state().skip > 0 || !slot.counted.is_empty() && is_past(slot.state().watermark)
        };
        if self.slots.iter().any(is_foreign) {
            return Err(table.report_fork());
        }
        table.edit(|state| state.sent_since = booted);
        Ok(())
    }

    fn observe(&mut self, acknowledged: usize, now: Time) {
        let in_flight = self.slots.iter().map(|slot| slot.sender.in_flight()).sum();
        self.autoscaler.observe(in_flight, acknowledged, now);
    }

    /// When [`Self::poll_send`] wants to be called, if no rows come before.
    pub fn wakes_at(&self) -> Option<Time> {
        let is_wide = self.slots.len() > usize::from(self.streams.allowance.least());
        is_wide.then(|| self.autoscaler.narrows_at()).into_iter().chain(self.retires_at()).min()
    }

    fn retires_at(&self) -> Option<Time> {
        let has_streams = self.slots.iter().any(|slot| slot.state().stream_name.is_some());
        (has_streams && !self.is_busy()).then(|| self.submitted_at + self.streams.transport.max_idle())
    }

    /// Gives up idle streams. Once one has expired, Google does not say how an append or a finalization fails.
    fn poll_retire(&mut self, now: Time) -> Step<()> {
        if self.has_rows() || self.retires_at().is_none_or(|at| at > now) {
            return Ok(());
        }
        let streams =
            self.slots.iter_mut().filter_map(|slot| Some(slot.sender.release().stream?.0)).collect();
        self.table.put_lane_set(&self.slots.iter().map(|slot| slot.state().clone()).collect::<Vec<_>>());
        Err(Pending::Action(Action::Retire(streams)))
    }

    /// Changes the number of lanes if the load calls for it and the set is at a resize point.
    fn poll_resize(&mut self, now: Time) -> Step<()> {
        let present = self.slots.len() as u16;
        if self.resizing.is_none() {
            let wanted = self.autoscaler.wanted(now);
            if !self.has_rows() && lane_set::is_resize_point(self.slots.iter().map(Slot::state), self.last) {
                self.resizing = Some(self.grant.resize(wanted, now)).filter(|&count| count != present);
            }
        }
        let Some(count) = self.resizing else { return Ok(()) };
        self.poll_drain()?;
        let old: Vec<_> = self.slots.iter().map(|slot| slot.state().clone()).collect();
        let lanes = lane_set::resize(self.set, &old, self.last, count);
        self.table.put_lane_set(&lanes);
        for mut slot in self.slots.drain(usize::from(count.min(present))..) {
            self.streams.put(slot.sender.release(), now);
        }
        for (index, lane) in lanes.into_iter().enumerate() {
            match self.slots.get_mut(index) {
                Some(slot) => slot.sender.lane = Lane::new(lane),
                None => self.slots.push(Slot::new(&self.table, &self.streams, lane)),
            }
        }
        (self.autoscaler, self.resizing) = (Autoscaler::new(count, now), None);
        if self.scope.is_copy() {
            *self.streams.copy_lanes.lock() = count;
        } else if count < present {
            self.streams.hang_up();
        }
        info!("{} on {count} lanes", if self.scope.is_copy() { "copying" } else { "streaming" });
        Ok(())
    }

    /// The connections on which an answer is due, with their lanes.
    pub fn connections(&mut self) -> impl Iterator<Item = (usize, &mut T::Connection)> {
        self.slots.iter_mut().enumerate().filter_map(|(lane, slot)| Some((lane, slot.sender.awaited()?)))
    }

    /// When to call [`Self::handle_timeout`], if no answer is waiting by then. `None` unless it is busy.
    pub fn deadline(&self) -> Option<Time> {
        self.slots.iter().filter_map(|slot| slot.sender.deadline()).min()
    }

    pub fn handle_answer(&mut self, lane: usize, answer: Answer, now: Time) -> Result<(), Failure> {
        let acknowledged = self.slots[lane].sender.handle_answer(answer, now)?;
        self.observe(acknowledged, now);
        Ok(())
    }

    pub fn handle_timeout(&mut self, now: Time) -> Result<(), Failure> {
        self.slots.iter_mut().try_for_each(|slot| slot.sender.handle_timeout(now))
    }

    /// Waits until everything sent is acknowledged.
    pub fn poll_drain(&self) -> Step<()> {
        if self.is_busy() { Err(Pending::Action(Action::Await)) } else { Ok(()) }
    }

    /// Stops cleanly, so that the next writer can go on with the same streams: that of this set,
    /// or of another if this one is `done`.
    pub fn poll_finish(&mut self, done: bool, now: Time) -> Step<()> {
        self.poll_drain()?;
        let mut spares = Vec::new();
        for Slot { sender, .. } in &mut self.slots {
            sender.lane.settle(done);
            spares.extend(done.then(|| sender.release()));
        }
        self.table.put_lane_set(&self.slots.iter().map(|slot| slot.state().clone()).collect::<Vec<_>>());
        // Only now, so that no stored state has two lanes on one stream.
        for spare in spares {
            self.streams.put(spare, now);
        }
        Ok(())
    }
}

/// Sends no row that could take an hourly mirror past BigQuery's limit. A new copy leaves out the hours that have no
/// rows any more, and is by day if that is not enough.
fn admit_hours(table: &Table, (first, last): (i64, i64)) -> Result<(), Failure> {
    let is_hourly = table.placement().partition.is_some_and(|by| by.granularity == Granularity::Hour);
    let known = table.state(|state| state.physical.as_ref()?.hours);
    let hours = known.map_or((first, last), |known| (known.0.min(first), known.1.max(last)));
    if !is_hourly || known == Some(hours) {
        return Ok(());
    }
    // NULL takes a partition too.
    if hours.1 - hours.0 + 2 <= MAX_PARTITIONS as i64 {
        table.note_progress(|state| {
            state.physical.iter_mut().for_each(|physical| physical.hours = Some(hours))
        });
        return Ok(());
    }
    if table.state(|state| !state.is_whole() && state.sound_run().is_some()) {
        table.coarsen();
    }
    table.recopy("Its rows span more hours than BigQuery allows partitions.");
    Err(Problem::new("its rows span more hours than BigQuery allows partitions", "It is copied again.")
        .into())
}
