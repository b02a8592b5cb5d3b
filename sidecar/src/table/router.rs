//! Reads the decoder's frames and hands the scheduler their segments, within the memory budget.
//!
//! When the budget is used up it stops reading, and the socket holds the decoder back.

use std::sync::Arc;

use bq_cdc_core::scheduler::{Parcel, Scheduler};
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::{FromDecoder, Segment};
use bq_cdc_protocol::position::Lsn;
use bytes::Bytes;
use tokio::sync::{Mutex, Notify};

use crate::support::budget::Budget;
use crate::support::link::{Link, LinkError};

pub struct Router {
    scheduler: Arc<Scheduler>,
    budget: Budget,
    /// Held by the one connection that is being read.
    reading: Mutex<()>,
    /// Ends that connection, since another has come.
    replaced: Notify,
}

impl Router {
    pub fn new(scheduler: Arc<Scheduler>, budget: Budget) -> Self {
        Self { scheduler, budget, reading: Mutex::new(()), replaced: Notify::new() }
    }

    /// Reads a decoder's connection until it ends, a table needs a replay, or the session is over.
    pub async fn serve(&self, link: Link, start: Lsn) -> Result<(), LinkError> {
        let scheduler = &self.scheduler;
        self.replaced.notify_waiters();
        let replaced = self.replaced.notified();
        let _reading = self.reading.lock().await;
        if start > scheduler.delivered() {
            return Err(FrameError::Malformed("the decoder starts past what has been delivered").into());
        }
        let outcome = tokio::select! {
            outcome = self.read(link) => outcome,
            () = replaced => Ok(()),
            () = scheduler.until(|| (scheduler.wants_replay() || scheduler.has_ended()).then_some(())) => Ok(()),
        };
        scheduler.handle_decoder_gone();
        outcome
    }

    async fn read(&self, mut link: Link) -> Result<(), LinkError> {
        loop {
            match link.receive().await? {
                (FromDecoder::Following(tables), _) => self.scheduler.handle_following(tables),
                (FromDecoder::Unblocked(table), _) => self.scheduler.handle_unblocked(table),
                (FromDecoder::Changes { decoded, epoch, segments }, payload) => {
                    self.scheduler.until_applied(epoch).await;
                    self.route(&segments, payload).await?;
                    self.scheduler.handle_decoded(decoded);
                }
            }
        }
    }

    async fn route(&self, segments: &[Segment], mut payload: Bytes) -> Result<(), FrameError> {
        if segments.iter().map(|segment| u64::from(segment.bytes)).sum::<u64>() != payload.len() as u64 {
            return Err(FrameError::Malformed("the segments do not add up to the payload"));
        }
        for segment in segments {
            let mut parcel = Parcel { entries: payload.split_to(segment.bytes as usize), memory: None };
            if self.scheduler.takes_segments(segment.table) {
                let memory = self.budget.for_changes(parcel.entries.len(), segment.rows as usize).await;
                parcel.memory = Some(Box::new(memory));
                // Or a slow table's few rows would keep whole frames in memory.
                if segments.len() > 1 {
                    parcel.entries = Bytes::copy_from_slice(&parcel.entries);
                }
            }
            self.scheduler.handle_segment(segment.table, parcel);
        }
        Ok(())
    }
}
