//! The streams and connections of one table.
//!
//! Its lanes hand them on to its next ones, so a copy of any size takes only as many as it uses at once.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery_types::ErrorKind;
use bytes::Bytes;
use parking_lot::Mutex;

use crate::encode::Plan;
use crate::lanes::Allowance;
use crate::time::Time;

/// BigQuery lets an unused stream expire, so an older one is not used again.
const MAX_IDLE: Duration = Duration::from_secs(3600);

/// How appends leave. None of its methods waits.
pub trait Transport {
    type Connection: Connection;

    /// A connection to this stream. Without one, it is to the default stream, and may be shared with other tables.
    fn connect(&self, plan: &Plan, stream: Option<&str>) -> Self::Connection;

    /// How long an answer may take.
    fn timeout(&self) -> Duration;

    /// How long a lane keeps a stream that it does not use.
    fn max_idle(&self) -> Duration;

    /// For the metrics: an append was acknowledged this long after it was first sent, or it failed.
    fn observe(&self, outcome: Result<Duration, &ErrorKind>);
}

pub trait Connection {
    /// If so, its end or its silence may be another table's fault.
    fn is_shared(&self) -> bool;

    /// Whether BigQuery has answered on it before. A first answer can take seconds longer.
    fn is_warm(&self) -> bool;

    /// Queues a request. Its answer goes to [`super::Writer::handle_answer`].
    fn send(&mut self, offset: Option<u64>, rows: Bytes);
}

/// A connection has one table and one descriptor: those of the plan.
pub(super) struct Line<C> {
    pub plan: Arc<Plan>,
    pub connection: C,
}

/// What a lane leaves behind with nothing in flight.
pub(super) struct Spare<C> {
    /// A history's stream, and the offset at which it ends.
    pub stream: Option<(String, u64)>,
    pub line: Option<Line<C>>,
}

/// Lasts for one attempt, since the table that the streams belong to may be gone in the next.
pub struct Streams<T: Transport> {
    pub(super) transport: T,
    pub(super) allowance: Arc<Allowance>,
    /// The number of lanes that the table's copy has come to.
    pub(super) copy_lanes: Mutex<u16>,
    spares: Mutex<Vec<(Time, Spare<T::Connection>)>>,
}

impl<T: Transport> Streams<T> {
    pub fn new(transport: T, allowance: &Arc<Allowance>) -> Arc<Self> {
        let (allowance, spares) = (Arc::clone(allowance), Mutex::new(Vec::new()));
        Arc::new(Self { transport, allowance, copy_lanes: Mutex::new(1), spares })
    }

    pub(super) fn put(&self, spare: Spare<T::Connection>, now: Time) {
        if spare.stream.is_some() || spare.line.is_some() {
            self.spares.lock().push((now, spare));
        }
    }

    pub(super) fn take(&self, now: Time) -> Option<Spare<T::Connection>> {
        let mut spares = self.spares.lock();
        spares.retain(|&(at, _)| now.since(at) < MAX_IDLE);
        spares.pop().map(|(_, spare)| spare)
    }

    /// Closes the spares' connections, for when no lane is about to open.
    pub fn hang_up(&self) {
        self.spares.lock().retain_mut(|(_, spare)| {
            spare.line = None;
            spare.stream.is_some()
        });
    }
}
