//! Gives up any slot of ours that stays past its limits, whatever has become of its database.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::position::Lsn;

use crate::pg::shared::{self, Notice};
use crate::pg::{process, slot, wal};
use crate::workers::{health, limits};

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// How long a slot may stay over a limit while its recorder evicts the lagging tables.
const GRACE: Duration = Duration::from_secs(30);
/// Otherwise, time for a recorder and a sidecar that are just starting to meet.
const SHORT_GRACE: Duration = Duration::from_secs(2);
/// How long the process that has the slot gets to end, before the other slots have their turn again.
const RELEASE_LIMIT: Duration = Duration::from_secs(1);

pub struct SlotGuard {
    due: Instant,
    over_since: HashMap<u32, Instant>,
    /// For the databases that have no recorder to tell yet.
    losses: HashMap<u32, (Lsn, Notice)>,
}

impl SlotGuard {
    pub fn new() -> Self {
        Self { due: Instant::now(), over_since: HashMap::new(), losses: HashMap::new() }
    }

    pub fn enforce(&mut self, databases: &[u32]) {
        let started = Instant::now();
        if started >= self.due {
            self.losses.retain(|database, _| databases.contains(database));
            let before = std::mem::take(&mut self.over_since);
            for &database in databases {
                self.inspect(database, before.get(&database).copied());
            }
            // A transaction with many subtransactions has as many spill files to measure.
            self.due = Instant::now() + (started.elapsed() * 10).clamp(LOOK_EVERY, SHORT_GRACE);
        }
    }

    /// Lets the database's recorder know why its slot is gone, if it is by our doing.
    pub fn explain(&self, database: u32) {
        if let Some(&loss) = self.losses.get(&database) {
            shared::update(database, |entry| entry.slot_loss = loss);
        }
    }

    fn inspect(&mut self, database: u32, over_since: Option<Instant>) {
        let Some(slot) = slot::inspect_in(database).filter(|slot| slot.ours) else { return };
        let spilled = slot::spilled_bytes(database);
        shared::update(database, |entry| entry.spilled = spilled);
        let Some(usage) = limits::usage(&slot, spilled).filter(|usage| usage.share > 1.0) else { return };
        let since = over_since.unwrap_or_else(Instant::now);
        if since.elapsed() < if health::can_evict(database) { GRACE } else { SHORT_GRACE } {
            self.over_since.insert(database, since);
            return;
        }
        let reason = format!("the slot retained more than {}", usage.limit);
        self.losses.insert(database, (wal::flushed(), Notice::new(Some(&Problem::new(&reason, "")))));
        self.explain(database);
        if drop_slot(database) {
            pgrx::warning!(
                "bq_cdc dropped the replication slot \"{}\", because {reason}",
                slot::name_in(database)
            );
        } else {
            self.over_since.insert(database, since);
        }
    }
}

/// False if the process that has the slot does not end.
fn drop_slot(database: u32) -> bool {
    let started = Instant::now();
    if let Some(user) = slot::inspect_in(database).and_then(|slot| slot.user) {
        process::terminate(user);
    }
    while !slot::discard_own(database) {
        if started.elapsed() > RELEASE_LIMIT {
            return false;
        }
        process::sleep(Duration::from_millis(10));
    }
    true
}
