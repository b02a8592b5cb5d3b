//! One job of a copy or of a repair.

use std::sync::Arc;

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::position::Position;
use bq_cdc_protocol::rows::{Entry, Note, Reader};
use bq_cdc_protocol::scan::{self, Reached};
use bq_cdc_protocol::schema::Schema;
use bytes::Bytes;

use super::answer::Receiver;
use super::removal::Removal;
use crate::delivery::{Action, Scope, Step, Streams, Transport, Writer, Writes};
use crate::encode::{Change, Stamp};
use crate::failure::{Failure, Pending};
use crate::lanes::lane_set;
use crate::scheduler::Table;
use crate::state::{CopyPlan, Job, Repair, drift};
use crate::time::Time;
use crate::verify::digest::Digester;

/// A job, and what it needs to know of its generation.
pub struct Assignment {
    table: Arc<Table>,
    pub job: Job,
    generation: u64,
    schema: Schema,
    copy: Option<CopyPlan>,
    /// The one that it is a part of.
    repair: Option<Repair>,
}

/// The machine for a job's rows.
pub enum Work<T: Transport> {
    /// Run [`RangeCopy::poll_open`], and give it the rows of [`Assignment::scope`].
    Range(RangeCopy<T>),
    /// Give it the rows of its query. Then [`Assignment::handle_removed`].
    Removal(Removal<T>),
    /// An earlier pass was cut short. Recover its lanes, for [`Assignment::handle_closed`].
    CutShort(Removal<T>),
}

impl Assignment {
    pub(super) fn new(table: &Arc<Table>, job: Job) -> Option<Self> {
        table.state(|state| {
            let copy = state.copy().cloned();
            let is_repair = copy.as_ref().is_none_or(|copy| copy.anchor.is_some());
            Some(Self {
                table: Arc::clone(table),
                job,
                generation: state.generation?,
                schema: state.sound_run()?.schema.clone(),
                repair: state.repair().filter(|_| is_repair).cloned(),
                copy,
            })
        })
    }

    /// What the copier is to read. `None` for a job that has none.
    pub fn scope(&self) -> Option<scan::Scope> {
        let Job::Copy { set, range } = self.job else { return None };
        Some(scan::Scope::Blocks {
            generation: self.generation,
            leaf: range.leaf,
            after: self.table.read(|_, lanes| range.resume(lanes, set)),
            end: range.end,
            under: self.copy.as_ref()?.under(),
        })
    }

    /// The copier has read all of it.
    pub fn handle_end(&self, Reached { end_lsn, .. }: Reached) {
        self.table.note_progress(|state| state.extend_copy_to(end_lsn));
    }

    /// The earlier pass has ended for good, with so many rows.
    pub fn handle_closed(&self, rows: u64) {
        self.table.edit(|state| state.begin_removal(rows));
    }

    /// BigQuery has the deletes of all the query's rows.
    pub fn handle_removed(&self, rows: u64) {
        self.table.edit(|state| state.finish_removal(rows));
    }

    /// `None` if the table has lost its generation.
    pub fn open<T: Transport>(
        &self,
        streams: &Arc<Streams<T>>,
        now: Time,
    ) -> Result<Option<Work<T>>, Failure> {
        let (set, change, first, end) = match (self.job, &self.copy, &self.repair) {
            (Job::Remove(set), _, Some(repair)) => {
                let was_opened = self.table.read(|_, lanes| lane_set::lanes(lanes, set).next().is_some());
                let removal =
                    Removal::new(&self.table, streams, (set, repair.anchor(set)), &repair.damage, now)?;
                return Ok(removal.map(if was_opened { Work::CutShort } else { Work::Removal }));
            }
            (Job::Mark(set), Some(CopyPlan { marker: Some(time), .. }), repair) => {
                let change = if repair.is_some() { Change::Removed } else { Change::Resync };
                let first = Position { ordinal: time.unsigned_abs(), ..Position::default() };
                (set, change, first, Position { major: 1, ..Position::default() })
            }
            (Job::Copy { set, range }, _, repair) => {
                let change = if repair.is_some() { Change::Repaired } else { Change::Copied };
                (set, change, range.position(range.start), range.position(range.end))
            }
            _ => return Ok(None),
        };
        let Some(CopyPlan { anchor, snapshot, .. }) = &self.copy else { return Ok(None) };
        let scope = Scope::Copy { generation: self.generation, anchor: *anchor, first, end };
        // Compaction looks for a repair's rows from the time of its commit on.
        let time = anchor.map_or(snapshot.time, |anchor| anchor.time.max(snapshot.time));
        let is_whole_leaf =
            |repair: &&Repair| repair.damage.came.iter().any(|&leaf| u64::from(leaf) == first.major);
        Ok(Some(Work::Range(RangeCopy {
            writer: Writer::new(&self.table, streams, set, scope, now)?,
            schema: self.schema.clone(),
            stamp: Stamp { change, position: first, generation: self.generation, time },
            keys: self
                .repair
                .as_ref()
                .filter(|repair| !is_whole_leaf(repair))
                .map(|repair| repair.damage.keys.clone()),
            sent_schema: None,
            unread: Bytes::new(),
        })))
    }
}

/// Writes the rows of one range, or a copy's marker.
pub struct RangeCopy<T: Transport> {
    writer: Writer<T>,
    /// As the job began, and as the copier's rows have it.
    schema: Schema,
    sent_schema: Option<Schema>,
    /// Of the marker, or of the range's start.
    stamp: Stamp,
    /// The hashes of the only keys to write, in order.
    keys: Option<Vec<u64>>,
    unread: Bytes,
}

impl<T: Transport> Writes<T> for RangeCopy<T> {
    fn writer(&mut self) -> Option<&mut Writer<T>> {
        Some(&mut self.writer)
    }
}

impl<T: Transport> RangeCopy<T> {
    /// Recovers the lanes, and sends the marker if that is the job.
    pub fn poll_open(&mut self, now: Time) -> Step<()> {
        self.writer.poll_recover()?;
        if matches!(self.stamp.change, Change::Resync | Change::Removed) && !self.writer.has_plan() {
            self.writer.push(self.stamp, &Bytes::new(), &[]);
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
                    if let (Some(keys), Some(schema)) = (&self.keys, &self.sent_schema)
                        && keys.binary_search(&Digester::new(schema).digest(new)?.0.key).is_err()
                    {
                        continue;
                    }
                    let position = Position { ordinal, ..self.stamp.position };
                    self.writer.push(Stamp { position, ..self.stamp }, &entries, new);
                }
                Some(Entry::Note { note: Note::Schema(schema), .. }) => {
                    self.unread = entries.slice(entries.len() - left..);
                    self.writer.poll_send(now)?;
                    if let Err(reason) = drift::check_schema(&self.schema, &schema) {
                        return Ok(Err(reason));
                    }
                    self.unread = entries.slice(entries.len() - reader.0.len()..);
                    self.sent_schema = Some(schema.clone());
                    return Err(Pending::Action(Action::Plan(Box::new(schema), Vec::new())));
                }
                Some(_) => {
                    return Err(FrameError::Malformed("a copier sent something other than rows").into());
                }
            }
        }
    }
}
