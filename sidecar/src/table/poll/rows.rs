//! Writes the rows of one read to the table's present generation.
//!
//! A generation's first read is a copy, whose rows lose to every later one. Each later read has a
//! sequence number above all before it, stored before it is used, so a request that a crash left
//! on its way cannot undo a newer one.

use std::sync::Arc;

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::Flagged;
use bq_cdc_protocol::poll::Description;
use bq_cdc_protocol::position::Position;
use bq_cdc_protocol::rows::{Action, Entry, EntryWriter, Reader};
use bq_cdc_protocol::schema::{Column, Kind, Schema, TABLEOID};
use bq_cdc_protocol::types::Type;
use bytes::Bytes;

use super::sieve::{Sieve, Verdict};
use crate::encode::{Change, Plan, Stamp, Tally, keys_of};
use crate::failure::Failure;
use crate::lane::{Scope, Writer};
use crate::table::Table;
use crate::table::target::Target;

/// No state refers to it, so it is not stored: a read is never resumed.
const TRACK: i64 = -1;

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

pub struct Rows {
    table: Arc<Table>,
    pub writer: Writer,
    pub plan: Arc<Plan>,
    /// As the copier sends them.
    schema: Schema,
    sieve: Sieve,
    /// Of the last row.
    stamp: Stamp,
    is_increment: bool,
    null_keys: u64,
    duplicate_keys: u64,
}

impl Rows {
    pub async fn open(
        table: &Arc<Table>,
        target: &Target,
        source: &Description,
        is_increment: bool,
        sieve: Sieve,
    ) -> Result<Self, Failure> {
        // By the clock too, since a disk snapshot can rewind what is stored.
        let (generation, major) = table.journal.state(|state| {
            (state.generation.unwrap_or_default(), source.time.unsigned_abs().max(state.poll.sequence + 1))
        });
        let position = Position { major, ordinal: 0, part: Position::NEW };
        let scope =
            Scope::Copy { generation, first: position, end: Position { major: major + 1, ..position } };
        Ok(Self {
            table: Arc::clone(table),
            writer: Writer::open(table, TRACK, scope).await?,
            plan: target.plan(&with_key(&source.schema), &[]).await?,
            schema: source.schema.clone(),
            sieve,
            stamp: Stamp { change: Change::Copied { last: false }, position, generation, time: source.time },
            is_increment,
            null_keys: 0,
            duplicate_keys: 0,
        })
    }

    /// Pushes the rows to the writer. They may be sent once this returns.
    pub async fn take(&mut self, entries: &Bytes) -> Result<(), Failure> {
        self.table.taps.offer(entries);
        match self.schema.key.is_empty() {
            true => self.push_numbered(entries)?,
            false => self.push_keyed(entries)?,
        }
        let (journal, sequence) = (&self.table.journal, self.stamp.position.major);
        if self.writer.has_rows() && journal.state(|state| state.poll.sequence < sequence) {
            journal.edit(|state| state.poll.sequence = sequence);
            journal.flush().await;
        }
        Ok(())
    }

    fn push(&mut self, change: Change, frame: &Bytes, cells: &[u8]) {
        self.stamp.position.ordinal += 1;
        self.writer.push(Stamp { change, ..self.stamp }, frame, cells);
    }

    fn push_keyed(&mut self, entries: &Bytes) -> Result<(), FrameError> {
        let mut reader = Reader(entries);
        while let Some((is_delete, cursor, cells)) = next_row(&mut reader)? {
            let Some(key) = keys_of(&self.schema, cells) else {
                self.null_keys += u64::from(!is_delete);
                continue;
            };
            let verdict = self.sieve.judge(&key, cursor, is_delete, cells);
            self.duplicate_keys += u64::from(matches!(verdict, Verdict::Duplicate { .. }));
            let change = match verdict {
                Verdict::Known | Verdict::Duplicate { wins: false } => continue,
                _ if is_delete => Change::Delete,
                Verdict::New if !self.is_increment => Change::Copied { last: false },
                _ => Change::UpdateInsert,
            };
            self.push(change, entries, cells);
        }
        Ok(())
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
        places.into_iter().for_each(|place| self.push(Change::Copied { last: false }, &frame, &frame[place]));
        Ok(())
    }

    /// Waits until BigQuery has all that was sent, and says how many rows that is.
    pub async fn finish(self) -> Result<(Sieve, u64), Failure> {
        self.writer.finish(true).await?;
        let counts = [("null_key", self.null_keys), ("duplicate_key", self.duplicate_keys)];
        let flag = |(reason, count): (&str, u64)| {
            (count > 0).then(|| Flagged { column_name: String::new(), reason: reason.into(), count })
        };
        let tally = Tally { flagged: counts.into_iter().filter_map(flag).collect(), ..Default::default() };
        self.table.journal.count(tally);
        Ok((self.sieve, self.stamp.position.ordinal))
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
