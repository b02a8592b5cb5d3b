//! Keeps streams and connections within BigQuery's quotas: 10,000 new streams an hour, at no more
//! than 40 a second, and 5,000 connections.
//!
//! A table's lanes hand their streams on to its next ones, so a copy of any size takes only as many
//! as it uses at once. Lanes beyond a track's first are rationed among all tables.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::sender::Line;
use crate::pace::RateLimit;

const EXTRA_LANES: usize = 256;
const HOUR: Duration = Duration::from_secs(3600);
/// No track widens once this many streams were made in an hour. The rest is for those that need one.
const STREAMS_BEFORE_THRIFT: usize = 5000;

/// What all tables share.
pub struct Allowance {
    pub widths: RangeInclusive<u16>,
    extra: Arc<Semaphore>,
    creations: RateLimit,
    created: Mutex<Vec<Instant>>,
}

impl Allowance {
    pub fn new(widths: RangeInclusive<u16>) -> Self {
        Self {
            widths,
            extra: Arc::new(Semaphore::new(EXTRA_LANES)),
            creations: RateLimit::new(40, Duration::from_secs(1)),
            created: Mutex::default(),
        }
    }

    /// Waits for the turn to create a stream.
    pub(super) async fn admit(&self) {
        self.creations.admit().await;
        let mut created = self.created.lock();
        created.retain(|at| at.elapsed() < HOUR);
        created.push(Instant::now());
    }

    /// The width that a track may have in place of `now`, and the permit to keep while it does.
    pub(super) fn grant(&self, now: u16, wanted: u16) -> (u16, Option<OwnedSemaphorePermit>) {
        let (least, most) = (*self.widths.start(), *self.widths.end());
        let (now, wanted) = (now.clamp(least, most), wanted.clamp(least, most));
        let is_thrifty =
            || self.created.lock().iter().filter(|at| at.elapsed() < HOUR).count() >= STREAMS_BEFORE_THRIFT;
        let permit = Arc::clone(&self.extra).try_acquire_many_owned((wanted - least).into()).ok();
        if wanted > now && (permit.is_none() || is_thrifty()) { (now, None) } else { (wanted, permit) }
    }
}

/// What a lane leaves behind with nothing in flight.
pub(super) struct Spare {
    /// A history's stream, and the offset at which it ends.
    pub stream: Option<(String, u64)>,
    pub line: Option<Line>,
}

/// One table's spares, and the width that its copy has come to.
#[derive(Default)]
pub struct Streams {
    spares: Mutex<Vec<(Instant, Spare)>>,
    pub(super) copy_width: Mutex<u16>,
}

impl Streams {
    pub(super) fn put(&self, spare: Spare) {
        if spare.stream.is_some() || spare.line.is_some() {
            self.spares.lock().push((Instant::now(), spare));
        }
    }

    /// Never an old one, since BigQuery lets an unused stream expire.
    pub(super) fn take(&self) -> Option<Spare> {
        let mut spares = self.spares.lock();
        spares.retain(|(at, _)| at.elapsed() < HOUR);
        spares.pop().map(|(_, spare)| spare)
    }

    /// Closes the spares' connections, for when no lane is about to open.
    pub fn hang_up(&self) {
        self.spares.lock().retain_mut(|(_, spare)| {
            spare.line = None;
            spare.stream.is_some()
        });
    }

    /// For when the table that the streams belong to may have gone.
    pub fn clear(&self) {
        self.spares.lock().clear();
    }
}
