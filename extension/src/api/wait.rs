//! The wait of `bq_cdc.wait_for_sync`.

use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::Problem;
use pgrx::pg_sys::panic::ErrorReport;
use pgrx::{PgLogLevel, PgSqlErrorCode};
use serde::Deserialize;
use serde_json::json;

use crate::api::arrival::Arrival;
use crate::api::reads::Reads;
use crate::pg::spi::{self, Access};
use crate::pg::{hooks, process, shared, text, transaction, wal};
use crate::store::{self, Config};
use crate::workers::health::live;

const NOTICE_EVERY: Duration = Duration::from_secs(2);
/// A notice that says nothing new comes only this often.
const REPEAT_EVERY: Duration = Duration::from_secs(30);
/// The pause between two notices is at least this share of the wait so far, so a long wait prints few.
const PAUSE_SHARE: u32 = 2;

/// For what changes a table's state unannounced.
const ASK_EVERY: Duration = Duration::from_millis(500);

/// The answer of `bq_cdc._unready`.
#[derive(Deserialize)]
struct Tables {
    /// Those that are followed in the WAL.
    replicated: Vec<TableId>,
    polled: Vec<TableId>,
    /// With the new tables of followed schemas.
    expected: usize,
    unready: Vec<String>,
}

/// Waits until everything committed so far is in BigQuery, or else all of that in these relations.
/// At the timeout, says what is missing.
pub fn wait(timeout: Duration, relations: Option<Vec<u32>>) -> Option<Problem> {
    let started = Instant::now();
    if let Some(problem) = store::version_problem() {
        return Some(problem);
    }
    let config: Config = spi::call("_config", Access::Read, &());
    refuse_to_wait_for_ourselves(&config, "wait_for_sync");
    let mut reads = Reads::after_now(&config.tables);
    // A table that this transaction has created cannot be added before it ends.
    let question =
        json!({ "new_tables": !transaction::has_written(), "reads": reads.demand, "relations": relations });
    let target = wal::flush_all();
    let mut arrival = relations.map(|_| {
        let chosen: Tables = spi::call("_unready", Access::Read, &question);
        reads.demand.tables.retain(|id| chosen.polled.contains(id));
        Arrival::new(chosen.replicated, target)
    });
    let mut notices = Notices { started, looked_at: started, said_at: started, said: String::new() };
    let (mut pause, mut asked) = (Duration::from_millis(2), None);
    loop {
        reads.request();
        // In this order: a table that fell out of step before `delivered` says so by now.
        let (entry, round) = (shared::await_progress(process::database()), Instant::now());
        let mut behind = target.since(entry.delivered);
        if behind > 0 && arrival.as_mut().is_some_and(Arrival::has_come) {
            behind = 0;
        }
        let has_slot = entry.delivered.0 != 0;
        let expired = started.elapsed() >= timeout;
        let facts = (entry.epoch, entry.turns, has_slot);
        let is_known =
            asked.is_some_and(|(then, at): (_, Instant)| then == facts && at.elapsed() < ASK_EVERY);
        let may_be_done = behind == 0 || !has_slot || config.tables.is_empty();
        if may_be_done && !is_known || expired || notices.is_due() {
            asked = may_be_done.then_some((facts, round));
            let tables: Tables = spi::call("_unready", Access::Read, &question);
            if let Some(outdated) = arrival.as_mut().filter(|arrival| !arrival.is_of(&tables.replicated)) {
                // One has been swapped or moved, and so has another id.
                (*outdated, asked) = (Arrival::new(tables.replicated.clone(), target), None);
            } else if tables.unready.is_empty() && (behind == 0 || tables.replicated.is_empty()) {
                return None;
            }
            let awaited = || awaited(&tables.unready, has_slot.then_some(behind));
            if expired {
                return Some(awaited());
            } else if notices.is_due() {
                notices.report(&tables, awaited().message);
            }
        }
        // However many tables there are, asking takes at most a fifth of the time.
        let rest = pause.max(round.elapsed() * 4).min(NOTICE_EVERY);
        process::sleep(rest.min(timeout.saturating_sub(started.elapsed())));
        pause = (pause * 2).min(Duration::from_millis(10));
    }
}

struct Notices {
    started: Instant,
    looked_at: Instant,
    said_at: Instant,
    said: String,
}

impl Notices {
    fn is_due(&self) -> bool {
        self.looked_at.elapsed() >= NOTICE_EVERY.max((self.looked_at - self.started) / PAUSE_SHARE)
    }

    fn report(&mut self, tables: &Tables, detail: String) {
        self.looked_at = Instant::now();
        if detail == self.said && self.said_at.elapsed() < REPEAT_EVERY {
            return;
        }
        let ready = tables.expected.saturating_sub(tables.unready.len());
        let message = format!("waiting for BigQuery: {ready} of {} tables are ready", tables.expected);
        ErrorReport::new(PgSqlErrorCode::ERRCODE_SUCCESSFUL_COMPLETION, message, "wait_for_sync")
            .set_detail(text::storable(&detail))
            .report(PgLogLevel::NOTICE);
        (self.said, self.said_at) = (detail, self.looked_at);
    }
}

/// `function` is the SQL function that is about to wait.
pub fn refuse_to_wait_for_ourselves(config: &Config, function: &'static str) {
    let commit_first = format!("Run: COMMIT; SELECT bq_cdc.{function}();");
    let (message, detail, hint) = if wal::in_recovery() {
        ("cannot wait for BigQuery on a standby", "bq_cdc runs on the primary.", "Connect to the primary.")
    } else if hooks::has_uncommitted_changes() {
        (
            "cannot wait for BigQuery in the transaction that changed bq_cdc's configuration",
            "The workers see the change only once it is committed.",
            commit_first.as_str(),
        )
    } else if config.slot.is_none()
        && config.tables.iter().any(|table| table.polling.is_none())
        && transaction::has_written()
    {
        (
            "cannot wait for BigQuery in a transaction that has written",
            "The replication slot is being created, which waits for this transaction to end.",
            commit_first.as_str(),
        )
    } else {
        return;
    };
    ErrorReport::new(PgSqlErrorCode::ERRCODE_ACTIVE_SQL_TRANSACTION, message, function)
        .set_detail(detail)
        .set_hint(hint)
        .report(PgLogLevel::ERROR);
}

/// `behind` is in bytes of WAL, and `None` while there is no slot.
fn awaited(unready: &[String], behind: Option<u64>) -> Problem {
    const LISTED: usize = 5;
    let what = match (unready.len(), behind) {
        (0, None) => "the replication slot".into(),
        (0, Some(behind)) => format!("{behind} bytes of WAL"),
        (1..=LISTED, _) => unready.join(", "),
        (count, _) => format!("{} and {} more tables", unready[..LISTED].join(", "), count - LISTED),
    };
    let live = live();
    match live.problem.or(live.warning) {
        Some(cause) => Problem::new(format!("Still waiting for {what}; {}.", cause.message), cause.hint),
        None => Problem::new(format!("Still waiting for {what}."), "Run: TABLE bq_cdc.diagnosis;"),
    }
}
