//! Replays [`pack`]s.
//!
//! Postgres begins and aborts a transaction of its own for each one that it replays, which costs more than a few rows
//! do. So a transaction that is no more than one pack is replayed here, and a run of those shares one.

use std::cell::{Cell, RefCell};

use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::rows::Action;
use pgrx::pg_sys;

use super::compat::Record;
use super::heap_record::{Rows, TUPLE_HEADER_BYTES};
use super::pack::{self, Entry, File, Span};
use super::packer::{self, Changes};
use super::relation::Relation;
use super::row::Tuple;
use super::{catalog, wal_reader};

// Without pgrx's boundary for errors, since they only set two variables.
unsafe extern "C-unwind" {
    fn SetupHistoricSnapshot(snapshot: pg_sys::Snapshot, commands: *mut pg_sys::HTAB);
    fn TeardownHistoricSnapshot(is_error: bool);
}

thread_local!(static IS_IN_RUN: Cell<bool> = const { Cell::new(false) });

/// Runs `replay` under the catalog that the snapshot sees, and leaves the run's transaction open.
///
/// # Safety
/// The snapshot is a historic one, and alive. No other transaction is open.
#[inline]
pub(super) unsafe fn in_run(snapshot: pg_sys::Snapshot, replay: impl FnOnce()) {
    // SAFETY: the steps of ReorderBufferProcessTXN. What the WAL's reader allocates must outlive the transaction.
    unsafe {
        let lasting = pg_sys::CurrentMemoryContext;
        SetupHistoricSnapshot(snapshot, std::ptr::null_mut());
        if !IS_IN_RUN.replace(true) {
            pg_sys::StartTransactionCommand();
        }
        pg_sys::CurrentMemoryContext = pg_sys::CurTransactionContext;
        replay();
        pg_sys::CurrentMemoryContext = lasting;
        TeardownHistoricSnapshot(false);
    }
}

/// Ends the run's transaction, if one is open. Comes before any other transaction and any sleep between replays.
#[inline]
pub fn end_run() {
    if IS_IN_RUN.take() {
        // SAFETY: `in_run` began it, and has returned.
        unsafe {
            let lasting = pg_sys::CurrentMemoryContext;
            pg_sys::AbortCurrentTransaction();
            pg_sys::CurrentMemoryContext = lasting;
        }
    }
}

/// A logged tuple with its whole header again, in aligned memory.
#[derive(Default)]
struct Restored(Vec<u64>, pg_sys::HeapTupleData);

impl Restored {
    #[inline]
    fn of(&mut self, logged: &[u8]) -> Option<Tuple<'_>> {
        const HEADER_BYTES: usize = std::mem::offset_of!(pg_sys::HeapTupleHeaderData, t_bits);
        // The header ends in what is logged of it.
        let start = (!logged.is_empty()).then_some(HEADER_BYTES - TUPLE_HEADER_BYTES)?;
        let length = start + logged.len();
        if self.0.len() < length.div_ceil(8) {
            self.0.resize(length.div_ceil(8), 0);
        }
        // SAFETY: the buffer has that length, and its start stays zero. It is borrowed for as long as the tuple lives.
        unsafe {
            self.0
                .as_mut_ptr()
                .cast::<u8>()
                .add(start)
                .copy_from_nonoverlapping(logged.as_ptr(), logged.len());
            (self.1.t_len, self.1.t_data) = (length as u32, self.0.as_mut_ptr().cast());
            Tuple::new(&raw mut self.1)
        }
    }
}

/// Replays a pack, under the catalog of its time.
pub(super) fn unpack(bytes: &[u8], changes: &mut dyn Changes) {
    thread_local!(static TUPLES: RefCell<[Restored; 2]> = RefCell::default());
    TUPLES.with_borrow_mut(|tuples| Unpacker { tuples, changes, file: None, relation: None }.unpack(bytes))
}

struct Unpacker<'a> {
    tuples: &'a mut [Restored; 2],
    changes: &'a mut dyn Changes,
    file: Option<File>,
    /// The one that has that file, if its changes are decoded.
    relation: Option<Relation>,
}

impl Unpacker<'_> {
    fn unpack(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            match pack::take(&mut bytes).unwrap_or_else(|| pgrx::error!("a pack of changes is corrupt")) {
                Entry::File(file) => self.enter(file),
                Entry::Row(position, action, tuples) => self.row(position, action, tuples),
                Entry::Ignored(position, count) => {
                    if let Some(relation) = &self.relation {
                        self.changes.ignored(position, relation, count);
                    }
                }
                Entry::Span(span) => self.read_again(span),
            }
        }
    }

    #[inline]
    fn enter(&mut self, file: File) {
        if self.file.replace(file) != Some(file) {
            let found = catalog::relation_with(file)
                .and_then(Relation::open)
                .unwrap_or_else(|| pgrx::error!("could not map file {} to a relation", file.number));
            self.relation = Some(found).filter(Relation::is_decoded);
        }
    }

    #[inline]
    fn row(&mut self, position: Lsn, action: Action, logged: [&[u8]; 2]) {
        if let (Some(relation), [old, new]) = (&self.relation, &mut *self.tuples) {
            self.changes.change(position, relation, action, [old.of(logged[0]), new.of(logged[1])]);
        }
    }

    fn read_again(&mut self, Span { xid, first, last }: Span) {
        let is_ours = |record: &Record| u32::from(record.xid) == xid && packer::is_change(record);
        wal_reader::each([first, last], is_ours, |record| {
            let Some((file, rows)) = packer::plain_rows(record) else {
                pgrx::error!("the WAL at {} is not as bq_cdc first read it", record.position);
            };
            self.enter(file);
            match rows {
                Rows::One(action, tuples) => self.row(record.position, action, tuples),
                Rows::Many(tuples) => {
                    tuples.for_each(|new| self.row(record.position, Action::Insert, [&[], new]))
                }
            }
        });
    }
}
