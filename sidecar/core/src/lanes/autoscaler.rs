//! How many lanes a set needs, judged by the bytes that wait for BigQuery.

use std::time::Duration;

use crate::time::Time;

/// Each resize drains the set, so the steps are large.
const STEP: u16 = 4;
/// A lane with this much in flight is loaded.
const LOADED_BYTES: usize = 1 << 20;
/// A lane that carries less is held up by a fault or a quota, and one that carries more is not what
/// limits the set. More lanes would help neither.
const LANE_BYTES_PER_SECOND: std::ops::Range<f64> = 0.5e6..64e6;
const WIDEN_AFTER: Duration = Duration::from_millis(150);
const NARROW_AFTER: Duration = Duration::from_secs(60);

pub struct Autoscaler {
    width: u16,
    /// Since when the lanes have been loaded, and the bytes acknowledged since.
    loaded: Option<(Time, usize)>,
    /// When a narrower set would last have been loaded.
    needed_at: Time,
}

impl Autoscaler {
    pub fn new(width: u16, now: Time) -> Self {
        Self { width, loaded: None, needed_at: now }
    }

    fn narrower(&self) -> u16 {
        self.width.div_ceil(STEP)
    }

    /// After each send and each answer.
    pub fn observe(&mut self, in_flight: usize, acknowledged: usize, now: Time) {
        if in_flight >= LOADED_BYTES * usize::from(self.narrower()) {
            self.needed_at = now;
        }
        // Half of it keeps a spell going, since an answer comes before the send that follows it.
        let enough = LOADED_BYTES * usize::from(self.width) / if self.loaded.is_some() { 2 } else { 1 };
        self.loaded = (in_flight >= enough)
            .then(|| self.loaded.map_or((now, 0), |(since, bytes)| (since, bytes + acknowledged)));
    }

    /// When [`Autoscaler::wanted`] falls, unless there is work before.
    pub fn narrows_at(&self) -> Time {
        self.needed_at + NARROW_AFTER
    }

    pub fn wanted(&mut self, now: Time) -> u16 {
        if now >= self.narrows_at() {
            self.needed_at = now;
            return self.narrower();
        }
        let is_ripe = |&mut (since, bytes): &mut (Time, usize)| bytes > 0 && now.since(since) >= WIDEN_AFTER;
        let rate = |(since, bytes): (Time, usize)| {
            bytes as f64 / now.since(since).as_secs_f64() / f64::from(self.width)
        };
        match self.loaded.take_if(is_ripe).map(rate) {
            Some(rate) if LANE_BYTES_PER_SECOND.contains(&rate) => self.width * STEP,
            _ => self.width,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The width that is wanted after a second with so much in flight, at this rate.
    fn after_a_second(width: u16, in_flight: usize, bytes_per_second: usize) -> u16 {
        let start = Time::default();
        let mut autoscaler = Autoscaler::new(width, start);
        for tenth in 0..=10 {
            autoscaler.observe(in_flight, bytes_per_second / 10, start + Duration::from_millis(100 * tenth));
        }
        autoscaler.wanted(start + Duration::from_secs(1))
    }

    #[test]
    fn a_set_widens_only_when_its_connections_are_the_limit() {
        assert_eq!(after_a_second(1, 3 << 20, 10_000_000), 4);
        assert_eq!(after_a_second(4, 12 << 20, 40_000_000), 16);
        assert_eq!(after_a_second(1, 100_000, 2_000_000), 1, "it keeps up");
        assert_eq!(after_a_second(1, 3 << 20, 100_000), 1, "BigQuery is not answering");
        assert_eq!(after_a_second(1, 3 << 20, 400_000_000), 1, "the connection is fast");
    }

    #[test]
    fn a_set_narrows_after_a_minute_in_which_fewer_lanes_would_have_done() {
        let start = Time::default();
        let (mut autoscaler, at) =
            (Autoscaler::new(16, start), |seconds| start + Duration::from_secs(seconds));
        autoscaler.observe(5 << 20, 0, at(30));
        autoscaler.observe(1 << 20, 0, at(50));
        assert_eq!([autoscaler.wanted(at(89)), autoscaler.wanted(at(90))], [16, 4]);
    }
}
