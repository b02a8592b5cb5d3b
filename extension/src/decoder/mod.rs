//! The decoder: reads the slot and sends the replicated tables' changes to the sidecar.
//!
//! It keeps no state worth saving. When its connection ends it exits, and the next one starts from
//! the confirmed position; that is also how the sidecar asks for a replay.

mod followed;
mod gate;
mod outbox;
mod tracker;

use std::time::Duration;

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::position::Lsn;

use self::outbox::Outbox;
use self::tracker::Tracker;
use crate::pg::decoding::{self, Decoding};
use crate::pg::process::{self, Role};
use crate::pg::shared::{self, Notice};
use crate::pg::{invalidation, memory, slot, transaction, wal};
use crate::store::Store;

/// Records to decode between two looks at the clock and the configuration.
const RECORDS_PER_ROUND: usize = 4096;

pub fn run(database: u32) {
    process::begin(Role::Decoder, database);
    process::observing_errors(|| serve(database), |problem| publish(database, Some(problem)));
}

fn publish(database: u32, problem: Option<Problem>) {
    shared::update(database, |entry| entry.decoder_problem = Notice::new(problem.as_ref()));
}

fn serve(database: u32) -> Option<()> {
    let session = shared::read(database).session;
    let store = Store::open()?;
    match store.config()?.slot {
        Some(state) => stream(database, session, store, state.confirmed),
        None => create_slot(database, store),
    }
}

fn create_slot(database: u32, store: Store) -> Option<()> {
    publish(database, None);
    if !slot::discard() {
        let message = format!("another process is using the replication slot \"{}\"", slot::name());
        publish(database, Some(Problem::new(message, "End that process; pg_replication_slots names it.")));
        return None;
    }
    let start = decoding::create_slot();
    // A transaction that had written its commit but was not yet visible is in no stream.
    // It must be in every copy, so none may start before it shows.
    for xid in transaction::running() {
        while !transaction::has_finished(xid) {
            process::sleep(Duration::from_millis(10));
        }
    }
    store.slot_created(&wal::home(), start)
}

fn stream(database: u32, session: u64, store: Store, start: Lsn) -> Option<()> {
    invalidation::watch();
    memory::keep_freed();
    let outbox = Outbox::open(database, session, start);
    let mut decoding = Decoding::start(start)?;
    let mut tracker = Tracker::new(outbox, store, slot::inspect()?.restart);
    loop {
        process::housekeeping();
        let entry = shared::read(database);
        tracker.follow();
        let flushed = wal::flushed();
        for _ in 0..RECORDS_PER_ROUND {
            if decoding.position() >= flushed {
                break;
            }
            decoding.step(&mut tracker);
            tracker.outbox.decoded(decoding.position());
        }
        let caught_up = decoding.position() >= flushed;
        // An error is over only once the place where it may have struck is behind us.
        if caught_up && entry.decoder_problem.get().is_some() {
            publish(database, None);
        }
        match caught_up {
            true => tracker.outbox.rest(),
            false => tracker.outbox.tick(),
        }
    }
}
