//! Reads a table's rows in chunks.
//!
//! The table is locked only while a chunk is read, never while it is sent: an ALTER TABLE that
//! waited for a hung sidecar would queue the application's writes behind it. Locks are never
//! waited for either. In between, anything may happen to the table, so each chunk checks that the
//! relation still has the file that the generation began with.

use std::cell::Cell;
use std::ops::ControlFlow;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::{Began, Export, FromCopier, WriteMode};
use bq_cdc_protocol::position::{Ctid, Lsn};
use bq_cdc_protocol::rows::{EntryWriter, Note};
use bq_cdc_protocol::schema::Leaf;

use super::Line;
use crate::describe::{self, Refusal, Table};
use crate::link::LinkError;
use crate::pg::heap::Scanner;
use crate::pg::memory::Context;
use crate::pg::relation::{Lock, Relation};
use crate::pg::spi;
use crate::pg::transaction::{self, Reading, Transaction};
use crate::pg::{catalog, invalidation, process, shared};
use crate::select::{self, Selection};
use crate::settings;
use crate::store::{Options, SourceTable};

/// A chunk ends at whichever comes first.
const CHUNK_BYTES: usize = 1 << 20;
const CHUNK_BLOCKS: u32 = 1024;

pub const SNAPSHOT_LOST: &str = "Its snapshot was lost.";

pub enum Stop {
    Void(&'static str),
    Refused(Refusal),
    Link(LinkError),
}

impl From<LinkError> for Stop {
    fn from(error: LinkError) -> Self {
        Self::Link(error)
    }
}

thread_local!(static IMPORTING: Cell<bool> = const { Cell::new(false) });

/// Whether the error being raised means that the snapshot's keeper has gone.
pub fn is_importing() -> bool {
    IMPORTING.get()
}

/// A history's snapshot.
struct Held {
    reading: Reading,
    name: String,
    is_keeper: bool,
}

/// A table's options, kept as fresh as the last commit that changed any.
#[derive(Clone)]
struct Latest {
    table: TableId,
    epoch: Option<u64>,
    options: Options,
}

impl Latest {
    /// True if they were read again. Needs a transaction, whose own snapshot does not matter.
    fn refresh(&mut self) -> bool {
        let epoch = shared::epoch(process::database());
        self.epoch.replace(epoch) != Some(epoch) && self.read()
    }

    fn read(&mut self) -> bool {
        // A lock on our own tables must not last as long as a history's snapshot.
        let tables: Vec<SourceTable> = spi::call_unlocked("_source_tables", &());
        match tables.into_iter().find(|table| table.id == self.table) {
            Some(table) => self.options = table.options,
            None => process::exit(),
        }
        true
    }
}

pub struct Reader {
    root: u32,
    write_mode: WriteMode,
    latest: Latest,
    held: Option<Held>,
    /// The transactions that were running when a generation was first asked for, and still are.
    writers: Option<Vec<u32>>,
    scanner: Scanner,
    scratch: Context,
}

impl Reader {
    pub fn new(source: &SourceTable) -> Self {
        let (root, write_mode) = (source.relation, source.write_mode);
        Self {
            root,
            write_mode,
            latest: Latest { table: source.id, epoch: None, options: source.options.clone() },
            held: None,
            writers: None,
            scanner: Scanner::new(),
            scratch: Context::new(),
        }
    }

    /// The snapshot that this copier keeps alive for the others.
    pub fn export(&self) -> Option<String> {
        self.held.as_ref().filter(|held| held.is_keeper).map(|held| held.name.clone())
    }

    /// Takes a generation's snapshot, and describes the table as that sees it.
    pub fn begin(&mut self, is_repair: bool) -> Result<FromCopier, Stop> {
        self.held = None;
        let writers = self.writers.get_or_insert_with(transaction::running);
        writers.retain(|&xid| !transaction::has_finished(xid));
        let must_wait = is_repair && !writers.is_empty();
        transaction::run(|| self.latest.refresh());
        let transaction = Transaction::begin();
        let Some(root_lock) = Lock::attempt(self.root) else { return Ok(FromCopier::Busy) };
        catalog::refresh();
        let leaf_oids = describe::leaf_oids(self.root);
        let locks: Option<Vec<_>> = leaf_oids.iter().map(|&leaf| Lock::attempt(leaf)).collect();
        let Some(locks) = locks else { return Ok(FromCopier::Busy) };

        let before = Table::open(self.root).map_err(Stop::Refused)?.makeup(&self.latest.options);
        if must_wait && !before.renderings.is_empty() {
            // A type changes under no lock on its tables. Rows that were written before, and are
            // not yet committed, would be decoded with the old labels after the new copy.
            return Ok(FromCopier::Busy);
        }
        let reading = transaction.snapshot();
        // From here on the locks must end before the transaction does.
        let locks = (root_lock, locks);
        // After the snapshot: if that lacks a change of the options, the decoder calls for another copy.
        self.latest.read();
        let options = &self.latest.options;
        catalog::refresh();
        let table = Table::open(self.root).map_err(Stop::Refused)?;
        let makeup = table.makeup(options);
        if makeup != before || makeup.leaves != leaf_oids {
            // Attaching a partition or renaming a label does not conflict with our locks.
            return Ok(FromCopier::Busy);
        }
        table.check_options(options).map_err(Stop::Refused)?;
        if self.write_mode == WriteMode::CurrentState {
            table.key(options).map_err(Stop::Refused)?;
        }
        let leaf = |leaf: &Relation| Leaf { oid: leaf.oid(), file: leaf.file(), blocks: leaf.blocks() };
        let began = Began {
            snapshot: reading.snapshot.clone(),
            export: (self.write_mode == WriteMode::AppendOnly).then(|| reading.export()),
            schema: table.schema(options),
            makeup,
            leaves: table.leaves.iter().map(leaf).collect(),
            range_blocks: settings::copy_range_blocks(),
        };
        drop((table, locks));
        self.writers = None;
        self.held = began.export.clone().map(|name| Held { reading, name, is_keeper: true });
        Ok(FromCopier::Began(Box::new(began)))
    }

    /// The last row that the snapshot sees and the filter passes.
    pub fn find_last_row(
        &mut self,
        leaves: &[Leaf],
        under: &Export,
        line: &Line,
    ) -> Result<FromCopier, Stop> {
        self.adopt(Some(under))?;
        let (root, mut latest) = (self.root, self.latest.clone());
        for &leaf in leaves.iter().rev() {
            let (mut end, mut last) = (leaf.blocks, None);
            while end > 0 {
                self.chunk(leaf, line, |scanner, relation, reading| {
                    end = end.min(relation.blocks());
                    let start = end.saturating_sub(CHUNK_BLOCKS);
                    latest.refresh();
                    let (mut selection, mut outcome) =
                        (select_rows(root, &latest.options, relation)?, Ok(()));
                    while end > start && last.is_none() && outcome.is_ok() {
                        end -= 1;
                        let _ = scanner.block(relation, reading, end, |ctid, tuple| {
                            outcome = selection
                                .passes(relation, tuple)
                                .map(|passes| last = passes.then_some(ctid).or(last));
                            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
                        });
                    }
                    outcome.map_err(Stop::Refused)
                })?;
                if let Some(ctid) = last {
                    return Ok(FromCopier::LastRow(Some((leaf.oid, ctid))));
                }
            }
        }
        Ok(FromCopier::LastRow(None))
    }

    /// Sends the rows after `after` and before block `end`.
    pub fn copy(
        &mut self,
        leaf: Leaf,
        mut after: Ctid,
        mut end: u32,
        under: Option<&Export>,
        line: &Line,
    ) -> Result<FromCopier, Stop> {
        self.adopt(under)?;
        let (root, mut latest) = (self.root, self.latest.clone());
        let (mut entries, mut plan) = (EntryWriter::default(), None);
        loop {
            let horizon = self.chunk(leaf, line, |scanner, relation, reading| {
                let stale = invalidation::take().unwrap_or_default();
                if latest.refresh() || stale.rights || stale.covers(root) || stale.covers(leaf.oid) {
                    plan = None;
                }
                let selection = match &mut plan {
                    Some(selection) => selection,
                    None => plan.insert(plan_rows(root, &latest.options, relation, &mut entries)?),
                };
                // Vacuum may have cut off empty blocks.
                end = end.min(relation.blocks());
                for block in after.block()..end.min(after.block().saturating_add(CHUNK_BLOCKS)) {
                    let mut failure = None;
                    let flow = scanner.block(relation, reading, block, |ctid, tuple| {
                        if ctid > after {
                            if let Err(refusal) = selection.write(&mut entries, relation, ctid.0, tuple) {
                                failure = Some(Stop::Refused(refusal));
                                return ControlFlow::Break(());
                            }
                            after = ctid;
                        }
                        match entries.bytes().len() >= CHUNK_BYTES {
                            true => ControlFlow::Break(()),
                            false => ControlFlow::Continue(()),
                        }
                    });
                    if flow.is_break() {
                        return failure.map_or(Ok(()), Err);
                    }
                    after = Ctid::new(block + 1, 0);
                }
                Ok(())
            })?;
            line.send(&FromCopier::Rows, entries.bytes())?;
            entries.clear();
            if after.block() >= end {
                self.latest = latest;
                return Ok(FromCopier::Copied { horizon });
            }
        }
    }

    /// Makes `under` the snapshot to read with; `None` means a fresh one for each chunk.
    fn adopt(&mut self, under: Option<&Export>) -> Result<(), Stop> {
        if self.held.as_ref().map(|held| &held.name) != under.map(|export| &export.name) {
            self.held = None;
            if let Some(export) = under {
                if !transaction::is_exported(&export.name) {
                    return Err(Stop::Void(SNAPSHOT_LOST));
                }
                IMPORTING.set(true);
                let reading = Transaction::begin().import(&export.name);
                IMPORTING.set(false);
                self.held = Some(Held { reading, name: export.name.clone(), is_keeper: false });
            }
        }
        match self.held.as_ref().map(|held| &held.reading.snapshot).zip(under.map(|export| &export.snapshot))
        {
            Some((held, wanted)) if (held.xmax, &held.running) != (wanted.xmax, &wanted.running) => {
                Err(Stop::Void(SNAPSHOT_LOST))
            }
            _ => Ok(()),
        }
    }

    /// Runs `read` with the leaf locked and checked. Returns the end of the WAL that it could see.
    fn chunk(
        &mut self,
        leaf: Leaf,
        line: &Line,
        read: impl FnOnce(&mut Scanner, &Relation, &Reading) -> Result<(), Stop>,
    ) -> Result<Lsn, Stop> {
        loop {
            process::check_interrupts();
            let fresh;
            let reading = match &self.held {
                Some(held) => &held.reading,
                None => {
                    fresh = Transaction::begin().snapshot();
                    &fresh
                }
            };
            if let Some(_locks) = Lock::attempt(self.root).zip(Lock::attempt(leaf.oid)) {
                return self.scratch.scoped(|| {
                    catalog::refresh();
                    let relation =
                        Relation::open(leaf.oid).filter(|_| catalog::lineage(leaf.oid).contains(&self.root));
                    let relation = relation
                        .ok_or(Stop::Void("A part of it was dropped or detached during the copy."))?;
                    if relation.file() != leaf.file {
                        return Err(Stop::Void("It was rewritten or truncated during the copy."));
                    }
                    read(&mut self.scanner, &relation, reading).map(|()| reading.snapshot.wal_end)
                });
            }
            line.pause()?;
        }
    }
}

/// Plans the leaf's rows under the table's present schema, and tells the sidecar that schema.
fn plan_rows(
    root: u32,
    options: &Options,
    leaf: &Relation,
    entries: &mut EntryWriter,
) -> Result<Selection, Stop> {
    let selection = select_rows(root, options, leaf)?;
    entries.note(0, &Note::Schema(selection.schema.clone())).map_err(LinkError::Frame)?;
    Ok(selection)
}

fn select_rows(root: u32, options: &Options, leaf: &Relation) -> Result<Selection, Stop> {
    let selection = Table::open(root).and_then(|table| Selection::new(&table, options, leaf));
    selection.map_err(|refusal| match refusal.sqlstate {
        select::COLUMNS_CHANGED => Stop::Void("Its columns changed during the copy."),
        _ => Stop::Refused(refusal),
    })
}
