//! Each worker's last sign of life, so that a session can tell one that hangs without its help.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pgrx::{PGRXSharedMemory, PgLwLock, pg_guard, pg_shmem_init, pg_sys};

use super::process::{self, Role};
use super::shared;

/// A worker past this many is not watched.
const MAX_WORKERS: usize = 1024;
const BEAT_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub struct Heartbeat {
    pub pid: i32,
    pub role: Role,
    database: u32,
    /// In microseconds since 2000.
    pub at: i64,
}

struct Heartbeats([Option<Heartbeat>; MAX_WORKERS]);

// SAFETY: plain data without pointers, and only touched under the lock.
unsafe impl PGRXSharedMemory for Heartbeats {}

// SAFETY: nothing else in the server uses this name.
static HEARTBEATS: PgLwLock<Heartbeats> = unsafe { PgLwLock::new(c"bq_cdc heartbeats") };

thread_local! {
    /// This worker's place, and when it last wrote there.
    static OWN: Cell<Option<(usize, Instant)>> = const { Cell::new(None) };
}

#[allow(unexpected_cfgs, reason = "the macro names the features of every Postgres version")]
pub(super) fn reserve() {
    pg_shmem_init!(HEARTBEATS = Heartbeats([None; _]));
}

pub(super) fn begin(role: Role, database: u32) {
    let heartbeat = Heartbeat { pid: process::pid(), role, database, at: process::now() };
    if let Some((place, free)) =
        HEARTBEATS.exclusive().0.iter_mut().enumerate().find(|(_, own)| own.is_none())
    {
        *free = Some(heartbeat);
        OWN.set(Some((place, Instant::now())));
    }
}

/// Does nothing in a user's session.
pub(super) fn beat() {
    if let Some((place, _)) = OWN.get().filter(|(_, at)| at.elapsed() >= BEAT_EVERY) {
        OWN.set(Some((place, Instant::now())));
        HEARTBEATS.exclusive().0[place].iter_mut().for_each(|heartbeat| heartbeat.at = process::now());
    }
}

pub(super) fn end() {
    if let Some((place, _)) = OWN.take() {
        HEARTBEATS.exclusive().0[place] = None;
    }
}

/// The workers of the database.
pub fn read(database: u32) -> Vec<Heartbeat> {
    if !shared::exists() {
        return Vec::new();
    }
    HEARTBEATS
        .share()
        .0
        .iter()
        .flatten()
        .filter(|heartbeat| heartbeat.database == database)
        .copied()
        .collect()
}
