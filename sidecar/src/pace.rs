//! When to try next: backoff after failures, and BigQuery's rate limits before them.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

/// Delays that double up to a cap, each shortened by up to half so that retries spread out.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, cap: Duration) -> Self {
        Self { first, cap, next: first }
    }

    pub fn delay(&mut self) -> Duration {
        let full = self.next;
        self.next = (full * 2).min(self.cap);
        full.mul_f64(1.0 - fastrand::f64() / 2.0)
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

/// At most so many calls in any period of a given length.
pub struct RateLimit {
    calls: usize,
    period: Duration,
    recent: Mutex<VecDeque<Instant>>,
}

impl RateLimit {
    pub fn new(calls: usize, period: Duration) -> Self {
        // BigQuery counts calls when they arrive, which is not evenly after they leave.
        Self { calls, period: period.mul_f64(1.1), recent: Mutex::default() }
    }

    /// Waits for the caller's turn, and counts its call.
    pub async fn admit(&self) {
        let mut recent = self.recent.lock().await;
        if let Some(&oldest) = recent.front().filter(|_| recent.len() == self.calls) {
            sleep_until(oldest + self.period).await;
            recent.pop_front();
        }
        recent.push_back(Instant::now());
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
