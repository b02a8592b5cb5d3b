//! A limit on the calls that BigQuery sees in any period of a given length.
//!
//! BigQuery counts a call when it arrives, which can be any time between its start and its answer.
//! So a call keeps its turn while it runs, and for a whole period after that.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until};

/// Clones share their turns.
#[derive(Clone, Debug)]
pub struct RateLimit {
    turns: Arc<Semaphore>,
    period: Duration,
}

/// The right to make one call. Another call can have it one period after it is dropped.
#[derive(Debug)]
#[must_use = "the turn must be held until the call has its answer"]
pub struct Turn {
    permit: Option<OwnedSemaphorePermit>,
    period: Duration,
    /// The turn may be dropped on a thread that is outside the runtime.
    runtime: Handle,
}

impl RateLimit {
    pub fn new(calls: usize, period: Duration) -> Self {
        Self { turns: Arc::new(Semaphore::new(calls)), period }
    }

    /// Waits for a free turn. Callers are admitted in the order in which they began to wait.
    /// It is cancel-safe: a caller that stops waiting uses up no turn.
    pub async fn admit(&self) -> Turn {
        // Only a closed semaphore fails, and nothing closes this one.
        let permit = Arc::clone(&self.turns).acquire_owned().await.ok();
        Turn { permit, period: self.period, runtime: Handle::current() }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let permit = self.permit.take();
        let free_at = Instant::now() + self.period;
        self.runtime.spawn(async move {
            sleep_until(free_at).await;
            drop(permit);
        });
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use futures_util::{FutureExt, poll};
    use tokio::time::sleep;

    use super::*;

    const PERIOD: Duration = Duration::from_secs(10);

    #[tokio::test(start_paused = true)]
    async fn callers_are_admitted_in_order_a_period_after_an_earlier_call_ends() {
        let limit = RateLimit::new(2, PERIOD);
        let began = Instant::now();
        let call = async |seconds| {
            let _turn = limit.clone().admit().await;
            let start = began.elapsed().as_secs();
            sleep(Duration::from_secs(seconds)).await;
            start
        };
        assert_eq!(join_all([5, 1, 0, 0, 0].map(call)).await, [0, 0, 11, 15, 21]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_that_stops_waiting_uses_up_no_turn() {
        let limit = RateLimit::new(1, PERIOD);
        drop(limit.admit().await);
        let mut waiting = limit.admit().boxed();
        assert!(poll!(&mut waiting).is_pending());
        sleep(PERIOD * 2).await;
        drop(waiting);
        assert!(limit.admit().now_or_never().is_some());
    }
}
