//! The task that keeps one subscription's stream open, and its leases and acknowledgements up to date.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery::{Error, ErrorKind, Flow};
use bq_cdc_core::failure;
use bq_cdc_core::scheduler::{Memory, Share};
use bq_cdc_protocol::events::{Message, Pull};
use bq_cdc_protocol::message::Problem;
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{info, warn};

use super::held::{self, Held, LEASE, OVERHEAD};
use crate::support::pulls::Claim;
use crate::support::retry::retry;
use crate::support::services::Services;

/// A stream that has not been refused in this time is open. Pub/Sub sends nothing until it has a message.
const OPEN_AFTER: Duration = Duration::from_secs(1);
/// Whatever ends a stream after this long, such as its token's expiry, would also refuse the next if it lasted.
const ESTABLISHED_AFTER: Duration = Duration::from_secs(60);
const LOOK_EVERY: Duration = Duration::from_secs(1);
const MAX_REST: Duration = Duration::from_secs(5);

pub struct Puller {
    services: Arc<Services>,
    subscription: String,
    /// The most bytes that it holds, beside one answer of Pub/Sub.
    room: usize,
    share: Arc<Share>,
    held: Mutex<Held<Arc<Memory>>>,
    state: Mutex<Pull>,
    arrived: Arc<Notify>,
    has_room: Notify,
    has_applied: Notify,
    stop: CancellationToken,
}

pub fn explain(error: Error) -> Problem {
    let hint = match error.kind {
        ErrorKind::Credentials => failure::CHECK_CREDENTIALS,
        ErrorKind::NotFound => {
            "Create the subscription, or call bq_cdc.unsubscribe. Pub/Sub deletes one that is idle for 31 days."
        }
        ErrorKind::Invalid => {
            "It must be a pull subscription that is attached to its topic. The sidecar keeps trying."
        }
        ErrorKind::Quota => "Wait, or raise the project's Pub/Sub quota.",
        _ => {
            "The sidecar keeps trying. If this lasts, check its network, its --pubsub-endpoint and Pub/Sub's status."
        }
    };
    failure::explain(error, hint)
}

impl Puller {
    pub fn new(
        services: &Arc<Services>,
        subscription: &str,
        room: usize,
        arrived: &Arc<Notify>,
    ) -> Arc<Self> {
        Arc::new(Self {
            services: Arc::clone(services),
            subscription: subscription.into(),
            room,
            share: services.budget.share_for_events(),
            held: Mutex::default(),
            state: Mutex::default(),
            arrived: Arc::clone(arrived),
            has_room: Notify::new(),
            has_applied: Notify::new(),
            stop: CancellationToken::new(),
        })
    }

    pub fn stop_on_drop(&self) -> DropGuard {
        self.stop.clone().drop_guard()
    }

    pub fn room(&self) -> usize {
        self.room
    }

    pub fn state(&self) -> Pull {
        self.state.lock().clone()
    }

    pub fn oldest(&self, most: usize) -> Vec<Message> {
        self.held.lock().oldest(most)
    }

    /// The oldest messages are applied.
    pub fn settle(&self, count: usize) {
        self.held.lock().settle(count);
        self.has_room.notify_one();
        self.has_applied.notify_one();
    }

    pub async fn run(self: Arc<Self>) {
        let Some(_claim) = self.stop.run_until_cancelled(self.claim()).await else { return };
        let acknowledging = async {
            while self.stop.run_until_cancelled(self.has_applied.notified()).await.is_some() {
                self.acknowledge().await;
            }
            self.acknowledge().await;
        };
        let pulling = async { tokio::join!(self.keep_pulling(), self.keep_leases()) };
        tokio::join!(acknowledging, self.stop.run_until_cancelled(pulling));
        let waiting = std::mem::take(&mut *self.held.lock()).into_waiting();
        self.set_leases(&waiting, Duration::ZERO).await;
    }

    /// The one that this replaces has the subscription for a moment longer.
    async fn claim(&self) -> Claim<'_> {
        let started = Instant::now();
        loop {
            if let Some(claim) = self.services.pulls.claim(&self.subscription) {
                return claim;
            } else if started.elapsed() > MAX_REST {
                self.set_state(Pull::Failed(Problem::new(
                    "another database pulls it, and each would get only a part of its messages",
                    "Call bq_cdc.unsubscribe, and make another subscription to the same topic.",
                )));
            }
            sleep(MAX_REST / 250).await;
        }
    }

    async fn keep_pulling(&self) {
        // Pub/Sub counts only the messages' data, so half of the room is for that and half for the rest.
        let flow = Flow {
            client_id: format!("{:032x}", fastrand::u128(..)),
            lease: LEASE,
            messages: (self.room / 2 / OVERHEAD).max(1),
            bytes: (self.room / 2).max(1),
        };
        let (mut rest, mut open_after) = (Duration::ZERO, OPEN_AFTER);
        loop {
            let (mut was_open, started) = (false, Instant::now());
            let outcome = self.pull(&flow, open_after, &mut was_open).await;
            // Pub/Sub ends every stream after a while.
            let is_routine =
                |error: &Error| error.kind == ErrorKind::Transient || started.elapsed() > ESTABLISHED_AFTER;
            match outcome {
                Err(error) if !(was_open && is_routine(&error)) => {
                    // The next refusal may take as long.
                    open_after = if was_open { 2 * started.elapsed() } else { open_after };
                    self.set_state(Pull::Failed(explain(error)));
                    rest = (2 * rest).clamp(MAX_REST / 50, MAX_REST);
                }
                _ => (rest, open_after) = (MAX_REST / 100, OPEN_AFTER),
            }
            sleep(rest).await;
        }
    }

    async fn pull(&self, flow: &Flow, open_after: Duration, was_open: &mut bool) -> Result<(), Error> {
        // Silence on a stream could also be that of a server which cannot be reached.
        if let Err(error) = self.services.client.probe_subscription(&self.subscription).await
            && matches!(error.kind, ErrorKind::Transient | ErrorKind::Credentials)
        {
            return Err(error);
        }
        let mut answers = self.services.client.pull(&self.subscription, flow);
        loop {
            while self.held.lock().bytes() >= self.room {
                self.has_room.notified().await;
            }
            let received = match timeout(open_after, answers.next()).await {
                Ok(Some(answer)) => answer?,
                Ok(None) => return Ok(()),
                Err(_) => Vec::new(),
            };
            if !std::mem::replace(was_open, true) {
                self.set_state(Pull::Open);
            }
            if !received.is_empty() {
                let bytes = received.iter().map(|received| held::cost(&received.data)).sum();
                let (memory, now) = (Arc::new(Arc::clone(&self.share).take(bytes).await), Instant::now());
                let mut held = self.held.lock();
                received.into_iter().for_each(|received| held.push(received, Arc::clone(&memory), now));
                self.arrived.notify_one();
            }
        }
    }

    fn set_state(&self, state: Pull) {
        match &state {
            _ if std::mem::replace(&mut *self.state.lock(), state.clone()) == state => {}
            Pull::Failed(problem) => warn!("{}. {}", problem.message, problem.hint),
            Pull::Starting | Pull::Open => info!("pulling"),
        }
    }

    async fn keep_leases(&self) {
        loop {
            sleep(LOOK_EVERY).await;
            let expiring = self.held.lock().take_expiring(Instant::now());
            self.set_leases(&expiring, LEASE).await;
        }
    }

    /// A failure of this or of the next only makes Pub/Sub deliver again, and a repeat changes nothing.
    async fn set_leases(&self, ack_ids: &[String], lease: Duration) {
        if let Err(error) =
            retry(|| self.services.client.set_leases(&self.subscription, ack_ids, lease)).await
        {
            warn!("cannot set the leases of some messages: {error}");
        }
    }

    async fn acknowledge(&self) {
        let (ack_ids, _memory) = self.held.lock().take_applied();
        if let Err(error) = retry(|| self.services.client.acknowledge(&self.subscription, &ack_ids)).await {
            warn!("cannot acknowledge some messages, which will come again: {error}");
        }
    }
}
