//! Notes in `bq_cdc.events` when the sidecar has gone, and when it is back.

use std::time::{Duration, Instant};

use bq_cdc_protocol::message::Problem;

use crate::pg::text;
use crate::store::Store;

/// A restart or a reconnect that takes less than this is no event.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Outage {
    since: Option<Instant>,
    is_logged: bool,
}

impl Outage {
    /// `problem` is why the sidecar is out of reach, if it is. `None` if the extension is gone.
    pub fn observe(&mut self, store: Store, problem: Option<&Problem>) -> Option<()> {
        let Some(problem) = problem else {
            let Self { since: Some(since), is_logged: true } = std::mem::take(self) else { return Some(()) };
            return store
                .log("outage_ended", &format!("The sidecar is back after {} s.", since.elapsed().as_secs()));
        };
        if self.since.get_or_insert_with(Instant::now).elapsed() >= PATIENCE && !self.is_logged {
            self.is_logged = true;
            return store.log("outage", &text::storable(&problem.message));
        }
        Some(())
    }
}
