//! A copier's connection to the sidecar, which it keeps only while the session lasts and rows move.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message;
use bq_cdc_protocol::scan::Order;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::failover;
use crate::ipc::link::{Link, LinkError};
use crate::pg::{process, settings, shared, wal};

/// The connection to the sidecar, and how long nothing has moved on it.
pub struct Connection {
    database: u32,
    table: TableId,
    link: RefCell<Option<(Link, u64)>>,
    progress_at: Cell<Instant>,
}

impl Connection {
    pub fn new(database: u32, table: TableId) -> Self {
        Self { database, table, link: RefCell::new(None), progress_at: Instant::now().into() }
    }

    pub fn close(&self) {
        self.link.take();
    }

    pub fn is_stalled(&self) -> bool {
        self.progress_at.get().elapsed() > settings::max_copy_stall()
    }

    pub fn is_crowding(&self) -> bool {
        shared::read(self.database).crowding == Some(self.table)
    }

    /// Whether a copier that has waited for a lock since then should leave, so that another table gets one.
    /// One that keeps a snapshot waits longer, since its copy would start over.
    pub fn must_make_way(&self, since: Instant, keeps_snapshot: bool) -> bool {
        let patience = if keeps_snapshot { Duration::from_secs(5) } else { Duration::from_millis(300) };
        since.elapsed() >= patience && shared::read(self.database).lacks_copiers
    }

    fn is_worth_waiting(&self, session: u64) -> bool {
        process::housekeeping();
        shared::read(self.database).session == session && !self.is_stalled()
    }

    pub fn connect(&self, export: Option<String>) -> Result<(), LinkError> {
        let session =
            Some(shared::read(self.database).session).filter(|&token| token != 0).ok_or(LinkError::Closed)?;
        let role = message::Role::Copier { table: self.table, export };
        self.link.replace(Some((Link::join(session, role, || self.is_worth_waiting(session))?, session)));
        Ok(())
    }

    pub fn send(&self, message: &impl Serialize, payload: &[u8]) -> Result<(), LinkError> {
        let mut connection = self.link.borrow_mut();
        let (link, session) = connection.as_mut().ok_or(LinkError::Closed)?;
        // Rows that a promoted standby lacks must never be in BigQuery.
        let seen = wal::flushed();
        while !payload.is_empty() && failover::standby_flush_lsn() < seen {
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
        let mut connection = self.link.borrow_mut();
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
    pub fn pause(&self) -> Result<(), LinkError> {
        process::sleep(Duration::from_millis(10));
        let mut connection = self.link.borrow_mut();
        let (link, session) = connection.as_mut().ok_or(LinkError::Closed)?;
        match link.receive::<Order>()? {
            None if self.is_worth_waiting(*session) => Ok(()),
            _ => Err(LinkError::Silent),
        }
    }
}
