//! Puts plain row changes into the reorder buffer by the [`pack`], each as one transactional message.
//!
//! Postgres allocates, looks up and spills every change on its own, with three system calls for each that is spilled.
//! A pack costs that once for some dozen rows, and the rows of a table that nobody follows are only counted. The reorder
//! buffer still does all else: subtransactions, aborts, snapshots, TOAST and the limit on memory.
//!
//! A pack takes the place of its first change. So it is closed before anything else can be queued for its transaction:
//! at that transaction's other records, at a subtransaction's first record, and at the end of any transaction that may have
//! changed the catalog. A transaction that commits with all its changes in an open pack is [`Whole`], and never queued.
//!
//! A transaction that would outgrow that limit stops keeping its rows. Its packs only say where in the WAL those are, and the
//! replay reads them again. That is cheaper than spill files, takes no disk, and the slot keeps that WAL anyway.

use std::ffi::{CStr, c_char};

use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::rows::Action;
use pgrx::pg_sys::{self, LogicalDecodingContext as Context, RmgrIds, TransactionId};

use super::compat::{self, Record};
use super::heap_record::{HeapRecord, Rows};
use super::pack::{File, Pack};
use super::relation::Relation;
use super::row::Tuple;

pub(super) const PREFIX: &CStr = c"bq_cdc_pack";
/// A pack is closed once it has this size. Postgres reads 4,096 spilled changes back at once, which is then 32 to 64 MB.
const PACK_BYTES: usize = 8 << 10;
/// It does that for every subtransaction at the same time.
const SUBTRANSACTION_PACK_BYTES: usize = 200;
const MAX_OPEN: usize = 32;

// Without pgrx's boundary for errors, which they share.
unsafe extern "C-unwind" {
    fn ReorderBufferAssignChild(
        buffer: *mut pg_sys::ReorderBuffer,
        top: TransactionId,
        own: TransactionId,
        lsn: u64,
    );
    fn ReorderBufferProcessXid(buffer: *mut pg_sys::ReorderBuffer, xid: TransactionId, lsn: u64);
    fn ReorderBufferXidHasBaseSnapshot(buffer: *mut pg_sys::ReorderBuffer, xid: TransactionId) -> bool;
    fn SnapBuildProcessChange(builder: *mut pg_sys::SnapBuild, xid: TransactionId, lsn: u64) -> bool;
}

/// Takes the changes of the transaction that is being replayed.
pub trait Changes {
    /// The tuples are the old and the new row.
    fn change(&mut self, position: Lsn, relation: &Relation, action: Action, tuples: [Option<Tuple>; 2]);
    /// Whether a change that is being read need only be counted. That may be a guess, and is asked between replays.
    fn ignores(&mut self, file: File, position: Lsn) -> bool;
    /// In place of so many calls of [`Self::change`].
    fn ignored(&mut self, position: Lsn, relation: &Relation, count: u64);
}

/// What is known of a transaction of which the reorder buffer has no change.
#[derive(Clone, Copy)]
pub(super) struct Whole {
    /// Where it first wrote.
    pub began: Lsn,
    /// The catalog that it wrote under. This lives until the reorder buffer forgets the transaction.
    pub snapshot: pg_sys::Snapshot,
}

#[derive(Default)]
struct Standing {
    /// Each spilled subtransaction has its own 4,096 changes in memory during the replay, so its packs only count.
    is_top: bool,
    whole: Option<Whole>,
    /// How many more bytes it may queue before its packs are folded.
    room: usize,
}

#[derive(Default)]
struct Open {
    xid: TransactionId,
    standing: Standing,
    pack: Pack,
}

/// The transactions that have an open pack. Those past `count` only keep their buffers.
#[derive(Default)]
pub(super) struct Packer {
    open: Vec<Open>,
    count: usize,
}

/// Whether [`Packer::take`] must see the record before Postgres does.
#[inline]
pub(super) fn concerns(record: &Record) -> bool {
    use RmgrIds::*;
    record.top_xid != TransactionId::INVALID
        || matches!(record.manager, RM_HEAP_ID | RM_HEAP2_ID | RM_XACT_ID | RM_STANDBY_ID | RM_LOGICALMSG_ID)
}

#[inline]
fn of_heap<'a>(record: &Record<'a>) -> HeapRecord<'a> {
    HeapRecord {
        is_heap2: record.manager == RmgrIds::RM_HEAP2_ID,
        info: record.info,
        main: record.main,
        block: record.block.map_or(&[], |(_, data)| data),
    }
}

/// Whether it is a record of the heap for which Postgres may queue something.
#[inline]
pub(super) fn is_change(record: &Record) -> bool {
    matches!(record.manager, RmgrIds::RM_HEAP_ID | RmgrIds::RM_HEAP2_ID) && of_heap(record).may_be_queued()
}

/// The rows of such a record, if a pack can take them.
#[inline]
pub(super) fn plain_rows<'a>(record: &Record<'a>) -> Option<(File, Rows<'a>)> {
    record.block.and_then(|(file, _)| compat::local_file(&file)).zip(of_heap(record).plain_rows())
}

impl Packer {
    /// True if Postgres must not process the record.
    ///
    /// # Safety
    /// The context's reader has just returned the record.
    #[inline]
    pub(super) unsafe fn take(
        &mut self,
        context: *mut Context,
        record: &Record,
        changes: &mut dyn Changes,
    ) -> bool {
        use RmgrIds::*;
        // SAFETY: the caller's promise.
        unsafe {
            if record.top_xid != TransactionId::INVALID
                || matches!(record.manager, RM_XACT_ID | RM_STANDBY_ID)
            {
                self.close_all(context);
            }
            match record.manager {
                // Any role can write a message, and one that passed for a pack would forge rows.
                RM_LOGICALMSG_ID if has_our_prefix(record.main) => {
                    register(context, record);
                    return true;
                }
                RM_LOGICALMSG_ID => {}
                _ if is_change(record) => {
                    if let Some((file, rows)) = plain_rows(record)
                        && self.add(context, record, file, rows, changes)
                    {
                        return true;
                    }
                }
                _ => return false,
            }
            self.open[..self.count]
                .iter_mut()
                .filter(|open| open.xid == record.xid)
                .for_each(|open| open.queue(context));
            false
        }
    }

    /// In place of [`Self::take`], for the commit of a transaction that has no subtransactions and has left the catalog
    /// alone. Gives its pack if that is all it did.
    ///
    /// # Safety
    /// The context is the one that the packs were made for.
    #[inline]
    pub(super) unsafe fn commit(
        &mut self,
        context: *mut Context,
        xid: TransactionId,
    ) -> Option<(Whole, &[u8])> {
        let place = self.open[..self.count].iter().position(|open| open.xid == xid)?;
        self.count -= 1;
        self.open.swap(place, self.count);
        let open = &mut self.open[self.count];
        if open.standing.whole.is_none() {
            // SAFETY: the caller's promise.
            unsafe { open.queue(context) };
        }
        Some((open.standing.whole?, open.pack.bytes()))
    }

    /// # Safety
    /// As for [`Self::take`].
    #[inline]
    unsafe fn add(
        &mut self,
        context: *mut Context,
        record: &Record,
        file: File,
        rows: Rows,
        changes: &mut dyn Changes,
    ) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let known = self.open[..self.count].iter().position(|open| open.xid == record.xid);
            let Some(place) = known.or_else(|| self.begin(context, record)) else { return false };
            let (open, position) = (&mut self.open[place], record.position);
            match (changes.ignores(file, position), rows) {
                (true, Rows::One(..)) => open.pack.count(file, position, 1),
                (true, Rows::Many(tuples)) => open.pack.count(file, position, tuples.count() as u64),
                // A whole old row can have any size, and the buffers for packs never shrink.
                _ if !open.standing.is_top || record.main.len() > PACK_BYTES => return false,
                (false, Rows::One(action, tuples)) => open.pack.add(file, position, action, tuples),
                (false, Rows::Many(tuples)) => {
                    tuples.for_each(|new| open.pack.add(file, position, Action::Insert, [&[], new]))
                }
            }
            let limit = if open.standing.is_top { PACK_BYTES } else { SUBTRANSACTION_PACK_BYTES };
            if open.pack.bytes().len() >= limit && !open.fold() {
                open.queue(context);
            }
            true
        }
    }

    /// `None` if the transaction began too early to be decoded.
    ///
    /// # Safety
    /// As for [`Self::take`].
    unsafe fn begin(&mut self, context: *mut Context, record: &Record) -> Option<usize> {
        // SAFETY: the caller's promise.
        let standing = unsafe {
            if self.count == MAX_OPEN {
                self.close_all(context);
            }
            register(context, record)?
        };
        if self.count == self.open.len() {
            self.open.push(Open::default());
        }
        let open = &mut self.open[self.count];
        (open.xid, open.standing) = (record.xid, standing);
        open.pack.clear();
        self.count += 1;
        Some(self.count - 1)
    }

    /// # Safety
    /// The context is the one that the packs were made for.
    #[inline]
    unsafe fn close_all(&mut self, context: *mut Context) {
        // SAFETY: the caller's promise.
        self.open[..std::mem::take(&mut self.count)]
            .iter_mut()
            .for_each(|open| unsafe { open.queue(context) });
    }
}

impl Open {
    /// False if the pack keeps its rows.
    fn fold(&mut self) -> bool {
        self.standing.is_top && self.standing.room == 0 && self.pack.fold(self.xid.into())
    }

    /// # Safety
    /// The context is the one that the pack was made for.
    unsafe fn queue(&mut self, context: *mut Context) {
        self.standing.whole = None;
        self.fold();
        let bytes = self.pack.bytes();
        self.standing.room = self.standing.room.saturating_sub(bytes.len());
        if !bytes.is_empty() {
            // SAFETY: the steps of ReorderBufferQueueMessage, after which the buffer owns the change and frees both copies.
            // That function allocates where a freed piece only serves another of its size, and so would keep the memory.
            unsafe {
                let buffer = (*context).reorder;
                let copy = |bytes: &[u8]| {
                    let copy = pg_sys::MemoryContextAlloc((*buffer).tup_context, bytes.len()).cast::<u8>();
                    copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                    copy.cast::<c_char>()
                };
                let change = compat::new_change(buffer);
                (*change).action = pg_sys::ReorderBufferChangeType::REORDER_BUFFER_CHANGE_MESSAGE;
                (*change).data.msg.prefix = copy(PREFIX.to_bytes_with_nul());
                (*change).data.msg.message = copy(bytes);
                (*change).data.msg.message_size = bytes.len();
                pg_sys::ReorderBufferQueueChange(buffer, self.xid, self.pack.position.0, change, false);
            }
            self.pack.clear();
        }
    }
}

/// The main data of a message's record: its database, a flag and two sizes, and then its prefix.
fn has_our_prefix(message: &[u8]) -> bool {
    message.get(8 + 2 * size_of::<usize>()..).is_some_and(|rest| rest.starts_with(PREFIX.to_bytes_with_nul()))
}

/// Does what Postgres does for any change before it reads that. `None` if the record's transaction is not to be decoded.
///
/// # Safety
/// The context's reader has just returned the record.
unsafe fn register(context: *mut Context, record: &Record) -> Option<Standing> {
    let (xid, lsn) = (record.xid, record.position.0);
    // SAFETY: the first steps of LogicalDecodingProcessRecord and heap_decode. The buffer remembers the
    // transaction that it has last looked up, and keeps that until its end.
    unsafe {
        pg_sys::ffi::pg_guard_ffi_boundary(|| {
            let buffer = (*context).reorder;
            if record.top_xid != TransactionId::INVALID {
                ReorderBufferAssignChild(buffer, record.top_xid, xid, lsn);
            }
            ReorderBufferProcessXid(buffer, xid, lsn);
            let last = (*buffer).by_txn_last_txn;
            let is_top = (*buffer).by_txn_last_xid == xid
                && !last.is_null()
                && (*last).txn_flags & pg_sys::RBTXN_IS_SUBXACT == 0;
            // A transaction gets its snapshot at its first change.
            let is_first = is_top && !ReorderBufferXidHasBaseSnapshot(buffer, xid);
            let whole = || Whole { began: Lsn((*last).first_lsn), snapshot: (*last).base_snapshot };
            let half_the_limit = pg_sys::logical_decoding_work_mem as usize * 1024 / 2;
            let room = match is_top && (*last).txn_flags & pg_sys::RBTXN_IS_SERIALIZED == 0 {
                true => half_the_limit.saturating_sub((*last).size),
                false => 0,
            };
            (xid != TransactionId::INVALID && SnapBuildProcessChange((*context).snapshot_builder, xid, lsn))
                .then(|| Standing { is_top, whole: is_first.then(whole), room })
        })
    }
}
