//! Writes the rows of one read to the table's present generation.
//!
//! A generation's first read is a copy, whose rows lose to every later one. Each later read has a
//! sequence number above all before it, stored before it is used, so a request that a crash left
//! on its way cannot undo a newer one.

use std::sync::Arc;

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::Flagged;
use bq_cdc_protocol::poll::is_due;
use bq_cdc_protocol::position::Position;
use bq_cdc_protocol::rows::{Action, Entry, EntryWriter, Reader};
use bq_cdc_protocol::scan::Began;
use bq_cdc_protocol::schema::{Column, Kind, Schema, TABLEOID};
use bq_cdc_protocol::types::Type;
use bytes::Bytes;

use super::answer::Receiver;
use super::deduplicator::{Deduplicator, Novelty};
use super::reconciliation::Reconciliation;
use super::removal::Removal;
use crate::delivery::{Action as Needed, Scope, Step, Streams, Transport, Writer, Writes};
use crate::encode::{Anchor, Change, Stamp, Tally, keys_of};
use crate::failure::{Failure, Pending};
use crate::lanes::lane_set::LaneSetId;
use crate::scheduler::Table;
use crate::state::Damage;
use crate::time::Time;
use crate::verify::digest::Digester;

/// No state refers to it, so it is not stored: a read is never resumed.
const LANE_SET: LaneSetId = LaneSetId(-1);

/// BigQuery upserts by a key, so a source without one has its rows numbered.
pub fn with_key(schema: &Schema) -> Schema {
    let mut schema = schema.clone();
    if schema.key.is_empty() {
        // The one attnum that a mirror's view does not show.
        let (attnum, name) = (TABLEOID, "bq_cdc_row".into());
        schema.columns.push(Column { attnum, name, kind: Kind::Int8, bq_type: Type::Int64, missing: None });
        schema.key.push(attnum);
    }
    schema
}

/// What a read that gets every row does with those before its cursor.
pub(super) enum Earlier {
    Compare(Reconciliation),
    /// Send those whose keys have these hashes.
    Send(Vec<u64>),
}

pub struct PolledRows<T: Transport> {
    table: Arc<Table>,
    writer: Writer<T>,
    unread: Bytes,
    /// As the copier sends them.
    schema: Schema,
    deduplicator: Deduplicator,
    /// Of the last row.
    stamp: Stamp,
    is_increment: bool,
    /// With the cursor from which on rows are sent as in any read.
    pub(super) earlier: Option<(Earlier, Option<i64>)>,
    null_keys: u64,
    duplicate_keys: u64,
}

impl<T: Transport> Writes<T> for PolledRows<T> {
    fn writer(&mut self) -> Option<&mut Writer<T>> {
        Some(&mut self.writer)
    }
}

impl<T: Transport> PolledRows<T> {
    pub(super) fn new(
        table: &Arc<Table>,
        streams: &Arc<Streams<T>>,
        source: &Began,
        is_increment: bool,
        deduplicator: Deduplicator,
        now: Time,
    ) -> Result<Self, Failure> {
        // By the clock too, since a disk snapshot can rewind what is stored.
        let (generation, major) = table.state(|state| {
            (
                state.generation.unwrap_or_default(),
                source.snapshot.time.unsigned_abs().max(state.poll.sequence + 1),
            )
        });
        let position = Position { major, ordinal: 0, part: Position::NEW };
        let scope = Scope::Copy {
            generation,
            anchor: None,
            first: position,
            end: Position { major: major + 1, ..position },
        };
        Ok(Self {
            table: Arc::clone(table),
            writer: Writer::new(table, streams, LANE_SET, scope, now)?,
            unread: Bytes::new(),
            schema: source.schema.clone(),
            deduplicator,
            stamp: Stamp { change: Change::Copied, position, generation, time: source.snapshot.time },
            is_increment,
            earlier: None,
            null_keys: 0,
            duplicate_keys: 0,
        })
    }

    pub fn poll_open(&self) -> Step<()> {
        match self.writer.has_plan() {
            true => Ok(()),
            false => Err(Pending::Action(Needed::Plan(Box::new(with_key(&self.schema)), Vec::new()))),
        }
    }

    /// Once BigQuery has all the rows, this says whether it equals the source.
    pub fn reconciliation(&self) -> Option<&Reconciliation> {
        match &self.earlier {
            Some((Earlier::Compare(reconciliation), _)) => Some(reconciliation),
            _ => None,
        }
    }

    /// The machine that deletes the rows with these hashes of keys, after all that this read has sent.
    pub fn removal(
        &self,
        streams: &Arc<Streams<T>>,
        keys: &[u64],
        now: Time,
    ) -> Result<Option<Removal<T>>, Failure> {
        let at = Position { ordinal: u64::MAX, ..self.stamp.position };
        self.table.edit(|state| state.poll.sequence = state.poll.sequence.max(at.major));
        let (anchor, damage) =
            (Anchor { at, ..Anchor::default() }, Damage { keys: keys.to_vec(), ..Damage::default() });
        Removal::new(&self.table, streams, (LANE_SET, anchor), &damage, now)
    }

    fn push(&mut self, change: Change, frame: &Bytes, cells: &[u8]) {
        self.stamp.position.ordinal += 1;
        self.writer.push(Stamp { change, ..self.stamp }, frame, cells);
    }

    fn push_keyed(&mut self, entries: &Bytes) -> Result<(), FrameError> {
        let (mut reader, mut compared) = (Reader(entries), Vec::new());
        while let Some((is_delete, cursor, cells)) = next_row(&mut reader)? {
            let Some(key) = keys_of(&self.schema, cells) else {
                self.null_keys += u64::from(!is_delete);
                continue;
            };
            let is_wanted = match &self.earlier {
                None => true,
                Some((Earlier::Compare(_), from)) => {
                    compared.extend((!is_delete).then_some((cursor, cells)));
                    is_due(cursor, *from)
                }
                Some((Earlier::Send(keys), from)) => {
                    is_due(cursor, *from)
                        || keys.binary_search(&Digester::new(&self.schema).digest(cells)?.0.key).is_ok()
                }
            };
            if !is_wanted {
                continue;
            }
            let novelty = self.deduplicator.judge(&key, cursor, is_delete, cells);
            self.duplicate_keys += u64::from(matches!(novelty, Novelty::Duplicate { .. }));
            let change = match novelty {
                Novelty::Known | Novelty::Duplicate { wins: false } => continue,
                _ if is_delete => Change::Delete,
                Novelty::New if !self.is_increment => Change::Copied,
                _ => Change::UpdateInsert,
            };
            self.push(change, entries, cells);
        }
        match &mut self.earlier {
            Some((Earlier::Compare(reconciliation), _)) => reconciliation.subtract(&compared),
            _ => Ok(()),
        }
    }

    fn push_numbered(&mut self, entries: &Bytes) -> Result<(), FrameError> {
        let (mut reader, mut number) = (Reader(entries), EntryWriter::default());
        let (mut numbered, mut places) = (Vec::with_capacity(entries.len()), Vec::new());
        while let Some((_, _, cells)) = next_row(&mut reader)? {
            number.clear();
            number.fixed((self.stamp.position.ordinal + places.len() as u64).to_le_bytes());
            let start = numbered.len();
            numbered.extend_from_slice(cells);
            numbered.extend_from_slice(number.bytes());
            places.push(start..numbered.len());
        }
        let frame = Bytes::from(numbered);
        places.into_iter().for_each(|place| self.push(Change::Copied, &frame, &frame[place]));
        Ok(())
    }

    /// Counts the rows that were left out, and says how many were sent.
    pub(super) fn finish(self) -> (Deduplicator, u64) {
        let counts = [("null_key", self.null_keys), ("duplicate_key", self.duplicate_keys)];
        let flag = |(reason, count): (&str, u64)| {
            (count > 0).then(|| Flagged { column_name: String::new(), reason: reason.into(), count })
        };
        let tally = Tally { flagged: counts.into_iter().filter_map(flag).collect(), ..Default::default() };
        self.table.count(tally);
        (self.deduplicator, self.stamp.position.ordinal)
    }
}

impl<T: Transport> Receiver<T> for PolledRows<T> {
    fn lanes(&mut self) -> &mut Writer<T> {
        &mut self.writer
    }

    fn receive(&mut self, entries: Bytes) {
        self.unread = entries;
    }

    fn poll_read(&mut self, _: Time) -> Step<Result<(), String>> {
        let entries = std::mem::take(&mut self.unread);
        match self.schema.key.is_empty() {
            true => self.push_numbered(&entries)?,
            false => self.push_keyed(&entries)?,
        }
        let sequence = self.stamp.position.major;
        if self.writer.has_rows() && self.table.state(|state| state.poll.sequence < sequence) {
            self.table.edit(|state| state.poll.sequence = sequence);
        }
        Ok(Ok(()))
    }
}

/// Whether it is a delete, its cursor, and its cells.
type Row<'a> = (bool, i64, &'a [u8]);

fn next_row<'a>(reader: &mut Reader<'a>) -> Result<Option<Row<'a>>, FrameError> {
    match reader.entry()? {
        None => Ok(None),
        Some(Entry::Row { action: Action::Delete, ordinal, old, .. }) => {
            Ok(Some((true, ordinal as i64, old)))
        }
        Some(Entry::Row { ordinal, new, .. }) => Ok(Some((false, ordinal as i64, new))),
        Some(_) => Err(FrameError::Malformed("a copier sent something other than rows")),
    }
}
