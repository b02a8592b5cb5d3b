//! What the status views know beyond the tables: shared memory, judged at the moment of asking.
//!
//! A worker that is dead or hangs cannot say so. So the workers publish times, and the reader
//! draws the conclusions.

use std::time::Duration;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::{Problem, Standing};
use serde::Serialize;

use crate::pg::process::{self, Role};
use crate::pg::pulse::{self, Pulse};
use crate::pg::{shared, slot, wal};

/// Workers and the sidecar give a sign at least once a second.
pub const SILENCE_MICROS: i64 = 5_000_000;
/// A restart or a reconnect that takes less than this is no fault of any table.
const OUTAGE_MICROS: i64 = 2_000_000;

#[derive(Serialize)]
pub struct Live {
    preloaded: bool,
    version: &'static str,
    /// The limit on databases, if others have used it up.
    crowded_out: Option<usize>,
    home: String,
    slot_name: String,
    sidecar: &'static str,
    lag_bytes: Option<u64>,
    lag_micros: Option<i64>,
    retained_wal: Option<u64>,
    free_wal_space: Option<u64>,
    /// What stops every table.
    pub problem: Option<Problem>,
    /// Whether `problem` has lasted long enough to show for each table.
    outage: bool,
    pub warning: Option<Problem>,
    workers: Vec<Worker>,
}

#[derive(Serialize)]
struct Worker {
    pid: i32,
    name: &'static str,
    table_id: Option<TableId>,
    /// Set if it seems to hang.
    problem: Option<Problem>,
}

pub fn live() -> Live {
    let (entry, now) = (shared::read(process::database()), process::now());
    let workers: Vec<_> =
        pulse::read(process::database()).iter().map(|pulse| Worker::judge(pulse, &entry, now)).collect();
    let hung = |name| workers.iter().filter(|worker| worker.name == name).find_map(|w| w.problem.clone());
    let (hung_recorder, hung_decoder) = (hung("recorder"), hung("decoder"));
    let sidecar = match entry.session {
        0 => "disconnected",
        _ if hung_recorder.is_some() => "unknown",
        _ if entry.sidecar_is_silent => "unresponsive",
        _ => "connected",
    };
    let hangs = hung_recorder.is_some() || hung_decoder.is_some();
    let problem = hung_recorder.or_else(|| problem(&entry)).or(hung_decoder);

    let flushed = (!wal::in_recovery()).then(wal::flushed);
    let lag_bytes = flushed.filter(|_| entry.delivered.0 != 0).map(|flushed| flushed.since(entry.delivered));
    let slot = slot::inspect().filter(|slot| !slot.invalidated && slot.restart.0 != 0);
    Live {
        preloaded: shared::exists(),
        version: env!("CARGO_PKG_VERSION"),
        crowded_out: (entry.oid == 0 && shared::is_full()).then_some(shared::MAX_DATABASES),
        home: wal::home(),
        slot_name: slot::name(),
        sidecar,
        lag_bytes,
        lag_micros: lag_bytes.map(|bytes| if bytes == 0 { 0 } else { (now - entry.behind_since).max(0) }),
        retained_wal: flushed.zip(slot).map(|(flushed, slot)| flushed.since(slot.restart)),
        free_wal_space: wal::free_space(),
        outage: hangs || problem.is_some() && now - entry.well_at > OUTAGE_MICROS,
        problem,
        warning: entry.warning.get(),
        workers,
    }
}

/// What the sidecar's metrics say of this database.
pub fn standing() -> Standing {
    let Live { lag_micros, lag_bytes, retained_wal, outage, .. } = live();
    let lag = lag_micros.map(|micros| Duration::from_micros(micros.unsigned_abs()));
    Standing { lag, lag_bytes, retained_wal, has_problem: outage }
}

fn problem(entry: &shared::Database) -> Option<Problem> {
    let (message, hint) = if !shared::exists() {
        (
            "bq_cdc is not loaded at server start",
            "Add bq_cdc to shared_preload_libraries and restart the server.",
        )
    } else if wal::in_recovery() {
        ("this server is a standby", "bq_cdc runs on the primary.")
    } else if let Some(problem) = entry.recorder_problem.get().or_else(|| entry.decoder_problem.get()) {
        return Some(problem);
    } else if entry.recorder == 0 {
        (
            "bq_cdc's workers are not running in this database",
            "They start by themselves. If not, see the server's log.",
        )
    } else {
        return None;
    };
    Some(Problem::new(message, hint))
}

impl Worker {
    fn judge(&Pulse { pid, role, at, .. }: &Pulse, entry: &shared::Database, now: i64) -> Self {
        let (name, table_id) = role.describe();
        // Creating the slot waits for other transactions, and has a warning of its own.
        let may_wait = role == Role::Decoder && entry.confirmed.0 == 0;
        let hangs = now - at > SILENCE_MICROS
            && match scheduler_state(pid) {
                // One long step, such as decoding a large transaction of other tables.
                Some('R') => false,
                Some('T' | 't') => true,
                _ => !may_wait,
            };
        let problem = hangs.then(|| {
            Problem::new(
                format!("bq_cdc's {name} (pid {pid}) has not answered for {} s", (now - at) / 1_000_000),
                format!(
                    "See in pg_stat_activity what it waits for. To start it anew, run: SELECT pg_terminate_backend({pid});"
                ),
            )
        });
        Self { pid, name, table_id, problem }
    }
}

/// The letter that `ps` shows for the process.
fn scheduler_state(pid: i32) -> Option<char> {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}
