//! What the status views know beyond the tables: shared memory, judged at the moment of asking.
//!
//! A worker that is dead or hangs cannot say so. So the workers publish times, and the reader
//! draws the conclusions.

use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::{Problem, Standing};
use serde::Serialize;

use crate::ipc::link::Link;
use crate::pg::error::Raised;
use crate::pg::heartbeat::{self, Heartbeat};
use crate::pg::process::{self, Role};
use crate::pg::spi::{self, Access};
use crate::pg::{role, shared, slot, wal};
use crate::store::{self, Config};

/// Workers and the sidecar give a sign at least once a second.
pub const SILENCE_MICROS: i64 = 5_000_000;
/// A restart or a reconnect that takes less than this is no fault of any table.
const OUTAGE_MICROS: i64 = 2_000_000;
/// How long a view waits for the sidecar, in a database that has no recorder to say how that is.
const GREETING_LIMIT: Duration = Duration::from_millis(500);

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

/// Why a database rightly has no recorder.
enum Absence {
    /// It has nothing to do, and the sidecar answers.
    Idle,
    Because(Problem),
}

impl Absence {
    fn find() -> Option<Self> {
        if wal::in_recovery() {
            return None;
        }
        // Whoever reads the views may not read our tables.
        let config: Config = match role::switch_to(role::BOOTSTRAP, || {
            store::version_problem().map_or_else(|| Ok(spi::call("_config", Access::Read, &())), Err)
        }) {
            Ok(config) => config,
            Err(problem) => return Some(Self::Because(problem)),
        };
        if config.is_away() {
            return Some(Self::Because(away()));
        }
        let started = Instant::now();
        (!config.has_work()).then(|| match Link::connect(|| started.elapsed() < GREETING_LIMIT) {
            Ok(_) => Self::Idle,
            Err(error) => Self::Because(error.problem()),
        })
    }
}

pub fn away() -> Problem {
    Problem::new(
        "paused, because this database was restored, cloned or promoted, and the original may still be writing",
        "For a test copy, give set_destination another dataset and call bq_cdc.resume. If this server is to take over the \
         BigQuery tables and copy them again, run: SELECT bq_cdc.take_over();",
    )
}

pub fn no_free_worker(role: &str) -> Problem {
    Problem::new(
        format!("no background worker is free for bq_cdc's {role}"),
        "Raise max_worker_processes by 4 and restart the server.",
    )
}

/// For the error that a worker is ending with.
pub fn worker_error(raised: &Raised) -> Problem {
    Problem::new(&raised.message, raised.hint.as_deref().unwrap_or("See the server's log."))
}

/// Whether the database's recorder is well and has a sidecar, and so can make lagging tables let go of the slot.
pub fn can_evict(database: u32) -> bool {
    let is_awake =
        |beat: &Heartbeat| beat.role == Role::Recorder && process::now() - beat.at < SILENCE_MICROS;
    shared::read(database).session != 0 && heartbeat::read(database).iter().any(is_awake)
}

pub fn live() -> Live {
    let (entry, now) = (shared::read(process::database()), process::now());
    let workers: Vec<_> = heartbeat::read(process::database())
        .iter()
        .map(|heartbeat| Worker::judge(heartbeat, &entry, now))
        .collect();
    let hung = |name| workers.iter().filter(|worker| worker.name == name).find_map(|w| w.problem.clone());
    let (hung_recorder, hung_decoder) = (hung("recorder"), hung("decoder"));
    let absence = (entry.recorder == 0 && shared::exists()).then(Absence::find).flatten();
    let sidecar = match entry.session {
        0 if matches!(absence, Some(Absence::Idle)) => "connected",
        0 => "disconnected",
        _ if hung_recorder.is_some() => "unknown",
        _ if entry.sidecar_is_silent => "unresponsive",
        _ => "connected",
    };
    let hangs = hung_recorder.is_some() || hung_decoder.is_some();
    let problem = match absence {
        Some(Absence::Idle) => None,
        Some(Absence::Because(problem)) => Some(problem),
        None => hung_recorder.or_else(|| problem(&entry)).or(hung_decoder),
    };

    let flushed = (!wal::in_recovery()).then(wal::flushed);
    let lag_bytes = flushed.filter(|_| entry.delivered.0 != 0).map(|flushed| flushed.since(entry.delivered));
    let slot = slot::inspect().filter(|slot| !slot.invalidated);
    Live {
        preloaded: shared::exists(),
        version: env!("CARGO_PKG_VERSION"),
        crowded_out: (entry.oid == 0 && shared::is_full()).then_some(shared::MAX_DATABASES),
        home: wal::server_identity(),
        slot_name: slot::name(),
        sidecar,
        lag_bytes,
        lag_micros: lag_bytes.map(|bytes| if bytes == 0 { 0 } else { (now - entry.behind_since).max(0) }),
        retained_wal: flushed.zip(slot).map(|(flushed, slot)| flushed.since(slot.restart)),
        free_wal_space: wal::free_space("pg_wal"),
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
            "Add bq_cdc to shared_preload_libraries and restart the server. Until then, nothing limits the WAL that its slot retains.",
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
    fn judge(&Heartbeat { pid, role, at, .. }: &Heartbeat, entry: &shared::Database, now: i64) -> Self {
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
