//! The conversation with a copier for one read of a polled source.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_core::failure::Failure;
use bq_cdc_core::scan::{Copier, Finding, Known, Read, Receiver, Reconciliation, Setback};
use bq_cdc_core::scheduler::Table;
use bq_cdc_core::verify::tap::Taps;
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::scan::{Began, Order, Predecessor};
use futures_util::FutureExt;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};

use super::removal;
use super::scan::{self, Scan};
use crate::sink::writer::drive;
use crate::sink::{Sink, Target, watermark};
use crate::support::clock::now;
use crate::support::link::Link;

/// Describing a source waits for nothing.
const DESCRIPTION_LIMIT: Duration = Duration::from_secs(60);

/// Why a read did not finish.
pub enum Trouble {
    /// Something that is likely to pass by itself.
    Transient(Problem),
    Fault(Problem),
}

impl From<Failure> for Trouble {
    fn from(failure: Failure) -> Self {
        Self::Fault(failure.problem)
    }
}

impl From<Setback> for Trouble {
    fn from(setback: Setback) -> Self {
        let problem =
            |cause: &str, hint: &str| Problem::new(format!("cannot read the source: {cause}"), hint);
        match setback {
            Setback::Failed(Problem { message, hint }) => Self::Fault(problem(&message, &hint)),
            Setback::Busy(Some(Problem { message, hint })) => Self::Transient(problem(&message, &hint)),
            Setback::Busy(None) => Self::Transient(problem(
                "it is locked",
                "Look in pg_locks for an ACCESS EXCLUSIVE lock. bq_cdc keeps trying.",
            )),
            Setback::Interrupted | Setback::Void(_) => Self::Transient(problem(
                "its reads are cut short",
                "A read makes way for a statement that waits for its lock; bq_cdc.events says so. \
                 Refresh a materialized view CONCURRENTLY.",
            )),
        }
    }
}

pub struct Reader<'a> {
    table: &'a Arc<Table>,
    taps: &'a Taps,
    copiers: UnboundedReceiver<Copier<Link>>,
    known: Known,
}

impl<'a> Reader<'a> {
    pub fn new(table: &'a Arc<Table>, taps: &'a Taps, copiers: UnboundedReceiver<Copier<Link>>) -> Self {
        Self { table, taps, copiers, known: Known::default() }
    }

    /// Has the recorder end the table's copier, which may be deep in a query and deaf to its socket.
    pub async fn dismiss(&mut self) {
        self.table.want_copiers(0);
        self.table.flush().await;
        while self.copiers.try_recv().is_ok() {}
    }

    pub async fn read(&mut self, target: &Target) -> Result<(), Trouble> {
        let resyncs = self.table.state(|state| state.resyncs);
        let (mut link, mut began) = self.summon().await?;
        let source =
            began.polled.take().ok_or(Setback::from(FrameError::Malformed("a poll has no definition")))?;
        let (limit, known) = (Duration::from_secs(source.max_stall_s), std::mem::take(&mut self.known));
        let mut read = Read::new(self.table, began, source, resyncs);
        let mut scan = Scan::open(target, &mut link, read.scope()).await?;

        // A source that fails before its first row leaves BigQuery as it is.
        let first = timeout(limit, scan.next()).await.unwrap_or_else(|_| Err(stall(limit)))?;
        if !read.is_increment {
            read.begin(target.seen_generation().await?);
        }
        target.reconcile().await?;
        let mut rows = read.open(&target.streams, known, now())?;
        drive(target, &mut rows, |rows, _| rows.poll_open()).await?;
        let stalled = || sleep(limit).map(move |()| stall(limit));
        let reached =
            scan.write(&mut rows, Some(first), |entries| self.taps.offer(entries), stalled).await??;
        self.table.want_copiers(0);
        drive(target, rows.lanes(), |writer, now| writer.poll_finish(true, now)).await?;
        drop(scan);

        if !read.is_increment {
            read.complete();
            target.reconcile().await?;
        }
        let mut finding = match rows.reconciliation() {
            Some(reconciliation) => Some(compare(&target.sink, reconciliation).await),
            None => None,
        };
        if let Some(Finding::Differs { extra, .. }) = &finding
            && !extra.is_empty()
            && let Some(mut removal) = rows.removal(&target.streams, extra, now())?
            && removal::run(target, &mut removal).await?.is_err()
        {
            finding = Some(Finding::Unknown);
        }
        self.known = read.finish(rows, reached.highest, finding);
        Ok(())
    }

    /// Asks for a copier, and waits until one has described the source.
    async fn summon(&mut self) -> Result<(Link, Began), Setback> {
        self.table.want_copiers(1);
        let Copier { mut link, .. } = self.copiers.recv().await.ok_or(Setback::Interrupted)?;
        let order = Order::Begin(Predecessor::default());
        let began = timeout(DESCRIPTION_LIMIT, scan::begin(&mut link, &order))
            .await
            .unwrap_or(Err(Setback::Interrupted))?;
        Ok((link, began))
    }
}

async fn compare(sink: &Sink, reconciliation: &Reconciliation) -> Finding {
    let Some(sql) = reconciliation.query(&sink.table) else { return Finding::Unknown };
    let ask = async || match sink.read(&sql, &[], sink.services.job_timeout).await {
        Ok(answer) => reconciliation.judge(&answer),
        Err(error) => {
            tracing::warn!(?error, "a reconciliation cannot query the table");
            Finding::Unknown
        }
    };
    match (ask().await, watermark::staleness(sink)) {
        (Finding::Differs { .. } | Finding::Many { .. }, Some(staleness)) => {
            match watermark::applied(sink, staleness).await {
                Ok(()) => ask().await,
                Err(_) => Finding::Unknown,
            }
        }
        (finding, _) => finding,
    }
}

fn stall(limit: Duration) -> Setback {
    Setback::Failed(Problem::new(
        format!("it gave no rows for {} s", limit.as_secs()),
        "Check that a SELECT on it finishes. If it is only slow, raise bq_cdc.max_copy_stall.",
    ))
}
