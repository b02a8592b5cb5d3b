//! The parts of the SQL functions that SQL cannot do. They run in users' sessions.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::names;
use pgrx::pg_sys::panic::ErrorReport;
use pgrx::{PgLogLevel, PgSqlErrorCode};
use serde::{Deserialize, Serialize};

use crate::describe::{Refusal, Table};
use crate::pg::relation::Lock;
use crate::pg::spi::{self, Access};
use crate::pg::{hooks, process, shared, slot, transaction, wal};
use crate::store::{Config, Override};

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

#[derive(Default, Serialize)]
pub struct Inspection {
    /// Why the table cannot be replicated at all.
    refusal: Option<Refusal>,
    /// Why it cannot be a mirror.
    keyless: Option<Refusal>,
    warnings: Vec<Problem>,
    bq_name: String,
    overrides: Vec<Override>,
}

/// The arguments of `add_table` that are checked here.
#[derive(Default, Deserialize)]
pub struct Request {
    bq_name: Option<String>,
    column_types: BTreeMap<String, String>,
}

pub fn inspect(relation: u32, Request { bq_name, column_types }: Request) -> Inspection {
    let _lock = Lock::wait_for(relation);
    let table = match Table::open(relation) {
        Ok(table) => table,
        Err(refusal) => return Inspection { refusal: Some(refusal), ..Default::default() },
    };
    let usual = names::table_name(&table.root.schema_name(), &table.root.name());
    let refusal = bq_name.as_ref().filter(|name| !names::is_table_name(name)).map(|_| Refusal {
        sqlstate: "22023",
        detail: format!(
            "bq_name must have 1 to {} bytes of letters, digits, underscores, dashes and spaces.",
            names::MAX_TABLE_NAME_BYTES
        ),
        hint: format!("Leave it out, or give another: bq_name => '{usual}'"),
    });
    let (overrides, refusal) =
        table.overrides(&column_types).map_or_else(|bad| (Vec::new(), Some(bad)), |good| (good, refusal));
    let bq_name = bq_name.unwrap_or(usual);
    Inspection { refusal, keyless: table.key().err(), warnings: table.warnings(), bq_name, overrides }
}

/// Waits until everything committed so far is in BigQuery. At the timeout, says what is missing.
pub fn wait(timeout: Duration) -> Option<Problem> {
    let started = Instant::now();
    let config: Config = spi::call("_config", Access::Read, &());
    refuse_to_wait_for_ourselves(&config);
    if config.tables.is_empty() {
        return None;
    }
    let target = wal::flush_all();
    let mut pause = Duration::from_millis(2);
    loop {
        // In this order: a table that fell out of step before `delivered` says so by now.
        let entry = shared::read(process::database());
        let behind = target.since(entry.delivered);
        let expired = started.elapsed() >= timeout;
        if behind == 0 || expired {
            let unready: Vec<String> = spi::call("_unready", Access::Read, &());
            if behind == 0 && unready.is_empty() {
                return None;
            } else if expired {
                return Some(awaited(&entry, &unready, behind));
            }
        }
        process::wake(entry.decoder);
        process::sleep(pause.min(timeout.saturating_sub(started.elapsed())));
        pause = (pause * 2).min(Duration::from_millis(20));
    }
}

fn refuse_to_wait_for_ourselves(config: &Config) {
    let (message, detail, hint) = if wal::in_recovery() {
        ("cannot wait for BigQuery on a standby", "bq_cdc runs on the primary.", "Connect to the primary.")
    } else if hooks::has_uncommitted_changes() {
        (
            "cannot wait for BigQuery in the transaction that changed bq_cdc's configuration",
            "The workers see the change only once it is committed.",
            "Run: COMMIT; SELECT bq_cdc.wait_for_sync();",
        )
    } else if config.slot.is_none() && !config.tables.is_empty() && transaction::has_written() {
        (
            "cannot wait for BigQuery in a transaction that has written",
            "The replication slot is being created, which waits for this transaction to end.",
            "Run: COMMIT; SELECT bq_cdc.wait_for_sync();",
        )
    } else {
        return;
    };
    ErrorReport::new(PgSqlErrorCode::ERRCODE_ACTIVE_SQL_TRANSACTION, message, "wait_for_sync")
        .set_detail(detail)
        .set_hint(hint)
        .report(PgLogLevel::ERROR);
}

fn awaited(entry: &shared::Database, unready: &[String], behind: u64) -> Problem {
    const LISTED: usize = 5;
    let what = match unready.len() {
        0 if entry.delivered.0 == 0 => "the replication slot".into(),
        0 => format!("{behind} bytes of WAL"),
        1..=LISTED => unready.join(", "),
        count => format!("{} and {} more tables", unready[..LISTED].join(", "), count - LISTED),
    };
    match problem(entry).or_else(|| entry.warning.get()) {
        Some(cause) => Problem::new(format!("Still waiting for {what}; {}.", cause.message), cause.hint),
        None => Problem::new(format!("Still waiting for {what}."), "Run: SELECT * FROM bq_cdc.tables;"),
    }
}
