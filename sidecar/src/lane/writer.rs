//! Deals a track's rows out to its lanes, has them encoded, and keeps the track as wide as it needs to be.

use std::sync::Arc;

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::{LaneState, Problem, WriteMode};
use bq_cdc_protocol::position::Position;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;
use tracing::info;

use super::gauge::Gauge;
use super::offsets::{Admission, Lane};
use super::recovery::{self, Scope};
use super::sender::{Sender, is_alike};
use super::track;
use crate::encode::{Batch, Encoders, Plan, Request, Stamp, Tally};
use crate::failure::Failure;
use crate::table::Table;

/// How much of what is waiting makes one round of requests, for the first lane and for each other.
const ROUND_BYTES: (usize, usize) = (768 << 10, 192 << 10);

/// A lane, and its rows that are admitted and not yet encoded.
struct Slot {
    sender: Sender,
    new: Batch,
    /// These are in BigQuery, and only need to be tallied.
    counted: Batch,
}

pub struct Writer {
    table: Arc<Table>,
    track: i64,
    is_copy: bool,
    slots: Vec<Slot>,
    /// The furthest row that has come by.
    last: Option<Position>,
    /// Of the requests in flight.
    plan: Option<Arc<Plan>>,
    submitted: u64,
    gauge: Gauge,
    extra_lanes: Option<OwnedSemaphorePermit>,
}

impl Slot {
    fn new(table: &Arc<Table>, state: LaneState) -> Self {
        Self {
            sender: Sender::new(table, Lane::new(state)),
            new: Batch::default(),
            counted: Batch::default(),
        }
    }

    fn state(&self) -> &LaneState {
        self.sender.lane.state()
    }
}

/// The next request of the batch, which keeps the rest of its rows.
async fn encode(encoders: &Encoders, plan: &Arc<Plan>, batch: &mut Batch) -> Result<Request, FrameError> {
    /// Handing less to another thread would cost more than encoding it.
    const INLINE_BYTES: usize = 32 << 10;
    if batch.bytes() < INLINE_BYTES {
        return plan.encode(batch);
    }
    let (plan, mut rows) = (Arc::clone(plan), std::mem::take(batch));
    let request;
    (request, *batch) = encoders.run(move || (plan.encode(&mut rows), rows)).await;
    request
}

impl Writer {
    /// Takes up a track from the journal.
    pub async fn open(table: &Arc<Table>, track: i64, scope: Scope) -> Result<Self, Failure> {
        let mut lanes: Vec<_> = table.journal.read(|_, lanes| track::lanes(lanes, track).cloned().collect());
        let (is_copy, mut extra_lanes) = (matches!(scope, Scope::Copy { .. }), None);
        if lanes.is_empty() {
            let width;
            (width, extra_lanes) =
                table.services().lanes.grant(1, if is_copy { *table.streams.copy_width.lock() } else { 1 });
            lanes = track::recut(track, &[], None, width);
            table.journal.put_track(&lanes);
        } else if !track::is_whole(&lanes) {
            let hint = "Remove the table and add it again for a new copy.";
            return Err(Problem::new("some of the table's rows of bq_cdc.lanes are missing", hint).into());
        }
        let gauge = Gauge::new(lanes.len() as u16, Instant::now());
        let mut slots: Vec<_> = lanes.into_iter().map(|lane| Slot::new(table, lane)).collect();
        // To the end even if one fails: a stream's count may be impossible to get a second time.
        let recoveries = slots.iter_mut().map(|slot| recovery::recover(table, &mut slot.sender.lane, scope));
        join_all(recoveries).await.into_iter().collect::<Result<(), _>>()?;
        let table = Arc::clone(table);
        Ok(Self { table, track, is_copy, slots, last: None, plan: None, submitted: 0, gauge, extra_lanes })
    }

    /// Takes a row, unless its lane has had it. `cells` is a part of `frame`.
    #[inline]
    pub fn push(&mut self, stamp: Stamp, frame: &Bytes, cells: &[u8]) {
        self.last = self.last.max(Some(stamp.position));
        let index = track::lane_of(stamp.position, self.slots.len());
        let slot = &mut self.slots[index];
        match slot.sender.lane.admit(stamp.position) {
            Admission::New => slot.new.push(stamp, frame, cells),
            Admission::Counted => slot.counted.push(stamp, frame, cells),
            Admission::Known => {}
        }
    }

    /// Forgets the rows that were pushed. Only a mirror may, having no offsets to keep.
    pub fn discard(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.new = Batch::default());
    }

    /// Whether rows can overtake each other.
    pub fn is_wide(&self) -> bool {
        self.slots.len() > 1
    }

    pub fn has_rows(&self) -> bool {
        self.slots.iter().any(|slot| !slot.new.is_empty() || !slot.counted.is_empty())
    }

    /// How many bytes of rows are worth sending together.
    pub fn round_bytes(&self) -> usize {
        ROUND_BYTES.0 + ROUND_BYTES.1 * (self.slots.len() - 1)
    }

    /// How many requests have been sent, and how many of the first of them are all acknowledged.
    pub fn counts(&self) -> (u64, u64) {
        let oldest = self.slots.iter().filter_map(|slot| slot.sender.oldest()).min();
        (self.submitted, oldest.unwrap_or(self.submitted))
    }

    pub fn is_busy(&self) -> bool {
        self.slots.iter().any(|slot| slot.sender.oldest().is_some())
    }

    pub fn has_room(&self) -> bool {
        self.slots.iter().all(|slot| slot.sender.has_room())
    }

    fn observe(&mut self, acknowledged: usize) {
        let in_flight = self.slots.iter().map(|slot| slot.sender.in_flight()).sum();
        self.gauge.observe(in_flight, acknowledged, Instant::now());
    }

    /// Sends the rows that were pushed, which have the plan's schema. Waits for room, not for answers,
    /// unless the descriptor or the width changes.
    pub async fn send(&mut self, plan: &Arc<Plan>) -> Result<(), Failure> {
        let must_flush = self.pass_ceiling()?;
        self.tally_counted(plan).await?;
        if self.plan.as_ref().is_some_and(|old| !is_alike(old, plan)) {
            self.drain().await?;
        }
        self.plan = Some(Arc::clone(plan));
        let claims = self.waiting().map(|slot| slot.sender.claim(&plan.table));
        let claims = join_all(claims).await.into_iter().collect::<Result<Vec<_>, _>>()?;
        if must_flush || claims.contains(&true) {
            self.table.journal.flush().await;
        }
        let table = Arc::clone(&self.table);
        while self.has_rows() {
            while !self.has_room() {
                self.step().await?;
            }
            let encoders = &table.services().encoders;
            let encoded = self
                .slots
                .iter_mut()
                .filter(|slot| !slot.new.is_empty())
                .map(async |slot| (encode(encoders, plan, &mut slot.new).await, &mut slot.sender));
            for (request, sender) in join_all(encoded).await {
                sender.submit(plan, request?, self.submitted);
                self.submitted += 1;
            }
            self.observe(0);
        }
        self.adapt().await
    }

    fn waiting(&mut self) -> impl Iterator<Item = &mut Slot> {
        self.slots.iter_mut().filter(|slot| !slot.new.is_empty())
    }

    /// A count that reaches commits made since the server started is of rows that this server never
    /// had. True if the journal must be flushed before such commits are sent.
    fn pass_ceiling(&self) -> Result<bool, Failure> {
        if self.is_copy || self.table.choices.mode == WriteMode::CurrentState {
            return Ok(false);
        }
        let ceiling = self.table.ceiling();
        let is_past =
            |position: Option<Position>| position.is_some_and(|position| position.major >= ceiling.0);
        let is_foreign = |slot: &Slot| {
            slot.state().skip > 0 || !slot.counted.is_empty() && is_past(slot.state().watermark)
        };
        if !is_past(self.last) {
            return Ok(false);
        } else if self.slots.iter().any(is_foreign) {
            return Err(self.table.report_fork());
        }
        self.table.lift_ceiling();
        Ok(true)
    }

    async fn tally_counted(&mut self, plan: &Arc<Plan>) -> Result<(), Failure> {
        for slot in self.slots.iter_mut().filter(|slot| !slot.counted.is_empty()) {
            let mut tally = Tally::default();
            while !slot.counted.is_empty() {
                tally.merge(encode(&self.table.services().encoders, plan, &mut slot.counted).await?.tally);
            }
            self.table.journal.put_lane(slot.state(), tally);
        }
        Ok(())
    }

    /// When [`Writer::adapt`] wants to be called, if no rows come before.
    pub fn adapts_at(&self) -> Option<Instant> {
        (self.slots.len() > usize::from(*self.table.services().lanes.widths.start()))
            .then(|| self.gauge.narrows_at())
    }

    /// Changes the number of lanes if the load calls for it and the track is at a cut.
    pub async fn adapt(&mut self) -> Result<(), Failure> {
        let (table, now) = (Arc::clone(&self.table), self.slots.len() as u16);
        let (allowance, wanted) = (&table.services().lanes, self.gauge.wanted(Instant::now()));
        if wanted == now && allowance.widths.contains(&now)
            || self.has_rows()
            || !track::is_cut(self.slots.iter().map(Slot::state), self.last)
        {
            return Ok(());
        }
        let (width, extra_lanes) = allowance.grant(now, wanted);
        if width == now {
            return Ok(());
        }
        self.drain().await?;
        let old: Vec<_> = self.slots.iter().map(|slot| slot.state().clone()).collect();
        let lanes = track::recut(self.track, &old, self.last, width);
        table.journal.put_track(&lanes);
        for mut slot in self.slots.drain(usize::from(width.min(now))..) {
            table.streams.put(slot.sender.release());
        }
        for (index, lane) in lanes.into_iter().enumerate() {
            match self.slots.get_mut(index) {
                Some(slot) => slot.sender.lane = Lane::new(lane),
                None => self.slots.push(Slot::new(&table, lane)),
            }
        }
        (self.gauge, self.extra_lanes) = (Gauge::new(width, Instant::now()), extra_lanes);
        match self.is_copy {
            true => *table.streams.copy_width.lock() = width,
            false if width < now => table.streams.hang_up(),
            false => {}
        }
        info!("{} on {width} lanes", if self.is_copy { "copying" } else { "streaming" });
        if table.choices.mode == WriteMode::AppendOnly {
            table.journal.flush().await;
        }
        Ok(())
    }

    /// Waits for one answer, or for the time to send again. Cancel-safe. Call it only while busy.
    pub async fn step(&mut self) -> Result<(), Failure> {
        let senders = self.slots.iter_mut().map(|slot| &mut slot.sender);
        let mut busy = senders.filter(|sender| sender.oldest().is_some());
        let stepped = match (busy.next(), busy.next()) {
            (Some(only), None) => Some(only.step().await),
            (one, other) => {
                let steps = one.into_iter().chain(other).chain(busy).map(Sender::step);
                steps.collect::<FuturesUnordered<_>>().next().await
            }
        };
        self.observe(stepped.transpose()?.unwrap_or_default());
        Ok(())
    }

    /// Waits until everything sent is acknowledged.
    pub async fn drain(&mut self) -> Result<(), Failure> {
        while self.is_busy() {
            self.step().await?;
        }
        Ok(())
    }

    /// Stops cleanly, so that the next writer can go on with the same streams: that of this track,
    /// or of another if this one is `done`.
    pub async fn finish(mut self, done: bool) -> Result<(), Failure> {
        self.drain().await?;
        let mut spares = Vec::new();
        for Slot { sender, .. } in &mut self.slots {
            sender.lane.settle(done);
            spares.extend(done.then(|| sender.release()));
        }
        self.table.journal.put_track(&self.slots.iter().map(|slot| slot.state().clone()).collect::<Vec<_>>());
        // Only now, so that no stored state has two lanes on one stream.
        spares.into_iter().for_each(|spare| self.table.streams.put(spare));
        Ok(())
    }
}
