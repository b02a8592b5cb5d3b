//! Keeps REST calls within BigQuery's limits for one user: so many a second of each method, and 300 at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};

use crate::rate_limit::RateLimit;
use crate::{Error, ErrorKind};

const PERIOD: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 300;

/// A method is its verb and its path, with `*` for each name.
fn calls_per_period(method: &str) -> usize {
    if method == "POST projects/*/datasets/*/tables" { 10 } else { 100 }
}

pub(crate) struct RestLimits {
    methods: Mutex<HashMap<String, RateLimit>>,
    open: Arc<Semaphore>,
}

impl RestLimits {
    pub fn new() -> Self {
        Self { methods: Mutex::default(), open: Arc::new(Semaphore::new(AT_ONCE)) }
    }

    /// Makes the call once the limits allow it, unless this future is dropped first. It runs in a
    /// task of its own, so that a caller who stops polling does not keep a turn from the others.
    pub async fn run<T: Send + 'static>(
        &self,
        method: String,
        call: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let limit = self.limit_of(method);
        let open = Arc::clone(&self.open);
        let (mut caller, answer) = oneshot::channel();
        tokio::spawn(async move {
            let work = async {
                let _turn = limit.admit().await;
                let _open = open.acquire().await;
                call.await
            };
            tokio::select! {
                biased;
                () = caller.closed() => {}
                outcome = work => drop(caller.send(outcome)),
            }
        });
        answer.await.unwrap_or_else(|_| Err(Error::new(ErrorKind::Transient, "the call was interrupted")))
    }

    fn limit_of(&self, method: String) -> RateLimit {
        let mut methods = self.methods.lock().unwrap_or_else(PoisonError::into_inner);
        methods
            .entry(method)
            .or_insert_with_key(|method| RateLimit::new(calls_per_period(method), PERIOD))
            .clone()
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use futures_util::future::join_all;
    use futures_util::{FutureExt, poll};
    use tokio::time::{Instant, sleep};

    use super::*;

    /// How many of the calls began in each second. Each takes `seconds`.
    async fn starts(limits: &RestLimits, methods: &[&str], calls: usize, seconds: u64) -> Vec<usize> {
        let began = Instant::now();
        let call = || async move {
            let second = began.elapsed().as_secs();
            sleep(Duration::from_secs(seconds)).await;
            Ok(second)
        };
        let all = methods.iter().cycle().take(calls).map(|&method| limits.run(method.into(), call()));
        let seconds: Vec<_> = join_all(all).await.into_iter().map(Result::unwrap).collect();
        let last = *seconds.iter().max().unwrap();
        (0..=last).map(|second| seconds.iter().filter(|&&start| start == second).count()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn each_method_has_its_rate_limit_and_all_share_the_open_calls() {
        let limits = RestLimits::new;
        assert_eq!(starts(&limits(), &["get"], 250, 0).await, [100, 100, 50]);
        assert_eq!(starts(&limits(), &["get"], 150, 1).await, [100, 0, 50]);
        assert_eq!(starts(&limits(), &["a", "b", "c", "d"], 400, 0).await, [400]);
        assert_eq!(starts(&limits(), &["a", "b", "c", "d"], 400, 2).await, [300, 0, 100]);
    }

    #[tokio::test(start_paused = true)]
    async fn callers_that_leave_or_stop_polling_give_their_turns_back() {
        let limits = RestLimits::new();
        let hung = (0..500).map(|_| limits.run("get".into(), pending::<Result<(), _>>()).boxed());
        let neglected = (0..100).map(|_| limits.run("get".into(), async { Ok(()) }).boxed());
        let mut callers: Vec<_> = hung.chain(neglected).collect();
        for caller in &mut callers {
            assert!(poll!(caller).is_pending());
        }
        sleep(PERIOD).await;
        callers.drain(..500);
        assert_eq!(starts(&limits, &["get"], 100, 0).await, [0, 0, 100]);
    }
}
