//! The subscriber: applies the messages that the sidecar pulls from Pub/Sub, a batch in each transaction.
//!
//! It asks, and the sidecar answers with one subscription's oldest messages. The next request says whether
//! they were applied, and is not sent before the failover standbys have that commit. A batch that fails stays
//! with the sidecar, in its order, while the other subscriptions go on.

mod batch;
mod piece;
mod subscription;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bq_cdc_protocol::events::{Message, Reply, Request, SubscriptionId};
use bq_cdc_protocol::message::{self, Problem};
use serde::Deserialize;
use serde_json::json;

use self::subscription::Subscription;
use super::failover;
use crate::ipc::link::{Link, LinkError};
use crate::pg::process::{self, Role};
use crate::pg::spi::Access;
use crate::pg::{shared, text, wal};
use crate::store::Store;

/// A right that is lost or a table that is renamed is announced by nobody.
const REREAD_EVERY: Duration = Duration::from_secs(1);
const RECONNECT_EVERY: Duration = Duration::from_millis(100);
/// The sidecar answers several times a second.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);

/// An element of the answer of `bq_cdc._list_subscriptions`.
#[derive(Deserialize)]
struct Listed {
    id: SubscriptionId,
    name: String,
    fault: Option<Problem>,
}

pub fn run(database: u32) {
    process::begin(Role::Subscriber, database);
    // Well below the usual deadlock_timeout, so that no application's statement becomes the victim.
    process::pin(c"lock_timeout", c"300ms");
    // Pub/Sub forgets a message once it is acknowledged, so synchronous standbys must have it too.
    process::pin(c"synchronous_commit", c"on");
    // What a trigger says can quote a row.
    process::pin(c"log_error_verbosity", c"terse");
    let Some(store) = Store::open() else { return };
    let mut subscriber =
        Subscriber { store, subscriptions: BTreeMap::new(), read: None, link: None, applied: None };
    while subscriber.turn().is_some() {}
}

struct Subscriber {
    store: Store,
    subscriptions: BTreeMap<SubscriptionId, Subscription>,
    /// The epoch and the time of the last reading of those.
    read: Option<(u64, Instant)>,
    link: Option<Link>,
    /// For the next request.
    applied: Option<(SubscriptionId, usize)>,
}

impl Subscriber {
    /// `None` once there is nothing left to do.
    fn turn(&mut self) -> Option<()> {
        process::housekeeping();
        self.reread()?;
        match self.ask() {
            Ok(Reply { pulls, batch }) => {
                for (id, pull) in pulls {
                    self.subscriptions.entry(id).and_modify(|subscription| subscription.pull = pull);
                }
                if let Some((id, messages)) = batch {
                    self.apply(id, &messages)?;
                }
            }
            Err(error) => {
                self.link = None;
                self.subscriptions
                    .values_mut()
                    .for_each(|subscription| subscription.cut_off(error.problem()));
                process::sleep(RECONNECT_EVERY);
            }
        }
        self.store_changes()?;
        (!self.subscriptions.is_empty()).then_some(())
    }

    fn apply(&mut self, id: SubscriptionId, messages: &[Message]) -> Option<()> {
        let (subscription, started) = (self.subscriptions.get_mut(&id)?, Instant::now());
        let piece = piece::cut(messages, subscription.begun, subscription.most);
        let events = piece.arrivals.len();
        match batch::apply(self.store, id, piece.arrivals)? {
            Ok(true) => {
                subscription.succeeded(events, started.elapsed());
                await_standbys();
                (subscription.begun, self.applied) = (piece.begun, Some((id, piece.messages)));
            }
            Ok(false) => self.read = None,
            Err(failure) => subscription.failed(failure, Instant::now()),
        }
        Some(())
    }

    fn reread(&mut self) -> Option<()> {
        let epoch = shared::read(process::database()).epoch;
        if self.read.is_none_or(|(then, at)| then != epoch || at.elapsed() >= REREAD_EVERY) {
            let listed: Vec<Listed> = self.store.call("_list_subscriptions", Access::Write, &())?;
            let mut known = std::mem::take(&mut self.subscriptions);
            for Listed { id, name, fault } in listed {
                let subscription = known.remove(&id).unwrap_or_else(|| Subscription::new(name));
                self.subscriptions.entry(id).or_insert(subscription).fault = fault;
            }
            self.read = Some((epoch, Instant::now()));
        }
        Some(())
    }

    fn ask(&mut self) -> Result<Reply, LinkError> {
        let started = Instant::now();
        let patient = || started.elapsed() < SILENCE_LIMIT;
        let wishes =
            self.subscriptions.iter().filter_map(|(&id, subscription)| subscription.wish(id, started));
        let request = Request { applied: self.applied.take(), wishes: wishes.collect() };
        let link = match &mut self.link {
            Some(link) => link,
            none => none.insert(Link::join(0, message::Role::Subscriber, patient)?),
        };
        link.send(&request, &[], patient)?;
        loop {
            match link.receive()? {
                Some(reply) => return Ok(reply),
                None if patient() => link.wait(RECONNECT_EVERY),
                None => return Err(LinkError::Silent),
            }
        }
    }

    fn store_changes(&mut self) -> Option<()> {
        for (id, subscription) in &mut self.subscriptions {
            if let Some((is_pulling, problem)) = subscription.take_news() {
                // These quote Google, whose words need not exist in the database's encoding.
                let problem = problem.map(|problem| {
                    Problem::new(text::storable(&problem.message), text::storable(&problem.hint))
                });
                let news = json!({ "id": id, "is_pulling": is_pulling, "problem": problem });
                self.store.call::<()>("_note_subscription", Access::Write, &news)?;
            }
        }
        Some(())
    }
}

fn await_standbys() {
    let committed = wal::flushed();
    // The list may have been reloaded while we waited for this batch.
    process::housekeeping();
    while failover::replicated(&failover::listed()) < committed {
        process::sleep(Duration::from_millis(2));
        process::housekeeping();
    }
}
