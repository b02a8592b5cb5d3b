//! One job of a copy, on one copier.

use std::sync::Arc;

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::position::Position;
use bq_cdc_protocol::rows::{Entry, Note, Reader};
use bq_cdc_protocol::scan::{self, Reached};
use bq_cdc_protocol::schema::Schema;
use bytes::Bytes;

use super::answer::Receiver;
use crate::delivery::{Action, Scope, Step, Streams, Transport, Writer, Writes};
use crate::encode::{Change, Stamp};
use crate::failure::{Failure, Pending};
use crate::scheduler::Table;
use crate::state::{CopyPlan, Job, drift};
use crate::time::Time;

/// A job, and what it needs to know of its generation.
pub struct Assignment {
    pub(super) table: Arc<Table>,
    pub job: Job,
    pub(super) generation: u64,
    pub(super) copy: CopyPlan,
    pub(super) schema: Schema,
}

impl Assignment {
    /// What the copier is to read. `None` if there is nothing.
    pub fn scope(&self) -> Option<scan::Scope> {
        let under = self.copy.under();
        let Job::Copy { set, range, .. } = self.job else {
            return Some(scan::Scope::LastRow { leaves: self.copy.leaves.clone(), under: under? });
        };
        let after = self.table.read(|_, lanes| range.resume(lanes, set));
        Some(scan::Scope::Blocks {
            generation: self.generation,
            leaf: range.leaf?,
            after,
            end: range.end,
            under,
        })
    }

    /// The copier has read all of it.
    pub fn handle_end(&self, Reached { end_lsn, last_row, .. }: Reached) {
        match self.job {
            Job::FindLastRow => self.table.edit(|state| state.end_copy_at(last_row)),
            Job::Copy { .. } => self.table.note_progress(|state| state.extend_copy_to(end_lsn)),
        }
    }

    /// The machine for the job's rows, if it has any.
    pub fn open<T: Transport>(
        &self,
        streams: &Arc<Streams<T>>,
        now: Time,
    ) -> Result<Option<RangeCopy<T>>, Failure> {
        let Job::Copy { set, range, with_marker } = self.job else { return Ok(None) };
        let first = if with_marker { Position::default() } else { range.position(range.start) };
        let scope = Scope::Copy { generation: self.generation, first, end: range.position(range.end) };
        Ok(Some(RangeCopy {
            writer: Writer::new(&self.table, streams, set, scope, now)?,
            schema: self.schema.clone(),
            leaf: range.leaf.map_or(0, |leaf| leaf.oid),
            last_row: self.copy.last_row,
            generation: self.generation,
            time: self.copy.snapshot.time,
            needs_marker: with_marker,
            unread: Bytes::new(),
        }))
    }
}

/// Writes the rows of one range.
pub struct RangeCopy<T: Transport> {
    writer: Writer<T>,
    /// As the generation began.
    schema: Schema,
    leaf: u32,
    last_row: Option<Position>,
    generation: u64,
    time: i64,
    needs_marker: bool,
    unread: Bytes,
}

impl<T: Transport> Writes<T> for RangeCopy<T> {
    fn writer(&mut self) -> Option<&mut Writer<T>> {
        Some(&mut self.writer)
    }
}

impl<T: Transport> RangeCopy<T> {
    fn stamp(&self, change: Change, position: Position) -> Stamp {
        Stamp { change, position, generation: self.generation, time: self.time }
    }

    /// Recovers the lanes, and sends the row that opens a history's later generation.
    pub fn poll_open(&mut self, now: Time) -> Step<()> {
        self.writer.poll_recover()?;
        if std::mem::take(&mut self.needs_marker) {
            let change = Change::Resync { last: self.last_row.is_none() };
            self.writer.push(self.stamp(change, Position::default()), &Bytes::new(), &[]);
            return Err(Pending::Action(Action::Plan(Box::new(self.schema.clone()), Vec::new())));
        }
        self.writer.poll_send(now)
    }
}

impl<T: Transport> Receiver<T> for RangeCopy<T> {
    fn lanes(&mut self) -> &mut Writer<T> {
        &mut self.writer
    }

    fn receive(&mut self, entries: Bytes) {
        self.unread = entries;
    }

    fn poll_read(&mut self, now: Time) -> Step<Result<(), String>> {
        let entries = std::mem::take(&mut self.unread);
        let mut reader = Reader(&entries);
        loop {
            let left = reader.0.len();
            match reader.entry()? {
                None => return Ok(Ok(())),
                Some(Entry::Row { ordinal, new, .. }) if self.writer.has_plan() => {
                    let position = Position { major: self.leaf.into(), ordinal, part: Position::NEW };
                    let last = self.last_row == Some(position);
                    // Its mark says that the others are there, on whichever lanes they went.
                    if last {
                        self.unread = entries.slice(entries.len() - left..);
                        self.writer.poll_send(now)?;
                        if self.writer.is_wide() {
                            self.writer.poll_drain()?;
                        }
                        self.unread.clear();
                    }
                    self.writer.push(self.stamp(Change::Copied { last }, position), &entries, new);
                }
                Some(Entry::Note { note: Note::Schema(schema), .. }) => {
                    self.unread = entries.slice(entries.len() - left..);
                    self.writer.poll_send(now)?;
                    if let Err(reason) = drift::check_schema(&self.schema, &schema) {
                        return Ok(Err(reason));
                    }
                    self.unread = entries.slice(entries.len() - reader.0.len()..);
                    return Err(Pending::Action(Action::Plan(Box::new(schema), Vec::new())));
                }
                Some(_) => {
                    return Err(FrameError::Malformed("a copier sent something other than rows").into());
                }
            }
        }
    }
}
