//! What the workers publish in shared memory, for the status views.

use bq_cdc_protocol::message::Problem;
use serde::Serialize;

use crate::pg::{process, shared, slot, wal};

#[derive(Serialize)]
pub struct Live {
    preloaded: bool,
    /// The limit on databases, if others have used it up.
    crowded_out: Option<usize>,
    home: String,
    slot_name: String,
    sidecar: &'static str,
    lag_bytes: Option<u64>,
    lag_micros: Option<i64>,
    retained_wal: Option<u64>,
    problem: Option<Problem>,
    warning: Option<Problem>,
}

pub fn live() -> Live {
    let entry = shared::read(process::database());
    let flushed = (!wal::in_recovery()).then(wal::flushed);
    let following = flushed.filter(|_| entry.delivered.0 != 0);
    let slot = slot::inspect().filter(|slot| !slot.invalidated && slot.restart.0 != 0);
    Live {
        preloaded: shared::exists(),
        crowded_out: (entry.oid == 0 && shared::is_full()).then_some(shared::MAX_DATABASES),
        home: wal::home(),
        slot_name: slot::name(),
        sidecar: if entry.session == 0 { "disconnected" } else { "connected" },
        lag_bytes: following.map(|flushed| flushed.since(entry.delivered)),
        lag_micros: following
            .map(|_| if entry.behind_since == 0 { 0 } else { process::now() - entry.behind_since }),
        retained_wal: flushed.zip(slot).map(|(flushed, slot)| flushed.since(slot.restart)),
        problem: problem(&entry),
        warning: entry.warning.get(),
    }
}

pub fn problem(entry: &shared::Database) -> Option<Problem> {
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
