//! How long the oldest undelivered WAL has been waiting. The sidecar may be away, so the
//! recorder keeps its own note of when the WAL reached where.

use std::collections::VecDeque;

use bq_cdc_protocol::position::Lsn;

const MAX_SAMPLES: usize = 1024;

#[derive(Default)]
pub struct Lag {
    samples: VecDeque<(Lsn, i64)>,
}

impl Lag {
    /// When the WAL was first seen past `delivered`, if it is.
    pub fn observe(&mut self, now: i64, flushed: Lsn, delivered: Lsn) -> Option<i64> {
        if self.samples.back().is_none_or(|&(lsn, _)| lsn < flushed) {
            self.samples.push_back((flushed, now));
        }
        while self.samples.pop_front_if(|(lsn, _)| *lsn <= delivered).is_some() {}
        if self.samples.len() > MAX_SAMPLES {
            // Each sample takes over its successor's position, so the lag is never understated.
            let merge = |pair: &[(Lsn, i64)]| (pair[pair.len() - 1].0, pair[0].1);
            self.samples = self.samples.make_contiguous().chunks(2).map(merge).collect();
        }
        self.samples.front().map(|&(_, time)| time)
    }
}
