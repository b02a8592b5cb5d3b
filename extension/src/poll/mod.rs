//! A copier's one read of a source without WAL. It leaves when that is over, and with it goes
//! whatever the source's functions and foreign servers have left in its session.
//!
//! The query holds its locks while the sidecar keeps it waiting, so the recorder ends a copier that
//! is in anyone's way.

pub mod source;
pub mod wait;

use std::cell::Cell;

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::poll::{Description, FromReader, Read};
use pgrx::PgSqlErrorCode;
use serde::Deserialize;

use self::source::{Halt, Source};
use crate::copier::Line;
use crate::link::LinkError;
use crate::pg::relation::Lock;
use crate::pg::spi::Access;
use crate::pg::transaction::Transaction;
use crate::pg::{process, query, text, wal};
use crate::settings;
use crate::store::{SourceTable, Store};

/// The answer of `bq_cdc._polled_source`.
#[derive(Deserialize)]
struct Facts {
    definition: String,
    /// It reads through mysql_fdw, which takes a lost connection or a large BLOB for the end of the rows.
    may_end_early: bool,
    /// A statement that fails as a read does.
    probe: String,
}

pub fn run(store: Store, table: &SourceTable, line: &Line) {
    // Well below the usual deadlock_timeout, so that no application's statement becomes the victim.
    process::pin(c"lock_timeout", c"300ms");
    // An error's detail and context can quote a row, or a foreign server's options.
    process::pin(c"log_error_verbosity", c"terse");
    // The sidecar notices a read that hangs.
    process::stop_pulse();
    if line.connect(None).is_err() {
        return;
    }
    let (has_started, probe) = (Cell::new(false), Cell::new(String::new()));
    let work = || {
        let facts: Option<Facts> = store.call("_polled_source", Access::Read, &table.id).flatten();
        let facts = facts.ok_or(Halt::Sink(LinkError::Closed))?;
        probe.set(facts.probe.clone());
        read(table, facts, line, &has_started)
    };
    let last_words = |code, message: &str| {
        let _ = line.send(&explain(code, message, has_started.get(), &probe.take()), &[]);
    };
    let _ = match query::exiting_on_error(work, last_words) {
        Ok(answer) => line.send(&answer, &[]),
        Err(Halt::Refused(refusal)) => line.send(&FromReader::Failed(refusal.into()), &[]),
        Err(Halt::Sink(_)) => Ok(()),
    };
}

fn read(
    table: &SourceTable,
    facts: Facts,
    line: &Line,
    has_started: &Cell<bool>,
) -> Result<FromReader, Halt<LinkError>> {
    let (_transaction, time) = (Transaction::begin(), process::now());
    let Some(_lock) = Lock::attempt(table.relation) else { return Ok(FromReader::Busy) };
    let mut source = Source::open(table).map_err(Halt::Refused)?;
    let description = Description {
        schema: source.schema().clone(),
        makeup: source.makeup(),
        definition: facts.definition,
        scale: source.scale(),
        time,
        wal_end: wal::flushed(),
        max_stall_s: settings::max_copy_stall().as_secs(),
    };
    line.send(&FromReader::Described(Box::new(description)), &[]).map_err(Halt::Sink)?;
    let read: Read = line.receive().map_err(Halt::Sink)?;
    let on_start = || has_started.set(true);
    let expected = if facts.may_end_early { source.count(read.from, on_start) } else { 0 };
    let (count, highest) = source.scan(read, on_start, |rows| line.send(&FromReader::Rows, rows))?;
    // The second count is for rows that were deleted between the first and the scan.
    let is_short = count < expected && count < source.count(read.from, on_start);
    Ok(if is_short { FromReader::Short } else { FromReader::Done(highest) })
}

/// Once rows flow, an error's message can quote one. Only its name is passed on then.
fn explain(code: PgSqlErrorCode, message: &str, has_started: bool, probe: &str) -> FromReader {
    use PgSqlErrorCode::*;
    let quotes_no_row = matches!(
        code,
        ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION | ERRCODE_FDW_UNABLE_TO_ESTABLISH_CONNECTION
    );
    let message = match code {
        ERRCODE_LOCK_NOT_AVAILABLE => return FromReader::Busy,
        _ if quotes_no_row || !has_started => text::storable(message),
        _ => {
            let name = format!("{code:?}").trim_start_matches("ERRCODE_").to_lowercase();
            format!("its query failed with {name}")
        }
    };
    FromReader::Failed(Problem::new(
        message,
        format!("bq_cdc keeps trying. To see the whole error, run: {probe}"),
    ))
}
