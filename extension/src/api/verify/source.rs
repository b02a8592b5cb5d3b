//! A table's rows as a copy or a poll would send them, read in a user's session.

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::scan::{Answer, Began, Reached};
use bq_cdc_protocol::schema::Schema;

use super::connection::{reading, void};
use super::heap::Heap;
use super::{Call, Connection, Subject, removed};
use crate::pg::catalog;
use crate::pg::display::Display;
use crate::pg::relation::Relation;
use crate::pg::spi::{self, Access};
use crate::pg::transaction::{self, Reading};
use crate::source::query::{self, Halt, Read, Source as Polled};
use crate::source::refusal::Refusal;
use crate::source::rights;
use crate::store::SourceTable;
use crate::store::options::Options;

pub struct Source {
    entry: SourceTable,
    schema: Schema,
    display: Display,
    /// A polled source has none, and is read as it is at each scan.
    heap: Option<Heap>,
}

/// The table's options as they are now, if the caller may read all that they send.
pub fn readable(call: &Call, id: TableId, connection: &mut Connection) -> Result<SourceTable, Refusal> {
    let _lock = connection.lock(|| vec![call.relation])?;
    let entry =
        spi::call::<Vec<SourceTable>>("_source_tables", Access::Read, &id).pop().ok_or_else(removed)?;
    let root = Relation::open(call.relation).ok_or_else(Refusal::dropped)?;
    rights::check_reader(&root, &Options { added_by: call.caller, ..entry.options.clone() })?;
    Ok(entry)
}

impl Source {
    pub fn open(call: &Call, id: TableId, connection: &mut Connection) -> Result<(Self, Began), Refusal> {
        let root = call.relation;
        let _locks = connection.lock(|| [vec![root], catalog::leaf_oids(root)].concat())?;
        let entry = readable(call, id, connection)?;
        // After the options, so that it counts the copy that a change to them called for.
        let Subject { resyncs, is_polled, .. } = Subject::find(root)?;
        let reading = Reading::latest();
        let snapshot = reading.snapshot.clone();
        let (schema, heap) = match is_polled {
            true => (Polled::open(&entry, &call.display)?.schema().clone(), None),
            false => Heap::open(&entry, reading).map(|(schema, heap)| (schema, Some(heap)))?,
        };
        let (leaves, relation_info) =
            heap.as_ref().map(|heap| (heap.leaves.clone(), heap.relation_info.clone())).unwrap_or_default();
        let began = Began {
            snapshot,
            export: None,
            schema: schema.clone(),
            relation_info,
            leaves,
            range_blocks: 1,
            resyncs,
            polled: None,
        };
        Ok((Self { entry, schema, display: call.display.clone(), heap }, began))
    }

    /// Sends the rows, and returns the message that ends them.
    pub fn scan(&mut self, connection: &mut Connection) -> Result<Answer, Refusal> {
        match &mut self.heap {
            Some(heap) => heap.scan(&self.entry, &self.schema, connection),
            None => transaction::undone(|| self.query(connection)),
        }
    }

    fn query(&self, connection: &mut Connection) -> Result<Answer, Refusal> {
        let _locks = connection.lock(|| vec![self.entry.relation])?;
        let (_reading, mut source) = (Reading::latest(), Polled::open(&self.entry, &self.display)?);
        if *source.schema() != self.schema {
            return Ok(void());
        }
        let send = |entries: &[u8]| {
            connection.wait_for(reading())?;
            connection.send_promptly(&Answer::Rows, entries)
        };
        match source.scan(Read::EVERYTHING, || (), send) {
            Ok(_) => Ok(Answer::Done(Reached::default())),
            Err(Halt::Refused(refusal) | Halt::Sink(refusal)) => Err(refusal),
            // Its words could quote what only the source's reader may see.
            Err(Halt::Failed(failure)) => Err(Refusal {
                sqlstate: "38000",
                detail: format!("Its query failed with {}.", failure.raised.condition()),
                hint: query::rights_hint(&failure)
                    .unwrap_or_else(|| "To see the whole error, select from it yourself.".into()),
            }),
        }
    }
}
