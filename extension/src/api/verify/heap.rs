//! Reads a table under one snapshot, in the chunks that a copy uses.

use bq_cdc_protocol::position::Ctid;
use bq_cdc_protocol::rows::EntryWriter;
use bq_cdc_protocol::scan::{Answer, Reached};
use bq_cdc_protocol::schema::{Leaf, RelationInfo, Schema};

use super::connection::{Connection, reading, void};
use crate::pg::transaction::Reading;
use crate::source::describe::Table;
use crate::source::refusal::Refusal;
use crate::source::scan::{Chunk, Cursor, Scan, Unreadable};
use crate::store::SourceTable;

pub struct Heap {
    pub leaves: Vec<Leaf>,
    pub relation_info: RelationInfo,
    reading: Reading,
    scan: Scan,
}

impl Heap {
    /// The caller has locked the table and its partitions, and taken the snapshot since.
    pub fn open(entry: &SourceTable, reading: Reading) -> Result<(Schema, Self), Refusal> {
        let table = Table::open(entry.relation)?;
        let relation_info = table.info(&entry.options);
        let heap = Self { leaves: table.extents(), relation_info, reading, scan: Scan::new(entry.relation) };
        Ok((table.schema(&entry.options), heap))
    }

    pub fn scan(
        &mut self,
        entry: &SourceTable,
        schema: &Schema,
        connection: &mut Connection,
    ) -> Result<Answer, Refusal> {
        let (root, mut entries) = (entry.relation, EntryWriter::default());
        for &leaf in &self.leaves {
            let mut cursor = Cursor { after: Ctid::new(0, 0), end: leaf.blocks };
            while !cursor.is_done() {
                let read = |chunk: Chunk| match chunk.schema == schema {
                    true => chunk.write(&mut cursor, &mut entries),
                    false => Err(Unreadable::Void("Its columns changed.")),
                };
                match self.scan.chunk(&entry.options, leaf, &self.reading, read) {
                    Ok(()) => {
                        connection.wait_for(reading())?;
                        connection.send(&Answer::Rows, entries.bytes())?;
                        entries.clear();
                    }
                    Err(Unreadable::Locked) => connection.wait_for_lock()?,
                    Err(Unreadable::Void(_)) => return Ok(void()),
                    Err(Unreadable::Refused(refusal)) => return Err(refusal),
                }
            }
        }
        // A type's labels change under no lock on its tables, and show at once.
        let _locks = connection.lock(|| vec![root])?;
        let is_same =
            Table::open(root)?.info(&entry.options).type_fingerprints == self.relation_info.type_fingerprints;
        Ok(if is_same { Answer::Done(Reached::default()) } else { void() })
    }
}
