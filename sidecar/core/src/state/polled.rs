//! How far a polled source has been read, and when it is read next.

use std::time::Duration;

use bq_cdc_protocol::poll::Polling;
use serde::{Deserialize, Serialize};

use super::cursor::Cursor;

/// Times are in microseconds since 2000. `bq_cdc._is_read` and `bq_cdc.problems` read some of it by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Polled {
    /// When the last complete read began.
    pub read_at: Option<i64>,
    /// The calls of `bq_cdc.resync` that came before it.
    pub resyncs: i64,
    /// What the source's definition and its parts were in that read.
    pub definition: String,
    pub parts: String,
    pub cursor: Cursor,
    /// The first section of the highest sequence number that BigQuery may have.
    pub sequence: u64,
    /// When the last read began that was a copy or a reconciliation.
    pub reconciled_at: Option<i64>,
    /// The last reconciliation found rows that the cursor should have.
    pub has_missed: bool,
}

/// A clock that was set back counts as one that went on.
fn left(since: Option<i64>, period_s: u64, now: i64) -> Duration {
    let passed = since.map_or(Duration::MAX, |since| Duration::from_micros(now.abs_diff(since)));
    Duration::from_secs(period_s).saturating_sub(passed)
}

impl Polled {
    pub fn is_reconciliation_due(&self, polling: &Polling, now: i64) -> bool {
        polling.reconcile_every_s.is_some_and(|period| left(self.reconciled_at, period, now).is_zero())
    }

    pub fn time_to_next_read(&self, polling: &Polling, now: i64) -> Duration {
        let reconciliation = polling.reconcile_every_s.map(|period| left(self.reconciled_at, period, now));
        left(self.read_at, polling.every_s, now).min(reconciliation.unwrap_or(Duration::MAX))
    }
}
