//! Turns a position in the WAL into a time, by the moments that the recorder tells of.

use std::collections::VecDeque;

use bq_cdc_protocol::position::{Lsn, Moment};

const MAX_MOMENTS: usize = 1024;

#[derive(Default)]
pub(super) struct Moments(VecDeque<Moment>);

impl Moments {
    /// Every table is past `delivered`, so none needs an earlier moment than the last before that.
    pub fn add(&mut self, new: Moment, delivered: Lsn) {
        if self.0.back().is_some_and(|last| new.time <= last.time || new.lsn < last.lsn) {
            return;
        }
        self.0.pop_back_if(|last| last.lsn == new.lsn);
        self.0.push_back(new);
        self.0.drain(..self.0.partition_point(|moment| moment.lsn <= delivered).saturating_sub(1));
        if self.0.len() > MAX_MOMENTS {
            self.0 = self.0.iter().copied().step_by(2).collect();
        }
    }

    /// The latest that a table has reached which has all its commits before this position.
    pub fn reached(&self, acknowledged: Lsn) -> Option<Moment> {
        self.0.get(self.0.partition_point(|moment| moment.lsn <= acknowledged).checked_sub(1)?).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_that_is_far_behind_is_never_given_a_later_time() {
        let mut moments = Moments::default();
        for step in 1..=10_000 {
            moments.add(Moment { lsn: Lsn(step * 10), time: step as i64 }, Lsn(55));
        }
        assert!(moments.0.len() <= MAX_MOMENTS);
        let time = |lsn| moments.reached(Lsn(lsn)).map(|moment| moment.time);
        assert_eq!([time(49), time(55), time(100_000)], [None, Some(5), Some(10_000)]);
        assert!((50..100_000).all(|lsn| time(lsn) <= Some(lsn as i64 / 10)));
    }
}
