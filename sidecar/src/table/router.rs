//! Reads the frames of the decoder and the replayer, and hands the scheduler their segments.
//!
//! While there is no memory for a segment it stops reading, and the socket holds that worker back.

use std::sync::Arc;

use bq_cdc_core::scheduler::{Budget, Delay, Scheduler, Stream};
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::{FromDecoder, Segment};
use bq_cdc_protocol::position::Lsn;
use bytes::Bytes;
use tokio::sync::{Mutex, Notify};
use tokio::time::timeout;
use tracing::info;

use crate::support::clock::now;
use crate::support::link::{Link, LinkError};

/// Lets one connection of a stream be read at a time. A new one ends the one before.
#[derive(Default)]
struct Seat {
    taken: Mutex<()>,
    wanted: Notify,
}

pub struct Router {
    scheduler: Arc<Scheduler>,
    budget: Arc<Budget>,
    decoder: Seat,
    replayer: Seat,
}

impl Router {
    pub fn new(scheduler: Arc<Scheduler>, budget: Arc<Budget>) -> Self {
        Self { scheduler, budget, decoder: Seat::default(), replayer: Seat::default() }
    }

    pub async fn serve_decoder(&self, link: Link, start: Lsn) -> Result<(), LinkError> {
        self.serve(Stream::Decoder, &self.decoder, async {
            if start > self.scheduler.delivered() {
                return Err(FrameError::Malformed("the decoder starts past what has been delivered").into());
            }
            self.read(Stream::Decoder, link).await
        })
        .await
    }

    pub async fn serve_replayer(&self, mut link: Link) -> Result<(), LinkError> {
        self.serve(Stream::Replayer, &self.replayer, async {
            let Some(replay) = self.scheduler.begin_replay() else { return Ok(()) };
            info!("replaying from {} for {} tables", replay.start, replay.tables.len());
            link.send(&replay).await?;
            tokio::select! {
                outcome = self.read(Stream::Replayer, link) => outcome,
                () = self.scheduler.until_replay_is_over() => Ok(()),
            }
        })
        .await
    }

    async fn serve(
        &self,
        stream: Stream,
        seat: &Seat,
        work: impl Future<Output = Result<(), LinkError>>,
    ) -> Result<(), LinkError> {
        seat.wanted.notify_waiters();
        let replaced = seat.wanted.notified();
        let _taken = seat.taken.lock().await;
        let outcome = tokio::select! {
            outcome = work => outcome,
            () = replaced => Ok(()),
            () = self.scheduler.until_ended() => Ok(()),
        };
        self.scheduler.handle_disconnected(stream);
        outcome
    }

    async fn read(&self, stream: Stream, mut link: Link) -> Result<(), LinkError> {
        let (scheduler, mut delay) = (&self.scheduler, Delay::new(stream));
        loop {
            let (asked_at, (message, payload)) = (now(), link.receive().await?);
            delay.handle_idle(now().since(asked_at));
            match message {
                FromDecoder::Following { tables, departed } => {
                    scheduler.handle_following(stream, tables, departed)
                }
                FromDecoder::Unblocked(table) => scheduler.handle_unblocked(table),
                FromDecoder::Changes { decoded, epoch, segments } => {
                    scheduler.until_applied(epoch).await;
                    self.route(&mut delay, &segments, payload).await?;
                    scheduler.handle_decoded(stream, decoded);
                }
            }
        }
    }

    async fn route(
        &self,
        delay: &mut Delay,
        segments: &[Segment],
        mut payload: Bytes,
    ) -> Result<(), FrameError> {
        if segments.iter().map(|segment| u64::from(segment.bytes)).sum::<u64>() != payload.len() as u64 {
            return Err(FrameError::Malformed("the segments do not add up to the payload"));
        }
        for segment in segments {
            let part = payload.split_to(segment.bytes as usize);
            // Or a slow table's few rows would keep whole frames in memory.
            let entries = || if segments.len() > 1 { Bytes::copy_from_slice(&part) } else { part.clone() };
            let mut released = None;
            while !self.scheduler.offer_segment(delay, segment, entries)? {
                // The first refusal only starts to listen, so that no release is missed.
                if let Some(released) = released.take() {
                    let since = now();
                    let _ = timeout(delay.left(), released).await;
                    self.scheduler.handle_waited(delay, segment, now().since(since));
                }
                released = Some(self.budget.listen());
            }
        }
        Ok(())
    }
}
