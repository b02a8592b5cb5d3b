//! When to look for what has changed in the catalog: new tables in the followed schemas, and the tables,
//! columns and objects that the configuration names. The looking is in `sql/64_follow.sql`.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::json;

use crate::pg::process;
use crate::pg::spi::Access;
use crate::store::Store;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const RETRY_EVERY: Duration = Duration::from_secs(15);
const MAX_PAUSE: Duration = Duration::from_secs(10);

/// The answer of `bq_cdc._follow`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Outcome {
    has_more: bool,
    has_followed_names: bool,
}

pub struct Follower {
    /// The configuration follows each name that had passed to another table by this time.
    pub followed_at: Option<i64>,
    due: Instant,
    retried_at: Instant,
}

impl Follower {
    pub fn new() -> Self {
        Self { followed_at: None, due: Instant::now(), retried_at: Instant::now() }
    }

    /// Whether a look was due. `None` if the extension is gone.
    pub fn look(&mut self, store: Store) -> Option<bool> {
        let started = Instant::now();
        if started < self.due {
            return Some(false);
        }
        let retry = self.retried_at.elapsed() >= RETRY_EVERY;
        if retry {
            self.retried_at = started;
        }
        let (round, time) = (json!({ "retry": retry }), process::now());
        let Outcome { has_more, has_followed_names } = store.call("_follow", Access::Write, &round)?;
        if has_followed_names {
            self.followed_at = Some(time);
        }
        // In a very large catalog, looking takes about a twentieth of the recorder's time.
        let pause =
            if has_more { Duration::ZERO } else { (started.elapsed() * 20).clamp(LOOK_EVERY, MAX_PAUSE) };
        self.due = Instant::now() + pause;
        Some(true)
    }
}
