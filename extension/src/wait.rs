//! The wait of `bq_cdc.wait_for_sync`.

use std::time::{Duration, Instant};

use bq_cdc_protocol::message::Problem;
use pgrx::pg_sys::panic::ErrorReport;
use pgrx::{PgLogLevel, PgSqlErrorCode};

use crate::live::problem;
use crate::pg::spi::{self, Access};
use crate::pg::{hooks, process, shared, transaction, wal};
use crate::store::Config;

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
