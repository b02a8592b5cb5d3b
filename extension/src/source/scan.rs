//! Reads a table's stored rows in chunks, for a copy or for `verify`.
//!
//! The table is locked only while a chunk is read, never while it is sent: an ALTER TABLE that waited
//! for a hung sidecar would queue the application's writes behind it. For the same reason a chunk ends
//! by time too. Locks are never waited for, so a scan is never part of a deadlock. Between chunks,
//! anything may happen to the table, so each checks that the relation still has the file it began with.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use bq_cdc_protocol::position::Ctid;
use bq_cdc_protocol::rows::{Action, EntryWriter};
use bq_cdc_protocol::scan::SNAPSHOT_TOO_OLD;
use bq_cdc_protocol::schema::{Column, Leaf, Schema};

use super::describe::{self, Table};
use super::refusal::Refusal;
use super::selection::{COLUMNS_CHANGED, Selection};
use crate::pg::heap::{Scanner, TooOld};
use crate::pg::memory::Context;
use crate::pg::relation::{Lock, Relation};
use crate::pg::transaction::Reading;
use crate::pg::{catalog, process};
use crate::store::Options;

/// A chunk ends at whichever comes first.
const CHUNK_BYTES: usize = 1 << 20;
const CHUNK_TIME: Duration = Duration::from_millis(100);

/// Why there is no chunk.
pub enum Unreadable {
    /// Someone holds a conflicting lock.
    Locked,
    /// The rest of the snapshot's rows cannot be read any more, for this reason.
    Void(&'static str),
    Refused(Refusal),
}

impl From<Refusal> for Unreadable {
    fn from(refusal: Refusal) -> Self {
        match refusal.sqlstate {
            COLUMNS_CHANGED => Self::Void("Its columns changed during the copy."),
            _ => Self::Refused(refusal),
        }
    }
}

/// The rows that are left to read: those after `after` and before block `end`.
pub struct Cursor {
    pub after: Ctid,
    pub end: u32,
}

impl Cursor {
    pub fn is_done(&self) -> bool {
        self.after.block() >= self.end
    }
}

pub struct Scan {
    root: u32,
    scanner: Scanner,
    scratch: Context,
    /// Finding the schema takes a look at every partition, so it is kept while the table's own columns stay.
    schema: Option<((Vec<Column>, i16), Schema)>,
}

impl Scan {
    pub fn new(root: u32) -> Self {
        Self { root, scanner: Scanner::new(), scratch: Context::new(), schema: None }
    }

    /// For a new generation, whose key may be another although the columns are the same.
    pub fn forget_schema(&mut self) {
        self.schema = None;
    }

    /// Runs `read` with the leaf locked and checked.
    pub fn chunk<T>(
        &mut self,
        options: &Options,
        leaf: Leaf,
        reading: &Reading,
        read: impl FnOnce(Chunk) -> Result<T, Unreadable>,
    ) -> Result<T, Unreadable> {
        let _locks = Lock::attempt(self.root).zip(Lock::attempt(leaf.oid)).ok_or(Unreadable::Locked)?;
        self.scratch.scoped(|| {
            catalog::refresh();
            let is_part = catalog::lineage(leaf.oid).contains(&self.root);
            let both = Relation::open(self.root).zip(Relation::open(leaf.oid)).filter(|_| is_part);
            let (root, relation) =
                both.ok_or(Unreadable::Void("A part of it was dropped or detached during the copy."))?;
            if relation.file() != leaf.file {
                return Err(Unreadable::Void("It was rewritten or truncated during the copy."));
            }
            let _toast_locks = lock_toast(&relation).ok_or(Unreadable::Locked)?;
            let columns = (describe::columns(&root, options), root.last_attnum());
            let (_, schema) = match self.schema.take().filter(|(known, _)| *known == columns) {
                Some(known) => self.schema.insert(known),
                None => self.schema.insert((columns, Table::open(self.root)?.schema(options))),
            };
            let selection = Selection::new(&root, schema, options, &relation)?;
            read(Chunk { schema, selection, relation: &relation, reading, scanner: &mut self.scanner })
        })
    }
}

/// Postgres would otherwise wait for these when it fetches a large value, and REINDEX locks only them.
fn lock_toast(relation: &Relation) -> Option<Vec<Lock>> {
    let Some(toast) = relation.toast() else { return Some(Vec::new()) };
    std::iter::once(toast).chain(catalog::indexes(toast)).map(Lock::attempt).collect()
}

/// A relation that is locked, and the plan for its rows.
pub struct Chunk<'a> {
    pub schema: &'a Schema,
    selection: Selection,
    relation: &'a Relation,
    reading: &'a Reading,
    scanner: &'a mut Scanner,
}

impl Chunk<'_> {
    /// Writes some of the rows that pass the filter as inserts, and moves the cursor past them.
    pub fn write(mut self, cursor: &mut Cursor, entries: &mut EntryWriter) -> Result<(), Unreadable> {
        let (deadline, is_costly) = (Instant::now() + CHUNK_TIME, self.selection.is_costly());
        // Vacuum may have cut off empty blocks.
        cursor.end = cursor.end.min(self.relation.blocks());
        while !cursor.is_done() && Instant::now() < deadline {
            process::check_interrupts();
            let (block, mut refusal) = (cursor.after.block(), None);
            let flow = self.scanner.block(self.relation, self.reading, block, |ctid, tuple| {
                if ctid <= cursor.after {
                    return ControlFlow::Continue(());
                }
                cursor.after = ctid;
                let passes = self.selection.passes(self.relation, tuple);
                let write = |passes| match passes {
                    true => self.selection.write(entries, self.relation, (Action::Insert, ctid.0), tuple),
                    false => Ok(()),
                };
                match passes.and_then(write).map(|()| entries.bytes().len() >= CHUNK_BYTES) {
                    Ok(false) if !is_costly || Instant::now() < deadline => return ControlFlow::Continue(()),
                    Ok(_) => {}
                    Err(failure) => refusal = Some(failure),
                }
                ControlFlow::Break(())
            });
            if flow.map_err(|TooOld| Unreadable::Void(SNAPSHOT_TOO_OLD))?.is_break() {
                return refusal.map_or(Ok(()), |refusal| Err(refusal.into()));
            }
            cursor.after = Ctid::new(block + 1, 0);
        }
        Ok(())
    }
}
