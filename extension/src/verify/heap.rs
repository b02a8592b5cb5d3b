//! Reads a table under one snapshot. As for a copy, it is locked only while a chunk is read.

use std::ops::ControlFlow;

use bq_cdc_protocol::position::Ctid;
use bq_cdc_protocol::rows::EntryWriter;
use bq_cdc_protocol::schema::{Leaf, Schema};
use bq_cdc_protocol::verify::FromSource;

use super::Line;
use super::source::{reading, void};
use crate::describe::{Refusal, Table};
use crate::pg::heap::Scanner;
use crate::pg::memory::Context;
use crate::pg::process;
use crate::pg::relation::Relation;
use crate::pg::transaction::Reading;
use crate::select::Selection;
use crate::store::SourceTable;

/// A chunk ends at whichever comes first.
const CHUNK_BYTES: usize = 1 << 20;
const CHUNK_BLOCKS: u32 = 1024;

pub struct Heap {
    pub leaves: Vec<Leaf>,
    renderings: Vec<(u32, u32)>,
    reading: Reading,
    scanner: Scanner,
    scratch: Context,
}

impl Heap {
    /// The caller has locked the table and its partitions, and taken the snapshot since.
    pub fn open(entry: &SourceTable, reading: Reading) -> Result<(Schema, Self), Refusal> {
        let table = Table::open(entry.relation)?;
        let leaf = |leaf: &Relation| Leaf { oid: leaf.oid(), file: leaf.file(), blocks: leaf.blocks() };
        let (leaves, renderings) =
            (table.leaves.iter().map(leaf).collect(), table.makeup(&entry.options).renderings);
        let heap = Self { leaves, renderings, reading, scanner: Scanner::new(), scratch: Context::new() };
        Ok((table.schema(&entry.options), heap))
    }

    pub fn scan(
        &mut self,
        entry: &SourceTable,
        schema: &Schema,
        line: &mut Line,
    ) -> Result<FromSource, Refusal> {
        let (root, mut entries) = (entry.relation, EntryWriter::default());
        for leaf in self.leaves.clone() {
            let mut after = Ctid::new(0, 0);
            while after.block() < leaf.blocks {
                process::check_interrupts();
                let locks = line.lock(|| vec![root, leaf.oid])?;
                let Some(last) = self.chunk(entry, schema, leaf, after, &mut entries)? else {
                    return Ok(void());
                };
                drop(locks);
                line.wait_for(reading())?;
                line.send(&FromSource::Rows, entries.bytes())?;
                entries.clear();
                after = last;
            }
        }
        // A type's labels change under no lock on its tables, and show at once.
        let _locks = line.lock(|| vec![root])?;
        let is_same = Table::open(root)?.makeup(&entry.options).renderings == self.renderings;
        Ok(if is_same { FromSource::Scanned } else { void() })
    }

    /// Writes some rows after `after`, and says where it stopped. `None` if the table is another now.
    fn chunk(
        &mut self,
        entry: &SourceTable,
        schema: &Schema,
        leaf: Leaf,
        mut after: Ctid,
        entries: &mut EntryWriter,
    ) -> Result<Option<Ctid>, Refusal> {
        let Self { reading, scanner, scratch, .. } = self;
        scratch.scoped(|| {
            let table = Table::open(entry.relation)?;
            let is_same = |found: &&Relation| (found.oid(), found.file()) == (leaf.oid, leaf.file);
            let Some(relation) = table.leaves.iter().find(is_same) else { return Ok(None) };
            let mut selection = Selection::new(&table, &entry.options, relation)?;
            if selection.schema != *schema {
                return Ok(None);
            }
            let (end, mut failure) = (leaf.blocks.min(after.block().saturating_add(CHUNK_BLOCKS)), Ok(()));
            // Vacuum may have cut off empty blocks.
            for block in after.block()..end.min(relation.blocks()) {
                let flow = scanner.block(relation, reading, block, |ctid, tuple| {
                    if ctid > after {
                        (failure, after) = (selection.write(entries, relation, ctid.0, tuple), ctid);
                    }
                    match failure.is_err() || entries.bytes().len() >= CHUNK_BYTES {
                        true => ControlFlow::Break(()),
                        false => ControlFlow::Continue(()),
                    }
                });
                if flow.is_break() {
                    return failure.map(|()| Some(after));
                }
            }
            Ok(Some(Ctid::new(end, 0)))
        })
    }
}
