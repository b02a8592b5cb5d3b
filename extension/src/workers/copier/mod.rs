//! A copier: reads one table for the sidecar, which says what to read.
//!
//! The copier that takes a history's snapshot keeps it until the copy is complete, also while the
//! sidecar is away. Any other has nothing worth keeping, and exits with its connection.

mod reader;

use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::scan::{Answer, Order, Scope};

use self::reader::{Reader, Stop};
use super::connection::Connection;
use super::{health, poller};
use crate::ipc::link::LinkError;
use crate::pg::error::{self, Raised};
use crate::pg::process::{self, Role};
use crate::store::Store;

pub fn run(database: u32, table: TableId) {
    process::begin(Role::Copier(table), database);
    let Some(store) = Store::open() else { return };
    let Some(source) = store.source_table(table) else { return };
    let connection = Connection::new(database, table);
    if source.polling.is_some() {
        return poller::run(store, &source, &connection);
    }
    let mut reader = Reader::new(store, source);
    let last_words = |raised: &Raised| {
        let message = match reader::is_importing() {
            true => Answer::Void(reader::SNAPSHOT_LOST.into()),
            false => Answer::Failed(health::worker_error(raised)),
        };
        let _ = connection.send(&message, &[]);
    };
    error::observing(|| serve(&connection, &mut reader), last_words);
}

fn serve(connection: &Connection, reader: &mut Reader) {
    while connection.connect(reader.export()).and_then(|()| obey(connection, reader)).is_err() {
        connection.close();
        process::housekeeping();
        if reader.export().is_none() {
            return;
        } else if connection.is_stalled() {
            return pgrx::log!(
                "bq_cdc gave up the snapshot of a copy that stalled for bq_cdc.max_copy_stall"
            );
        }
        process::sleep(Duration::from_millis(100));
    }
}

/// Carries out orders until told to leave.
fn obey(connection: &Connection, reader: &mut Reader) -> Result<(), LinkError> {
    let mut busy_since = None;
    loop {
        let outcome = match connection.receive()? {
            Order::Begin(_) if busy_since.is_some_and(|since| connection.must_make_way(since, false)) => {
                return Ok(());
            }
            Order::Begin(known) => reader.begin(&known),
            Order::Read(_) if reader.export().is_none() && connection.is_crowding() => return Ok(()),
            Order::Read(Scope::Blocks { generation, leaf, after, end, under }) => {
                reader.enter(generation);
                reader.copy(leaf, after, end, under.as_ref(), connection)
            }
            Order::Read(Scope::Everything | Scope::Since { .. }) => {
                return Err(FrameError::Malformed("a table with WAL is read by blocks").into());
            }
            Order::Stay => continue,
            Order::Leave => return Ok(()),
        };
        busy_since = matches!(outcome, Ok(Answer::Busy(_))).then(|| busy_since.unwrap_or_else(Instant::now));
        match outcome {
            Ok(answer) => connection.send(&answer, &[])?,
            Err(Stop::Void(reason)) => connection.send(&Answer::Void(reason.into()), &[])?,
            Err(Stop::Refused(refusal)) => connection.send(&Answer::Failed(refusal.into()), &[])?,
            Err(Stop::MakeWay) => return Ok(()),
            Err(Stop::Link(error)) => return Err(error),
        }
    }
}
