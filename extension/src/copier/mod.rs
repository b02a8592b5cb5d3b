//! A copier: reads one table for the sidecar, which says what to read.
//!
//! The copier that takes a history's snapshot keeps it until the copy is complete, also while the
//! sidecar is away. Any other has nothing worth keeping, and exits with its connection.

mod reader;

use std::cell::RefCell;
use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::{self, FromCopier, Order, Problem};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::reader::{Reader, Stop};
use crate::link::{Link, LinkError};
use crate::pg::process::{self, Role};
use crate::pg::{invalidation, shared, wal};
use crate::store::Store;
use crate::{failover, poll, settings};

pub fn run(database: u32, table: TableId) {
    process::begin(Role::Copier(table), database);
    invalidation::watch();
    let Some(store) = Store::open() else { return };
    let source = store.source_tables().into_iter().flatten().find(|source| source.id == table);
    let Some(source) = source else { return };
    let line = Line { database, table, connection: RefCell::new(None), progress_at: Instant::now().into() };
    if source.polling.is_some() {
        return poll::run(store, &source, &line);
    }
    let mut reader = Reader::new(&source);
    let last_words = |problem: Problem| {
        let message = match reader::is_importing() {
            true => FromCopier::Void(reader::SNAPSHOT_LOST.into()),
            false => FromCopier::Failed(problem),
        };
        let _ = line.send(&message, &[]);
    };
    process::observing_errors(|| serve(&line, &mut reader), last_words);
}

fn serve(line: &Line, reader: &mut Reader) {
    while line.connect(reader.export()).and_then(|()| obey(line, reader)).is_err() {
        line.connection.take();
        process::housekeeping();
        if reader.export().is_none() {
            return;
        } else if line.is_stalled() {
            return pgrx::log!(
                "bq_cdc gave up the snapshot of a copy that stalled for bq_cdc.max_copy_stall"
            );
        }
        process::sleep(Duration::from_millis(100));
    }
}

/// Carries out orders until told to leave.
fn obey(line: &Line, reader: &mut Reader) -> Result<(), LinkError> {
    loop {
        let outcome = match line.receive()? {
            Order::Begin { is_repair } => reader.begin(is_repair),
            Order::FindLastRow { leaves, under } => reader.find_last_row(&leaves, &under, line),
            Order::Copy { .. } if reader.export().is_none() && line.is_crowding() => return Ok(()),
            Order::Copy { leaf, after, end, under } => reader.copy(leaf, after, end, under.as_ref(), line),
            Order::Stay => continue,
            Order::Leave => return Ok(()),
        };
        match outcome {
            Ok(answer) => line.send(&answer, &[])?,
            Err(Stop::Void(reason)) => line.send(&FromCopier::Void(reason.into()), &[])?,
            Err(Stop::Refused(refusal)) => line.send(&FromCopier::Failed(refusal.into()), &[])?,
            Err(Stop::Link(error)) => return Err(error),
        }
    }
}

/// The connection to the sidecar, and how long nothing has moved on it.
pub struct Line {
    database: u32,
    table: TableId,
    connection: RefCell<Option<(Link, u64)>>,
    progress_at: std::cell::Cell<Instant>,
}

impl Line {
    fn is_stalled(&self) -> bool {
        self.progress_at.get().elapsed() > settings::max_copy_stall()
    }

    fn is_crowding(&self) -> bool {
        shared::read(self.database).crowding == Some(self.table)
    }

    fn is_worth_waiting(&self, session: u64) -> bool {
        process::housekeeping();
        shared::read(self.database).session == session && !self.is_stalled()
    }

    pub fn connect(&self, export: Option<String>) -> Result<(), LinkError> {
        let session =
            Some(shared::read(self.database).session).filter(|&token| token != 0).ok_or(LinkError::Closed)?;
        let role = message::Role::Copier { table: self.table, export };
        self.connection
            .replace(Some((Link::join(session, role, || self.is_worth_waiting(session))?, session)));
        Ok(())
    }

    pub fn send(&self, message: &impl Serialize, payload: &[u8]) -> Result<(), LinkError> {
        let mut connection = self.connection.borrow_mut();
        let (link, session) = connection.as_mut().ok_or(LinkError::Closed)?;
        // Rows that a promoted standby lacks must never be in BigQuery.
        let seen = wal::flushed();
        while !payload.is_empty() && failover::horizon() < seen {
            process::sleep(Duration::from_millis(2));
            if !self.is_worth_waiting(*session) {
                return Err(LinkError::Silent);
            }
        }
        link.send(message, &[payload], || self.is_worth_waiting(*session))?;
        self.progress_at.set(Instant::now());
        Ok(())
    }

    pub fn receive<M: DeserializeOwned>(&self) -> Result<M, LinkError> {
        let mut connection = self.connection.borrow_mut();
        let (link, session) = connection.as_mut().ok_or(LinkError::Closed)?;
        loop {
            if let Some(order) = link.receive()? {
                self.progress_at.set(Instant::now());
                return Ok(order);
            } else if !self.is_worth_waiting(*session) {
                return Err(LinkError::Silent);
            }
            link.wait(Duration::from_millis(100));
        }
    }

    /// Waits a little for a lock, unless the sidecar has lost interest.
    fn pause(&self) -> Result<(), LinkError> {
        process::sleep(Duration::from_millis(10));
        let mut connection = self.connection.borrow_mut();
        let (link, session) = connection.as_mut().ok_or(LinkError::Closed)?;
        match link.receive::<Order>()? {
            None if self.is_worth_waiting(*session) => Ok(()),
            _ => Err(LinkError::Silent),
        }
    }
}
