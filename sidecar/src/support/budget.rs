//! The memory for rows between the socket and BigQuery's acknowledgement, shared by all tables.
//!
//! Whoever cannot get it stops reading, and the socket holds its worker back.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// What our own columns add to a row, and its place in a batch.
const BYTES_PER_ROW: usize = 256;

/// Counted in kilobytes.
#[derive(Clone)]
struct Account {
    free: Arc<Semaphore>,
    total: u32,
}

#[derive(Clone)]
pub struct Budget {
    all: Account,
    /// Copies leave a quarter to the changes, which hold the slot back while they wait.
    copies: Account,
}

/// Given back when dropped.
pub struct Memory {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Account {
    fn new(total: u32) -> Self {
        Self { free: Arc::new(Semaphore::new(total as usize)), total }
    }

    /// What exceeds the account passes alone.
    async fn take(&self, bytes: usize, rows: usize) -> Option<OwnedSemaphorePermit> {
        let kilobytes = ((bytes + rows * BYTES_PER_ROW) / 1024 + 1).min(self.total as usize);
        Arc::clone(&self.free).acquire_many_owned(kilobytes as u32).await.ok()
    }
}

impl Budget {
    pub fn new(megabytes: u32) -> Self {
        Self { all: Account::new(megabytes * 1024), copies: Account::new(megabytes * 768) }
    }

    pub async fn for_changes(&self, bytes: usize, rows: usize) -> Memory {
        Memory { _permits: [self.all.take(bytes, rows).await, None] }
    }

    pub async fn for_copy(&self, bytes: usize, rows: usize) -> Memory {
        Memory { _permits: [self.copies.take(bytes, rows).await, self.all.take(bytes, rows).await] }
    }

    /// The bytes in use, and the limit.
    pub fn usage(&self) -> (u64, u64) {
        let total = u64::from(self.all.total);
        (total.saturating_sub(self.all.free.available_permits() as u64) * 1024, total * 1024)
    }
}
