//! The launcher: keeps a recorder running in each database that has work, and every slot within its limits.
//!
//! Only a process inside a database can tell whether it has work. So each database gets a recorder
//! once, which leaves at once if there is nothing to do, and again whenever a session wakes it.

mod slot_guard;

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use self::slot_guard::SlotGuard;
use super::health;
use crate::pg::process::{self, Child, Role};
use crate::pg::shared::{self, Notice};
use crate::pg::{catalog, slot, transaction};

const TICK: Duration = Duration::from_millis(500);
const RESTART_DELAY: Duration = Duration::from_secs(1);

pub fn run() {
    process::begin(Role::Launcher, 0);
    shared::announce_launcher();
    let (mut visited, mut visited_at) = (HashSet::new(), Instant::now());
    let (mut guard, mut recorders) = (SlotGuard::new(), HashMap::<u32, Child>::new());
    loop {
        process::housekeeping();
        let databases = transaction::run(catalog::databases);
        guard.enforce(&databases.iter().map(|&(oid, _)| oid).collect::<Vec<_>>());
        let open: HashSet<u32> =
            databases.iter().filter(|(_, is_open)| *is_open).map(|&(oid, _)| oid).collect();
        let has_overflowed = shared::take_overflow();
        visited.retain(|database| open.contains(database) && !has_overflowed);

        // One at a time, so that a cluster with many databases does not run out of workers.
        // Those with a slot come first, since they cannot wait.
        let is_starting = |&database: &u32| !shared::read(database).is_at_work;
        if (visited_at.elapsed() > RESTART_DELAY || !shared::wanted().iter().any(is_starting))
            && let Some(&database) =
                open.difference(&visited).min_by_key(|&&oid| (slot::inspect_in(oid).is_none(), oid))
            && shared::wake(database)
        {
            visited.insert(database);
            visited_at = Instant::now();
        }

        recorders.retain(|_, child| !child.has_ended());
        for database in shared::wanted() {
            let entry = shared::read(database);
            let has_just_started =
                process::now().abs_diff(entry.started_at) < RESTART_DELAY.as_micros() as u64;
            if entry.recorder != 0 || recorders.contains_key(&database) || has_just_started {
                continue;
            } else if !open.contains(&database) {
                // It may be newer than our list. If so, it is visited like any new database.
                visited.remove(&database);
                shared::forget(database, entry.epoch);
            } else if !transaction::is_claimed(database) {
                guard.explain(database);
                recorders.extend(start_recorder(database).map(|child| (database, child)));
            }
        }
        process::sleep(TICK);
    }
}

fn start_recorder(database: u32) -> Option<Child> {
    shared::update(database, |entry| entry.started_at = process::now());
    let child = Child::start(Role::Recorder, database);
    if child.is_none() {
        let notice = Notice::new(Some(&health::no_free_worker("recorder")));
        shared::update(database, |entry| entry.recorder_problem = notice);
    }
    child
}
