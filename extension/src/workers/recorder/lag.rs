//! How long the oldest undelivered WAL has been waiting. The sidecar may be away, so the
//! recorder keeps its own note of when the WAL reached where.

use std::collections::VecDeque;

use bq_cdc_protocol::position::Lsn;
use serde::{Deserialize, Serialize};

const MAX_SAMPLES: usize = 1024;
/// A shorter lag is not worth a commit, and a longer one no more than one in this time.
const MARK_AFTER_MICROS: i64 = 3_000_000;

/// The WAL had reached `position` at `at`, in microseconds since 2000.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub struct Sample {
    pub position: Lsn,
    pub at: i64,
}

#[derive(Default)]
pub struct Lag {
    samples: VecDeque<Sample>,
    /// The sample that was last stored, and when.
    marked: Option<(Sample, i64)>,
}

impl Lag {
    /// Goes on from an earlier recorder, which had been behind since that time. What was written
    /// in between counts as that old too, so the lag is never understated.
    pub fn resume(flushed: Lsn, behind_since: Option<i64>) -> Self {
        let samples = behind_since.map(|at| Sample { position: flushed, at }).into_iter().collect();
        Self { samples, marked: None }
    }

    /// When the WAL was first seen past `delivered`, if it is.
    pub fn observe(&mut self, now: i64, flushed: Lsn, delivered: Lsn) -> Option<i64> {
        if self.samples.back().is_none_or(|last| last.position < flushed) {
            self.samples.push_back(Sample { position: flushed, at: now });
        }
        while self.samples.pop_front_if(|first| first.position <= delivered).is_some() {}
        if self.samples.len() > MAX_SAMPLES {
            // Each sample takes over its successor's position, so the lag is never understated.
            let merge = |pair: &[Sample]| Sample { position: pair[pair.len() - 1].position, at: pair[0].at };
            self.samples = self.samples.make_contiguous().chunks(2).map(merge).collect();
        }
        self.samples.front().map(|first| first.at)
    }

    /// The oldest sample, if it should now be stored so that it outlives a restart of the server.
    pub fn take_mark(&mut self, now: i64) -> Option<Sample> {
        let oldest = *self.samples.front().filter(|first| now - first.at >= MARK_AFTER_MICROS)?;
        let is_due = self
            .marked
            .is_none_or(|(marked, when)| marked.at != oldest.at && now - when >= MARK_AFTER_MICROS);
        is_due.then(|| self.marked.insert((oldest, now)).0)
    }
}
