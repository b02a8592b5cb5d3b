//! The scheduler's side of the conversations with a database's decoder and its replayer.

use std::time::Duration;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::{Replay, Segment};
use bq_cdc_protocol::position::Lsn;
use bytes::Bytes;
use tracing::info;

use super::database::Scheduler;
use super::slot::Stream;
use super::wait::until;

/// How far a stream has fallen behind by waiting for memory. Many short waits delay the other tables as one long
/// wait does, so they add up until the stream has time to spare.
pub struct Delay {
    stream: Stream,
    waited: Duration,
    /// How long it has waited for the segment at hand.
    for_segment: Duration,
}

impl Delay {
    pub fn new(stream: Stream) -> Self {
        Self { stream, waited: Duration::ZERO, for_segment: Duration::ZERO }
    }

    /// The tables of a replay are behind anyway, and a new one is costly.
    fn limit(&self) -> Duration {
        match self.stream {
            Stream::Decoder => Duration::from_millis(250),
            Stream::Replayer => Duration::from_secs(5),
        }
    }

    /// How much longer the stream may wait.
    pub fn left(&self) -> Duration {
        self.limit().saturating_sub(self.waited)
    }

    /// The stream had nothing to say for this long.
    pub fn handle_idle(&mut self, time: Duration) {
        self.waited = self.waited.saturating_sub(time);
    }
}

impl Scheduler {
    /// Every table has all its commits before this position.
    pub fn delivered(&self) -> Lsn {
        self.router.routes.lock().slot.delivered()
    }

    /// See [`bq_cdc_protocol::message::FromDecoder::Following`]. Only the decoder's counts.
    pub fn handle_following(&self, stream: Stream, tables: Vec<TableId>, departed: Vec<TableId>) {
        if stream == Stream::Decoder {
            self.router.change(|routes| routes.follow(tables, departed));
        }
    }

    /// The lock that stopped this table has ended, so a replay is worth trying now.
    pub fn handle_unblocked(&self, id: TableId) {
        if let Some(table) = self.table(id) {
            table.signal(|record| record.is_unblocked = true);
        }
    }

    /// False if there is no memory for the segment. Then wait for some, for [`Delay::left`] at most, call
    /// [`Self::handle_waited`], and offer it again.
    pub fn offer_segment(
        &self,
        delay: &mut Delay,
        segment: &Segment,
        entries: impl FnOnce() -> Bytes,
    ) -> Result<bool, FrameError> {
        let is_taken = self.router.routes.lock().offer(delay.stream, segment, entries)?;
        if is_taken {
            delay.for_segment = Duration::ZERO;
        }
        Ok(is_taken)
    }

    pub fn handle_waited(&self, delay: &mut Delay, segment: &Segment, time: Duration) {
        (delay.waited, delay.for_segment) = (delay.waited + time, delay.for_segment + time);
        if !delay.left().is_zero() {
            return;
        }
        delay.waited = Duration::ZERO;
        let (budget, is_stuck) = (&self.router.shared.budget, delay.for_segment >= delay.limit());
        let shed = self.router.change(|routes| routes.shed(delay.stream, segment, budget, is_stuck));
        if let Some(table) = shed.and_then(|id| self.table(id)) {
            info!(table = table.choices.bq_name.as_str(), "it holds up the others, and catches up by itself");
        }
    }

    /// The segments of every commit before this position have been handed in.
    pub fn handle_decoded(&self, stream: Stream, decoded: Lsn) {
        self.router.change(|routes| routes.advance(stream, decoded));
    }

    /// What a replayer that has just connected is to send. `None` if it is not needed.
    pub fn begin_replay(&self) -> Option<Replay> {
        self.router.change(|routes| routes.slot.begin_replay())
    }

    pub fn is_replay_over(&self) -> bool {
        self.router.routes.lock().slot.is_replay_over()
    }

    pub async fn until_replay_is_over(&self) {
        until(&self.router.progress, || self.is_replay_over().then_some(())).await;
    }

    pub fn handle_disconnected(&self, stream: Stream) {
        self.router.change(|routes| routes.disconnect(stream));
    }
}
