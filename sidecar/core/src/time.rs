//! Time as the machines are told it, and the delays between their tries.

use std::ops::Add;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

pub const MICROS_PER_DAY: i64 = 86_400_000_000;
/// From 1970, where BigQuery counts from, to 2000, where Postgres does.
pub const POSTGRES_EPOCH_MICROS: i64 = 10_957 * MICROS_PER_DAY;

/// A reading of a clock that never goes back. Its origin is up to the caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub Duration);

impl Time {
    pub fn since(self, earlier: Time) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, duration: Duration) -> Time {
        Time(self.0.saturating_add(duration))
    }
}

/// Endless delays that double up to a cap. Each is shortened by up to half, so that retries spread out.
#[derive(Debug)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    delays: Option<ExponentialBackoff>,
}

impl Backoff {
    pub const fn new(first: Duration, cap: Duration) -> Self {
        Self { first, cap, delays: None }
    }

    pub fn policy(&self) -> ExponentialBuilder {
        // The jitter adds up to as much again.
        let policy = ExponentialBuilder::new().with_min_delay(self.first / 2).with_max_delay(self.cap / 2);
        policy.with_jitter().without_max_times()
    }

    pub fn delay(&mut self) -> Duration {
        let policy = self.policy();
        self.delays.get_or_insert_with(|| policy.build()).next().unwrap_or(self.cap)
    }

    pub fn reset(&mut self) {
        self.delays = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_cap_with_jitter() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        for full in [1.0, 2.0, 4.0, 5.0, 5.0] {
            assert!((full / 2.0..=full).contains(&backoff.delay().as_secs_f64()));
        }
        backoff.reset();
        assert!(backoff.delay() <= Duration::from_secs(1));
    }
}
