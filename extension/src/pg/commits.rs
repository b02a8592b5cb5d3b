//! Relates times to positions in the WAL.
//!
//! A transaction reads the clock just before it writes its commit record, and holds checkpoints off from before that
//! until it is done. So once all that held them off at some time are done, every earlier commit is in the WAL.

use bq_cdc_protocol::position::Moment;
use pgrx::pg_sys::{self, VirtualTransactionId};

use super::{compat, process, wal};

/// COMMIT PREPARED reads the clock a little earlier, and a commit shows in the catalog a little later.
const MARGIN_MICROS: i64 = 100_000;

/// The transactions that were committing at one time.
pub struct Committing {
    time: i64,
    transactions: Vec<VirtualTransactionId>,
}

impl Committing {
    pub fn now() -> Self {
        let (time, mut count) = (process::now(), 0);
        // SAFETY: Postgres allocates an array, and says how many it has put there.
        let transactions = unsafe {
            let found = compat::delaying_checkpoint(&mut count);
            let transactions = std::slice::from_raw_parts(found, count as usize).to_vec();
            pg_sys::pfree(found.cast());
            transactions
        };
        Self { time, transactions }
    }

    /// `None` while one of them may lack its record. Its time is no later than `limit`.
    pub fn moment(&mut self, limit: i64) -> Option<Moment> {
        (!compat::still_delay_checkpoint(&mut self.transactions))
            .then(|| Moment { lsn: wal::flush_all(), time: self.time.min(limit) - MARGIN_MICROS })
    }
}
