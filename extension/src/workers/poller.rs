//! A copier's one read of a source without WAL. It leaves when that is over, and with it goes
//! whatever the source's functions and foreign servers have left in its session.
//!
//! The query holds its locks while the sidecar keeps it waiting, so the recorder ends a copier that
//! is in anyone's way.

use std::cell::Cell;

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::position::Snapshot;
use bq_cdc_protocol::scan::{Answer, Began, Order, Polled, Reached, Scope};
use pgrx::PgSqlErrorCode;
use serde::Deserialize;

use super::connection::Connection;
use crate::ipc::link::LinkError;
use crate::pg::display::Display;
use crate::pg::error::{self, Raised};
use crate::pg::query::Failure;
use crate::pg::relation::Lock;
use crate::pg::settings;
use crate::pg::spi::Access;
use crate::pg::transaction::{self, Transaction};
use crate::pg::{process, text, wal};
use crate::source::filter;
use crate::source::query::{self, Halt, Read, Source};
use crate::store::{SourceTable, Store};

/// The answer of `bq_cdc._polled_source`.
#[derive(Deserialize)]
struct Facts {
    definition: String,
    parts: String,
    display: Display,
    /// It reads through mysql_fdw, which takes a lost connection or a large BLOB for the end of the rows.
    may_end_early: bool,
    /// A statement that fails as a read does.
    probe: String,
}

pub fn run(store: Store, table: &SourceTable, connection: &Connection) {
    // Well below the usual deadlock_timeout, so that no application's statement becomes the victim.
    process::pin(c"lock_timeout", c"300ms");
    // An error's detail and context can quote a row, or a foreign server's options.
    process::pin(c"log_error_verbosity", c"terse");
    // The sidecar notices a read that hangs.
    process::stop_heartbeat();
    if !matches!(connection.connect(None).and_then(|()| connection.receive()), Ok(Order::Begin(_))) {
        return;
    }
    let (has_started, probe) = (Cell::new(false), Cell::new(String::new()));
    let work = || {
        let facts: Option<Facts> = store.call("_polled_source", Access::Read, &table.id).flatten();
        let facts = facts.ok_or(Halt::Sink(LinkError::Closed))?;
        probe.set(facts.probe.clone());
        read(table, facts, connection, &has_started)
    };
    let explain = |failure: &Failure| explain(failure, has_started.get(), &probe.take());
    let last_words = |raised: &Raised| {
        let _ = connection.send(&explain(&Failure { raised: raised.clone(), ran_as: None }), &[]);
    };
    let _ = match error::exiting(work, last_words) {
        Ok(answer) => connection.send(&answer, &[]),
        Err(Halt::Refused(refusal)) => connection.send(&Answer::Failed(refusal.into()), &[]),
        Err(Halt::Failed(failure)) => connection.send(&transaction::run(|| explain(&failure)), &[]),
        Err(Halt::Sink(_)) => Ok(()),
    };
}

fn read(
    table: &SourceTable,
    facts: Facts,
    connection: &Connection,
    has_started: &Cell<bool>,
) -> Result<Answer, Halt<LinkError>> {
    let (_transaction, time) = (Transaction::begin(), process::now());
    let Some(_lock) = Lock::attempt(table.relation) else { return Ok(Answer::Busy(None)) };
    filter::watch_copy(table).map_err(Halt::Refused)?;
    let mut source = Source::open(table, &facts.display).map_err(Halt::Refused)?;
    let began = Began {
        snapshot: Snapshot { xmax: 0, running: Vec::new(), wal_end: wal::flushed(), time },
        export: None,
        schema: source.schema().clone(),
        relation_info: source.info(),
        leaves: Vec::new(),
        range_blocks: 1,
        resyncs: table.resyncs,
        polled: Some(Polled {
            definition: facts.definition,
            parts: facts.parts + &facts.display.describe(),
            scale: source.scale(),
            max_stall_s: settings::max_copy_stall().as_secs(),
        }),
    };
    connection.send(&Answer::Began(Box::new(began)), &[]).map_err(Halt::Sink)?;
    let read = match connection.receive().map_err(Halt::Sink)? {
        Order::Read(Scope::Everything) => Read::EVERYTHING,
        Order::Read(Scope::Since { from, with_earlier }) => Read { from, is_increment: true, with_earlier },
        _ => return Err(Halt::Sink(LinkError::Closed)),
    };
    let on_start = || has_started.set(true);
    let expected = if facts.may_end_early { source.count(read, on_start).map_err(Halt::Failed)? } else { 0 };
    let (count, highest) = source.scan(read, on_start, |rows| connection.send(&Answer::Rows, rows))?;
    // The second count is for rows that were deleted between the first and the scan.
    let is_short = count < expected && count < source.count(read, on_start).map_err(Halt::Failed)?;
    let short = Problem::new(
        "it gives fewer rows than it counts",
        "mysql_fdw stops without an error at a BLOB that is too large for it. Give that column to exclude_columns.",
    );
    Ok(if is_short {
        Answer::Busy(Some(short))
    } else {
        Answer::Done(Reached { highest, ..Reached::default() })
    })
}

/// Once rows flow, an error's message can quote one. Only its name is passed on then.
fn explain(failure: &Failure, has_started: bool, probe: &str) -> Answer {
    use PgSqlErrorCode::*;
    let raised = &failure.raised;
    let quotes_no_row = matches!(
        raised.code,
        ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION | ERRCODE_FDW_UNABLE_TO_ESTABLISH_CONNECTION
    );
    let message = match raised.code {
        ERRCODE_LOCK_NOT_AVAILABLE => return Answer::Busy(None),
        _ if quotes_no_row || !has_started => text::storable(&raised.message),
        _ => format!("its query failed with {}", raised.condition()),
    };
    let rights = query::rights_hint(failure).map_or_else(String::new, |hint| hint + " ");
    Answer::Failed(Problem::new(
        message,
        format!("{rights}bq_cdc keeps trying. To see the whole error, run: {probe}"),
    ))
}
