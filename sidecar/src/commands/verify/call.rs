//! What every step of a call needs: how it stops, and how it keeps the user waiting.

use std::pin::pin;
use std::time::Duration;

use bq_cdc_bigquery::{Error, ErrorKind, Rows};
use bq_cdc_core::failure::explain;
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::verify::Order;
use tokio::time::timeout;

use crate::sink::Sink;
use crate::support::link::{Link, LinkError};

/// How often a wait finds out whether the user is still there.
pub const TICK: Duration = Duration::from_millis(25);
/// How long a fault may last before it ends a check. A request takes a moment to get here.
pub const GRACE: Duration = Duration::from_secs(5);

pub enum Stop {
    /// This attempt proves nothing, for the reason given, but another may.
    Again(String),
    Failed(Problem),
    Link(LinkError),
}

impl From<LinkError> for Stop {
    fn from(error: LinkError) -> Self {
        Self::Link(error)
    }
}

impl From<FrameError> for Stop {
    fn from(error: FrameError) -> Self {
        Self::Link(error.into())
    }
}

/// Runs `work`, and keeps telling the user's session what it is. That fails once the user has gone.
pub async fn attend<T>(
    link: &mut Link,
    what: Problem,
    work: impl Future<Output = T>,
) -> Result<T, LinkError> {
    let (mut work, waiting) = (pin!(work), Order::Waiting(what));
    loop {
        link.send(&waiting).await?;
        if let Ok(done) = timeout(TICK, &mut work).await {
            return Ok(done);
        }
    }
}

pub fn failed(error: Error) -> Stop {
    let hint = match error.kind {
        ErrorKind::NotFound | ErrorKind::Invalid => {
            "If someone changed or deleted the table in BigQuery, call bq_cdc.resync."
        }
        _ => "Try again. If this lasts, run: SELECT * FROM bq_cdc.check();",
    };
    Stop::Failed(explain(error, hint))
}

/// Runs the queries that a user waits for. Each is cancelled if the user leaves.
#[derive(Clone, Copy)]
pub struct Asker<'a> {
    pub sink: &'a Sink,
    /// The caller's own timeout.
    pub limit: Duration,
}

impl Asker<'_> {
    pub async fn ask(self, link: &mut Link, sql: &str) -> Result<Rows, Stop> {
        // The session says best that its time is over.
        let read = self.sink.read(sql, &[], self.limit + GRACE);
        attend(link, Problem::new("a query in BigQuery", "Give a longer timeout."), read)
            .await?
            .map_err(failed)
    }
}

pub fn unreadable_answer() -> Stop {
    Stop::Failed(Problem::new(
        "BigQuery's answer is not what was asked for",
        "Check the sidecar's --rest-endpoint.",
    ))
}
