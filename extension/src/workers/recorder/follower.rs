//! When to look for what has changed in the catalog: new tables in the followed schemas, and the tables,
//! columns and objects that the configuration names. The looking is in `sql/64_follow.sql`.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::pg::spi::Access;
use crate::store::Store;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const RETRY_EVERY: Duration = Duration::from_secs(15);
const MAX_PAUSE: Duration = Duration::from_secs(10);

pub struct Follower {
    due: Instant,
    retried_at: Instant,
}

impl Follower {
    pub fn new() -> Self {
        Self { due: Instant::now(), retried_at: Instant::now() }
    }

    /// `None` if the extension is gone.
    pub fn look(&mut self, store: Store) -> Option<()> {
        let started = Instant::now();
        if started < self.due {
            return Some(());
        }
        let retry = self.retried_at.elapsed() >= RETRY_EVERY;
        if retry {
            self.retried_at = started;
        }
        let round = json!({ "retry": retry });
        let has_more: bool = store.call("_follow", Access::Write, &round)?;
        // In a very large catalog, looking takes about a twentieth of the recorder's time.
        let pause =
            if has_more { Duration::ZERO } else { (started.elapsed() * 20).clamp(LOOK_EVERY, MAX_PAUSE) };
        self.due = Instant::now() + pause;
        Some(())
    }
}
