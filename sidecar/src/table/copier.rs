//! One copier's connection, and one job on it.

use std::sync::Arc;

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::{FromCopier, Order, Problem};
use bq_cdc_protocol::position::Position;
use bq_cdc_protocol::rows::{Entry, Note, Reader};
use bq_cdc_protocol::schema::Schema;
use bytes::Bytes;
use tokio::sync::watch;

use super::copy_plan::{CopyPlan, Job, Range};
use super::target::Target;
use super::{Table, drift};
use crate::encode::{Change, Plan, Stamp};
use crate::failure::Failure;
use crate::lane::{Intake, Scope, Writer};
use crate::support::link::{Link, LinkError};

pub struct Copier {
    pub link: Link,
    /// The snapshot that it keeps alive.
    pub export: Option<String>,
}

/// How a job ended, when BigQuery is not to blame.
pub enum Ending {
    Done,
    /// The copier has gone, or we have hung up. Another can go on from the lane's watermark.
    Interrupted,
    Void(String),
    Failed(Problem),
}

impl Ending {
    /// For anything but the answer that was asked for.
    pub fn of(received: Result<(FromCopier, Bytes), LinkError>) -> Self {
        match received {
            Ok((FromCopier::Void(reason), _)) => Ending::Void(reason),
            Ok((FromCopier::Failed(problem), _)) => Ending::Failed(problem),
            Err(LinkError::Closed | LinkError::Frame(FrameError::Truncated)) => Ending::Interrupted,
            Err(LinkError::Frame(error)) => Ending::Failed(Failure::from(error).problem),
            Ok(_) => {
                Ending::Failed(Failure::from(FrameError::Malformed("a copier answered out of turn")).problem)
            }
        }
    }
}

/// What a job needs to know of its generation.
pub struct Assignment {
    pub table: Arc<Table>,
    pub target: Arc<Target>,
    pub generation: u64,
    pub copy: CopyPlan,
    pub schema: Schema,
    /// Turns true when the job should stop cleanly.
    pub stop: watch::Receiver<bool>,
}

impl Assignment {
    pub async fn run(mut self, copier: &mut Copier, job: Job) -> Result<Ending, Failure> {
        let Job::Copy { lane, range, with_marker } = job else { return Ok(self.find_last_row(copier).await) };
        let first = if with_marker { Position::default() } else { range.position(range.start) };
        let scope = Scope::Copy { generation: self.generation, first, end: range.position(range.end) };
        let mut writer = Writer::open(&self.table, lane, scope).await?;
        if with_marker {
            let change = Change::Resync { last: self.copy.last_row.is_none() };
            writer.push(self.stamp(change, Position::default()), &Bytes::new(), &[]);
            writer.send(&self.target.plan(&self.schema, &[]).await?).await?;
        }
        let ending = self.copy_range(copier, &mut writer, lane, range).await?;
        writer.finish(matches!(ending, Ending::Done)).await?;
        Ok(ending)
    }

    fn stamp(&self, change: Change, position: Position) -> Stamp {
        Stamp { change, position, generation: self.generation, time: self.copy.snapshot.time }
    }

    async fn find_last_row(mut self, copier: &mut Copier) -> Ending {
        let Some(under) = self.copy.under() else { return Ending::Done };
        let ask = async {
            copier.link.send(&Order::FindLastRow { leaves: self.copy.leaves, under }).await?;
            copier.link.receive().await
        };
        let received = tokio::select! {
            received = ask => received,
            _ = self.stop.changed() => return Ending::Interrupted,
        };
        let Ok((FromCopier::LastRow(last_row), _)) = received else { return Ending::of(received) };
        self.table.edit(|state| state.copy_mut().map(|copy| copy.end_at(last_row)));
        Ending::Done
    }

    async fn copy_range(
        &mut self,
        copier: &mut Copier,
        writer: &mut Writer,
        lane: i64,
        range: Range,
    ) -> Result<Ending, Failure> {
        let Some(leaf) = range.leaf else { return Ok(Ending::Done) };
        let after = self.table.read(|_, lanes| range.resume(lanes, lane));
        if copier
            .link
            .send(&Order::Copy {
                generation: self.generation,
                leaf,
                after,
                end: range.end,
                under: self.copy.under(),
            })
            .await
            .is_err()
        {
            return Ok(Ending::Interrupted);
        }
        let mut intake = Intake::new(&self.table);
        let mut plan = None;
        loop {
            intake.send_if_room(writer, plan.as_ref()).await?;
            tokio::select! {
                biased;
                _ = self.stop.changed() => break intake.send(writer, plan.as_ref()).await.map(|()| Ending::Interrupted),
                stepped = writer.step(), if writer.is_busy() => stepped?,
                received = intake.receive(&mut copier.link), if intake.gathered() < writer.round_bytes() => {
                    let ending = match received {
                        Ok((FromCopier::Rows, entries)) => match self.write(writer, &mut plan, leaf.oid, &entries).await? {
                            Ok(()) => continue,
                            Err(reason) => Ending::Void(reason),
                        },
                        Ok((FromCopier::Copied { horizon }, _)) => {
                            self.table.edit(|state| state.copy_mut().map(|copy| copy.horizon = copy.horizon.max(horizon)));
                            Ending::Done
                        }
                        other => Ending::of(other),
                    };
                    intake.send(writer, plan.as_ref()).await?;
                    writer.drain().await?;
                    break Ok(ending);
                }
            }
        }
    }

    /// The inner error is the reason if the rows no longer belong in this generation.
    async fn write(
        &self,
        writer: &mut Writer,
        plan: &mut Option<Arc<Plan>>,
        leaf: u32,
        entries: &Bytes,
    ) -> Result<Result<(), String>, Failure> {
        let mut reader = Reader(entries);
        while let Some(entry) = reader.entry()? {
            match entry {
                Entry::Note { note: Note::Schema(schema), .. } => {
                    if let Some(plan) = plan {
                        writer.send(plan).await?;
                    }
                    if let Err(reason) = drift::check_schema(&self.schema, &schema) {
                        return Ok(Err(reason));
                    }
                    *plan = Some(self.target.plan(&schema, &[]).await?);
                }
                Entry::Row { ordinal, new, .. } if plan.is_some() => {
                    let position = Position { major: leaf.into(), ordinal, part: Position::NEW };
                    let last = self.copy.last_row == Some(position);
                    // Its mark says that the others are there, on whichever lanes they went.
                    if let Some(plan) = plan.as_ref().filter(|_| last && writer.is_wide()) {
                        writer.send(plan).await?;
                        writer.drain().await?;
                    }
                    writer.push(self.stamp(Change::Copied { last }, position), entries, new);
                }
                _ => return Err(FrameError::Malformed("a copier sent something other than rows").into()),
            }
        }
        Ok(Ok(()))
    }
}
