//! A table's rows as a copy or a poll would send them, read in a user's session.

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::schema::Schema;
use bq_cdc_protocol::verify::{Began, FromSource};

use super::heap::Heap;
use super::{Call, Line, Subject, removed};
use crate::choices::Options;
use crate::describe::{self, Refusal};
use crate::pg::relation::Relation;
use crate::pg::spi::{self, Access};
use crate::pg::transaction::{self, Reading};
use crate::poll::source::{Halt, Source as Polled};
use crate::select;
use crate::store::SourceTable;

pub struct Source {
    entry: SourceTable,
    schema: Schema,
    /// A polled source has none, and is read as it is at each scan.
    heap: Option<Heap>,
}

pub fn void() -> FromSource {
    FromSource::Void("It was altered, rewritten or truncated.".into())
}

pub fn reading() -> Problem {
    Problem::new("the table to be read", "Give a longer timeout.")
}

/// The table's options as they are now, if the caller may read all that they send.
pub fn readable(call: &Call, id: TableId, line: &mut Line) -> Result<SourceTable, Refusal> {
    let _lock = line.lock(|| vec![call.relation])?;
    let sources: Vec<SourceTable> = spi::call("_source_tables", Access::Read, &());
    let entry = sources.into_iter().find(|source| source.id == id).ok_or_else(removed)?;
    let root = Relation::open(call.relation).ok_or_else(Refusal::dropped)?;
    select::check_reader(&root, &Options { added_by: call.caller, ..entry.options.clone() })?;
    Ok(entry)
}

impl Source {
    pub fn open(call: &Call, id: TableId, line: &mut Line) -> Result<(Self, Began), Refusal> {
        let root = call.relation;
        let _locks = line.lock(|| [vec![root], describe::leaf_oids(root)].concat())?;
        let entry = readable(call, id, line)?;
        // After the options, so that it counts the copy that a change to them called for.
        let Subject { resyncs, is_polled, .. } = Subject::find(root)?;
        let reading = Reading::latest();
        let snapshot = reading.snapshot.clone();
        let (schema, heap) = match is_polled {
            true => (Polled::open(&entry)?.schema().clone(), None),
            false => Heap::open(&entry, reading).map(|(schema, heap)| (schema, Some(heap)))?,
        };
        let leaves = || heap.iter().flat_map(|heap| &heap.leaves);
        let began = Began {
            snapshot,
            schema: schema.clone(),
            leaves: leaves().map(|leaf| leaf.oid).collect(),
            blocks: leaves().map(|leaf| u64::from(leaf.blocks)).sum(),
            resyncs,
        };
        Ok((Self { entry, schema, heap }, began))
    }

    /// Sends the rows, and returns the message that ends them.
    pub fn scan(&mut self, line: &mut Line) -> Result<FromSource, Refusal> {
        match &mut self.heap {
            Some(heap) => heap.scan(&self.entry, &self.schema, line),
            None => transaction::undone(|| self.query(line)),
        }
    }

    fn query(&self, line: &mut Line) -> Result<FromSource, Refusal> {
        let _locks = line.lock(|| vec![self.entry.relation])?;
        let (_reading, mut source) = (Reading::latest(), Polled::open(&self.entry)?);
        if *source.schema() != self.schema {
            return Ok(void());
        }
        let send = |entries: &[u8]| {
            line.wait_for(reading())?;
            line.send_promptly(&FromSource::Rows, entries)
        };
        match source.scan(bq_cdc_protocol::poll::Read { from: None, is_increment: false }, || (), send) {
            Ok(_) => Ok(FromSource::Scanned),
            Err(Halt::Refused(refusal) | Halt::Sink(refusal)) => Err(refusal),
        }
    }
}
