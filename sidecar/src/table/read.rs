//! The conversation with a copier for one read of a polled source.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_core::failure::Failure;
use bq_cdc_core::scan::{Copier, Known, Read};
use bq_cdc_core::scheduler::Table;
use bq_cdc_core::verify::tap::Taps;
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::poll::{Description, FromReader, Mark};
use bytes::Bytes;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};

use super::intake::{Intake, Received};
use crate::sink::Target;
use crate::sink::writer::drive;
use crate::support::clock::now;
use crate::support::link::{Link, LinkError};

/// Describing a source waits for nothing.
const DESCRIPTION_LIMIT: Duration = Duration::from_secs(60);

/// Why a read did not finish.
pub enum Setback {
    /// Something that is likely to pass by itself.
    Transient(Problem),
    Fault(Problem),
}

impl From<Failure> for Setback {
    fn from(failure: Failure) -> Self {
        Self::Fault(failure.problem)
    }
}

impl Setback {
    /// For anything but the message that was expected.
    fn of(received: Received<FromReader>) -> Self {
        let transient =
            |cause, hint| Self::Transient(Problem::new(format!("cannot read the source: {cause}"), hint));
        match received {
            Ok((FromReader::Failed(Problem { message, hint }), _)) => {
                Self::Fault(Problem::new(format!("cannot read the source: {message}"), hint))
            }
            Ok((FromReader::Busy, _)) => transient(
                "it is locked",
                "Look in pg_locks for an ACCESS EXCLUSIVE lock. bq_cdc keeps trying.",
            ),
            Ok((FromReader::Short, _)) => transient(
                "it gives fewer rows than it counts",
                "mysql_fdw stops without an error at a BLOB that is too large for it. \
                 Give that column to exclude_columns.",
            ),
            Err(LinkError::Closed | LinkError::Frame(FrameError::Truncated)) => transient(
                "its reads are cut short",
                "A read makes way for a statement that waits for its lock; bq_cdc.events says so. \
                 Refresh a materialized view CONCURRENTLY.",
            ),
            Err(LinkError::Frame(error)) => Failure::from(error).into(),
            Ok(_) => Failure::from(FrameError::Malformed("a copier answered out of turn")).into(),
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

    pub async fn read(&mut self, target: &Target) -> Result<(), Setback> {
        let resyncs = self.table.state(|state| state.resyncs);
        let (mut link, source) = self.summon().await?;
        let (limit, known) = (Duration::from_secs(source.max_stall_s), std::mem::take(&mut self.known));
        let read = Read::new(self.table, source, resyncs);
        link.send(&read.order()).await.map_err(|error| Setback::of(Err(error)))?;

        // A source that fails before its first row leaves BigQuery as it is.
        let mut intake = Intake::new(target);
        let mut part = Part::of(timeout(limit, intake.receive(&mut link)).await.ok(), limit)?;
        if !read.is_increment {
            read.begin(target.seen_generation().await?);
        }
        target.reconcile().await?;
        let mut rows = read.open(&target.streams, known, now())?;
        drive(target, &mut rows, |rows, _| rows.poll_open()).await?;
        let highest = loop {
            match part {
                Part::Rows(entries) => {
                    self.taps.offer(&entries);
                    rows.receive(&entries).map_err(Failure::from)?;
                }
                Part::End(highest) => break highest,
            }
            part = Part::of(intake.next(&mut link, &mut rows.writer, || sleep(limit)).await?, limit)?;
        };
        intake.send(&mut rows.writer).await?;
        self.table.want_copiers(0);
        drive(target, &mut rows.writer, |writer, now| writer.poll_finish(true, now)).await?;
        drop(intake);

        if !read.is_increment {
            read.complete();
            target.reconcile().await?;
        }
        self.known = read.finish(rows, highest);
        Ok(())
    }

    /// Asks for a copier, and waits until one has described the source.
    async fn summon(&mut self) -> Result<(Link, Description), Setback> {
        self.table.want_copiers(1);
        let Some(Copier { mut link, .. }) = self.copiers.recv().await else {
            return Err(Setback::of(Err(LinkError::Closed)));
        };
        match timeout(DESCRIPTION_LIMIT, link.receive()).await.unwrap_or(Err(LinkError::Closed)) {
            Ok((FromReader::Described(source), _)) => Ok((link, *source)),
            other => Err(Setback::of(other)),
        }
    }
}

enum Part {
    Rows(Bytes),
    End(Option<Mark>),
}

impl Part {
    /// `received` is `None` if nothing has come within the limit.
    fn of(received: Option<Received<FromReader>>, limit: Duration) -> Result<Self, Setback> {
        match received {
            Some(Ok((FromReader::Rows, entries))) => Ok(Self::Rows(entries)),
            Some(Ok((FromReader::Done(highest), _))) => Ok(Self::End(highest)),
            Some(other) => Err(Setback::of(other)),
            None => Err(Setback::Fault(Problem::new(
                format!("cannot read the source: it gave no rows for {} s", limit.as_secs()),
                "Check that a SELECT on it finishes. If it is only slow, raise bq_cdc.max_copy_stall.",
            ))),
        }
    }
}
