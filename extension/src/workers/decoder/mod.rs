//! The decoder: reads the slot and sends the replicated tables' changes to the sidecar.
//!
//! It keeps no state worth saving. When its connection ends it exits, and the next one starts from
//! the confirmed position; that is also how the sidecar asks for a replay.

mod definitions;
mod filtering;
mod followed;
mod outbox;
mod routes;
mod tracker;

use std::cell::Cell;
use std::time::Duration;

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::position::Lsn;
use pgrx::PgSqlErrorCode;

use self::outbox::Outbox;
use self::tracker::Tracker;
use super::health;
use crate::pg::decoding::{self, Decoding};
use crate::pg::error::{self, Raised};
use crate::pg::process::{self, Role};
use crate::pg::shared::{self, Notice};
use crate::pg::{invalidation, memory, slot, transaction, wal};
use crate::store::Store;

/// Records to decode between two looks at the clock and the configuration.
const RECORDS_PER_ROUND: usize = 4096;

thread_local! {
    /// Where the record that is being decoded starts, if one is.
    static DECODING_AT: Cell<Option<Lsn>> = const { Cell::new(None) };
}

pub fn run(database: u32) {
    process::begin(Role::Decoder, database);
    error::observing(
        || serve(database),
        |raised| {
            publish(database, Some(health::worker_error(raised)));
            if let Some(position) = DECODING_AT.get().filter(|_| !is_transient(raised)) {
                shared::update(database, |entry| {
                    let (before, failures) = entry.undecodable;
                    entry.undecodable = (position, if before == position { failures + 1 } else { 1 });
                });
            }
        },
    );
}

/// Whether the error is of the moment and not of the WAL: of the connection, of a lock, of a lack of
/// memory or disk space, or of an operator's doing.
fn is_transient(raised: &Raised) -> bool {
    matches!(&raised.class(), b"08" | b"40" | b"53" | b"57")
        || raised.code == PgSqlErrorCode::ERRCODE_LOCK_NOT_AVAILABLE
}

/// Runs work whose errors say nothing about the record that is being decoded.
fn apart_from_the_wal<T>(work: impl FnOnce() -> T) -> T {
    let position = DECODING_AT.take();
    let result = work();
    DECODING_AT.set(position);
    result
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
    if !slot::discard(database) {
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
    store.slot_created(&wal::server_identity(), start)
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
        tracker.watch_locks();
        let flushed = wal::flushed();
        for _ in 0..RECORDS_PER_ROUND {
            if decoding.position() >= flushed {
                break;
            }
            DECODING_AT.set(Some(decoding.position()));
            decoding.step(&mut tracker);
            tracker.outbox.decoded(decoding.position());
        }
        DECODING_AT.set(None);
        let caught_up = decoding.position() >= flushed;
        // An error is over only once the place where it may have struck is behind us.
        if caught_up && entry.decoder_problem.get().is_some() {
            publish(database, None);
            shared::update(database, |entry| entry.undecodable.1 = 0);
        }
        match caught_up {
            true => tracker.outbox.rest(),
            false => tracker.outbox.tick(),
        }
    }
}
