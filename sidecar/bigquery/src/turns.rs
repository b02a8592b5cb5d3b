//! Keeps REST calls within BigQuery's limits for one user: so many a second of each method, and 300 at once.
//!
//! BigQuery counts a call when it arrives, which can be any time before its answer. So a call keeps
//! its turn until a second after that.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};

use crate::{Error, ErrorKind};

const PERIOD: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 300;

/// A method is its verb and its path, with `*` for each name.
fn calls_per_period(method: &str) -> usize {
    if method == "POST projects/*/datasets/*/tables" { 10 } else { 100 }
}

pub(crate) struct Turns {
    methods: Mutex<HashMap<String, Arc<Semaphore>>>,
    open: Arc<Semaphore>,
}

impl Turns {
    pub fn new() -> Self {
        Self { methods: Mutex::default(), open: Arc::new(Semaphore::new(AT_ONCE)) }
    }

    /// Makes the call when its turn has come, unless this future is dropped first. It runs in a
    /// task of its own, so that a caller who stops polling does not keep a turn from the others.
    pub async fn take<T: Send + 'static>(
        &self,
        method: String,
        call: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let new = |method: &String| Arc::new(Semaphore::new(calls_per_period(method)));
        let turns = Arc::clone(
            self.methods.lock().unwrap_or_else(PoisonError::into_inner).entry(method).or_insert_with_key(new),
        );
        let (open, (mut caller, answer)) = (Arc::clone(&self.open), oneshot::channel());
        tokio::spawn(async move {
            let mut turn = None;
            let work = async {
                turn = turns.acquire().await.ok();
                let _open = open.acquire().await;
                call.await
            };
            let outcome = tokio::select! {
                biased;
                () = caller.closed() => None,
                outcome = work => Some(outcome),
            };
            outcome.map(|outcome| caller.send(outcome));
            if turn.is_some() {
                tokio::time::sleep(PERIOD).await;
            }
        });
        answer.await.unwrap_or_else(|_| Err(Error::new(ErrorKind::Transient, "the call was interrupted")))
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
    async fn starts(turns: &Turns, methods: &[&str], calls: usize, seconds: u64) -> Vec<usize> {
        let began = Instant::now();
        let call = || async move {
            let second = began.elapsed().as_secs();
            sleep(Duration::from_secs(seconds)).await;
            Ok(second)
        };
        let all = methods.iter().cycle().take(calls).map(|&method| turns.take(method.into(), call()));
        let seconds: Vec<_> = join_all(all).await.into_iter().map(Result::unwrap).collect();
        let last = *seconds.iter().max().unwrap();
        (0..=last).map(|second| seconds.iter().filter(|&&start| start == second).count()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn each_method_has_its_turns_and_all_share_the_open_calls() {
        let turns = Turns::new;
        assert_eq!(starts(&turns(), &["get"], 250, 0).await, [100, 100, 50]);
        assert_eq!(starts(&turns(), &["get"], 150, 1).await, [100, 0, 50]);
        assert_eq!(starts(&turns(), &["a", "b", "c", "d"], 400, 0).await, [400]);
        assert_eq!(starts(&turns(), &["a", "b", "c", "d"], 400, 2).await, [300, 0, 100]);
    }

    #[tokio::test(start_paused = true)]
    async fn callers_that_leave_or_stop_polling_give_their_turns_back() {
        let turns = Turns::new();
        let hung = (0..500).map(|_| turns.take("get".into(), pending::<Result<(), _>>()).boxed());
        let neglected = (0..100).map(|_| turns.take("get".into(), async { Ok(()) }).boxed());
        let mut callers: Vec<_> = hung.chain(neglected).collect();
        for caller in &mut callers {
            assert!(poll!(caller).is_pending());
        }
        sleep(PERIOD).await;
        callers.drain(..500);
        assert_eq!(starts(&turns, &["get"], 100, 0).await, [0, 0, 100]);
    }
}
