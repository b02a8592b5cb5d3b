//! The launcher: keeps a recorder running in each database that has the extension.
//!
//! Only a process inside a database can tell whether it does. So each database gets a recorder
//! once, which leaves at once if there is nothing to do, and again whenever a session wakes it.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use bq_cdc_protocol::message::Problem;

use crate::pg::process::{self, Child, Role};
use crate::pg::shared::{self, Notice};
use crate::pg::{catalog, transaction};

const RESTART_DELAY: Duration = Duration::from_secs(1);

pub fn no_free_worker(role: &str) -> Problem {
    Problem::new(
        format!("no background worker is free for bq_cdc's {role}"),
        "Raise max_worker_processes by 4 and restart the server.",
    )
}

pub fn run() {
    process::begin(Role::Launcher, 0);
    shared::announce_launcher();
    let (mut visited, mut visited_at) = (HashSet::new(), Instant::now());
    let mut recorders: HashMap<u32, (Option<Child>, Instant)> = HashMap::new();
    loop {
        process::housekeeping();
        let databases = transaction::run(catalog::databases);
        visited.retain(|database| databases.contains(database));

        // One at a time, so that a cluster with many databases does not run out of workers.
        let is_starting = |&database: &u32| !shared::read(database).has_extension;
        if (visited_at.elapsed() > RESTART_DELAY || !shared::wanted().iter().any(is_starting))
            && let Some(&database) = databases.iter().find(|database| !visited.contains(*database))
            && shared::wake(database)
        {
            visited.insert(database);
            visited_at = Instant::now();
        }

        let wanted = shared::wanted();
        let is_running = |child: &Option<Child>| child.as_ref().is_some_and(|child| !child.has_ended());
        recorders.retain(|database, (child, _)| wanted.contains(database) || is_running(child));
        for database in wanted {
            let entry = shared::read(database);
            let busy = |(child, since): &(Option<Child>, Instant)| {
                is_running(child) || since.elapsed() < RESTART_DELAY
            };
            if entry.recorder != 0 || recorders.get(&database).is_some_and(busy) {
                continue;
            } else if !databases.contains(&database) {
                // It may be newer than our list. If so, it is visited like any new database.
                visited.remove(&database);
                shared::forget(database, entry.epoch);
            } else if !transaction::is_claimed(database) {
                let child = Child::start(Role::Recorder, database);
                if child.is_none() {
                    let notice = Notice::new(Some(&no_free_worker("recorder")));
                    shared::update(database, |entry| entry.recorder_problem = notice);
                }
                recorders.insert(database, (child, Instant::now()));
            }
        }
        process::sleep(RESTART_DELAY);
    }
}
