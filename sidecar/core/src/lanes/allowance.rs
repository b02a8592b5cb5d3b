//! Keeps streams and connections within BigQuery's quotas of 10,000 new streams an hour and 5,000
//! connections, by rationing the lanes that tables have beyond their least.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::time::Time;

const EXTRA_LANES: usize = 256;
const HOUR: Duration = Duration::from_secs(3600);
/// No lane set grows once this many streams were made in an hour. The rest is for those that need one.
const STREAMS_BEFORE_THRIFT: usize = 5000;

/// What all tables share.
pub struct Allowance {
    counts: RangeInclusive<u16>,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    extra_lanes: usize,
    streams_created: VecDeque<Time>,
}

/// The lanes that one lane set has. They are given back when this is dropped.
pub struct Grant {
    allowance: Arc<Allowance>,
    count: u16,
    /// The set has more lanes than it has been granted.
    is_short: bool,
}

impl Allowance {
    pub fn new(counts: RangeInclusive<u16>) -> Arc<Self> {
        Arc::new(Self { counts, usage: Mutex::default() })
    }

    pub fn least(&self) -> u16 {
        *self.counts.start()
    }

    fn extra(&self, count: u16) -> usize {
        count.saturating_sub(self.least()).into()
    }

    pub fn note_stream(&self, now: Time) {
        let created = &mut self.usage.lock().streams_created;
        if created.len() == STREAMS_BEFORE_THRIFT {
            created.pop_front();
        }
        created.push_back(now);
    }

    /// Counts lanes that exist already. If they do not fit, they take turns on one connection until they next resize.
    pub fn restore(self: &Arc<Self>, count: u16) -> Grant {
        let mut usage = self.usage.lock();
        let is_short = usage.extra_lanes + self.extra(count) > EXTRA_LANES;
        let count = if is_short { self.least() } else { count };
        usage.extra_lanes += self.extra(count);
        Grant { allowance: Arc::clone(self), count, is_short }
    }
}

impl Grant {
    pub fn is_short(&self) -> bool {
        self.is_short
    }

    /// Returns the number of lanes to have from now on.
    pub fn resize(&mut self, wanted: u16, now: Time) -> u16 {
        let allowance = &self.allowance;
        let mut usage = allowance.usage.lock();
        let (least, most) = (allowance.least(), *allowance.counts.end());
        let (present, wanted) = (self.count.clamp(least, most), wanted.clamp(least, most));
        let others = usage.extra_lanes - allowance.extra(self.count);
        let is_thrifty = usage.streams_created.len() == STREAMS_BEFORE_THRIFT
            && usage.streams_created.front().is_some_and(|&oldest| now.since(oldest) < HOUR);
        let fits = |count| others + allowance.extra(count) <= EXTRA_LANES;
        self.count = if fits(wanted) && (wanted <= present || !is_thrifty) {
            wanted
        } else if fits(present) {
            present
        } else {
            least
        };
        (usage.extra_lanes, self.is_short) = (others + allowance.extra(self.count), false);
        self.count
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.allowance.usage.lock().extra_lanes -= self.allowance.extra(self.count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lanes_that_are_restored_count_against_the_limit_and_shrink_to_fit_it() {
        let (allowance, now) = (Allowance::new(1..=64), Time::default());
        let mut restored: Vec<_> = (0..5).map(|_| allowance.restore(64)).collect();
        assert_eq!(
            restored.iter().map(Grant::is_short).collect::<Vec<_>>(),
            [false, false, false, false, true]
        );
        assert_eq!(allowance.restore(1).resize(16, now), 1);
        let counts: Vec<_> = restored.iter_mut().map(|grant| grant.resize(64, now)).collect();
        assert_eq!(counts, [64, 64, 64, 64, 1]);
        restored.remove(0);
        assert_eq!(allowance.restore(1).resize(64, now), 64);
    }

    #[test]
    fn no_set_grows_in_an_hour_with_many_new_streams() {
        let allowance = Allowance::new(1..=16);
        (0..STREAMS_BEFORE_THRIFT).for_each(|_| allowance.note_stream(Time::default()));
        let mut grant = allowance.restore(4);
        assert_eq!(grant.resize(16, Time(HOUR / 2)), 4);
        assert_eq!(grant.resize(16, Time(HOUR)), 16);
    }
}
