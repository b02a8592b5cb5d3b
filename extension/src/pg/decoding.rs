//! Logical decoding: the loop over WAL records, and the output plugin that it calls back.
//!
//! One context lives as long as the worker, outside any transaction, as in a walsender.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use bq_cdc_protocol::position::{Commit, Lsn};
use bq_cdc_protocol::rows::Action;
use bq_cdc_protocol::verify::MAX_REPAIRED_KEYS;
use pgrx::pg_sys::{self, LogicalDecodingContext as Context, ReorderBufferChangeType as ChangeType};
use pgrx::pg_sys::{ReorderBufferChange as Change, ReorderBufferTXN as Transaction};
use pgrx::{PgLogLevel, PgSqlErrorCode, pg_guard};

use super::compat::Record;
use super::packer::{self, Changes, Packer, Whole};
use super::relation::{Lock, Relation};
use super::rewrite::Rewrite;
use super::row::Tuple;
use super::{catalog, compat, process, replay, slot, text, wal, wal_reader};

// Without pgrx's boundary for errors: the first shares one, and the others raise none.
unsafe extern "C-unwind" {
    fn LogicalDecodingProcessRecord(context: *mut Context, reader: *mut pg_sys::XLogReaderState);
    fn ParseCommitRecord(info: u8, record: *const u8, parsed: *mut pg_sys::xl_xact_parsed_commit);
    fn ReorderBufferXidHasCatalogChanges(
        buffer: *mut pg_sys::ReorderBuffer,
        xid: pg_sys::TransactionId,
    ) -> bool;
    fn SnapBuildCurrentState(builder: *mut pg_sys::SnapBuild) -> i32;
    fn SnapBuildXactNeedsSkip(builder: *mut pg_sys::SnapBuild, lsn: u64) -> bool;
}

/// Receives committed transactions, whole and in commit order, from every replication origin.
pub trait Output: Changes {
    /// Comes before the transaction is replayed, in no transaction but a [run](replay). Its record ends at `end`.
    fn before_commit(&mut self, commit: Commit, end: Lsn);
    /// `began` is where that transaction first wrote.
    fn begin(&mut self, began: Lsn);
    fn truncate(&mut self, position: Lsn, relations: &[u32]);
    fn remark(&mut self, relation: u32, remark: Remark);
    /// See [`log_differing`].
    fn differing(&mut self, relation: u32, keys: Vec<u64>);
    /// Comes before the rows of the rewrite.
    fn rewrite(&mut self, relation: u32, rewrite: Rewrite);
    fn commit(&mut self, altered: Altered);
    /// The rest of a record is not on disk yet. Should sleep a little.
    fn idle(&mut self);
}

/// What a transaction did to the catalog.
pub enum Altered {
    Nothing,
    /// What invalidations tell of, and the comments on these objects, which cause none.
    Definitions {
        commented: Vec<u32>,
    },
    /// Comments too, on objects that cannot be told any more.
    AnyComment,
}

const MESSAGE_PREFIX: &CStr = c"bq_cdc";

/// What a transaction says of a relation, because the catalog at its commit will not show it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Remark {
    /// It, or a table that it is part of, has become a partition or a child.
    Attached = 0,
    AttachedEmpty = 1,
    /// It was altered while it was unlogged, perhaps to be logged again.
    Unlogged = 2,
    /// It gains or loses an inheritance child.
    Rearranged = 3,
    /// It has gained a column that one of its children had already.
    Merged = 4,
}

/// In place of a remark's code, before the bytes of a [`Rewrite`].
const REWRITE: u8 = b'w';

/// Has [`Output::remark`] called when the current transaction is decoded.
pub(super) fn log_remark(relation: u32, remark: Remark) {
    compat::log_message(MESSAGE_PREFIX, &[&relation.to_le_bytes()[..], &[remark as u8]].concat());
}

const DIFFERING_PREFIX: &CStr = c"bq_cdc_repair";

/// Has [`Output::differing`] called with these hashes of keys when the current transaction is decoded.
/// It also invalidates the table, which no message of just any role's can.
pub fn log_differing(relation: u32, keys: &[u64]) {
    let words = std::iter::once(relation.into()).chain(keys.iter().copied());
    compat::log_message(DIFFERING_PREFIX, &Vec::from_iter(words.flat_map(u64::to_le_bytes)));
    // SAFETY: in a transaction. It raises an error if the table has been dropped.
    unsafe { pg_sys::CacheInvalidateRelcacheByRelid(relation.into()) };
}

/// Has [`Output::rewrite`] called when the current transaction is decoded.
pub(super) fn log_rewrite(relation: u32, rewrite: &[u8]) {
    compat::log_message(MESSAGE_PREFIX, &[&relation.to_le_bytes()[..], &[REWRITE], rewrite].concat());
}

fn routine() -> pg_sys::XLogReaderRoutine {
    wal_reader::routine(Some(read_page))
}

/// Creates the slot and returns where it starts. Waits for the transactions that are writing.
pub fn create_slot() -> Lsn {
    // SAFETY: the steps of pg_create_logical_replication_slot, outside a transaction.
    unsafe {
        pg_sys::CheckLogicalDecodingRequirements();
        compat::create_slot(&slot::c_name());
        let context = pg_sys::CreateInitDecodingContext(
            c"bq_cdc".as_ptr(),
            null_mut(),
            false,
            0,
            &mut routine(),
            None,
            None,
            None,
        );
        (*(*context).reorder).stream_abort = Some(on_stream_abort);
        pg_sys::DecodingContextFindStartpoint(context);
        pg_sys::FreeDecodingContext(context);
        pg_sys::ReplicationSlotPersist();
        let start = (*pg_sys::MyReplicationSlot).data.confirmed_flush;
        pg_sys::ReplicationSlotRelease();
        Lsn(start)
    }
}

/// The acquired slot and its context. Both are released when the process exits.
pub struct Decoding(*mut Context, Packer);

impl Decoding {
    /// Decodes the commits from `start` on. `None` if someone has moved the slot past that.
    pub fn start(slot: &str, start: Lsn) -> Option<Self> {
        // SAFETY: the steps of pg_logical_slot_get_changes, in a memory context that is never reset.
        unsafe {
            pg_sys::CurrentMemoryContext = pg_sys::TopMemoryContext;
            pg_sys::CheckLogicalDecodingRequirements();
            compat::acquire_slot(&text::c_string(slot));
            let slot = (*pg_sys::MyReplicationSlot).data;
            if slot.confirmed_flush > start.0 || compat::slot_is_invalidated(&slot) {
                return None;
            }
            let context =
                pg_sys::CreateDecodingContext(start.0, null_mut(), false, &mut routine(), None, None, None);
            (*(*context).reorder).stream_abort = Some(on_stream_abort);
            pg_sys::XLogBeginRead((*context).reader, slot.restart_lsn);
            pg_sys::InvalidateSystemCaches();
            Some(Self(context, Packer::default()))
        }
    }

    /// The end of the last record that was processed.
    #[inline]
    pub fn position(&self) -> Lsn {
        // SAFETY: the context and its reader live until the process exits.
        Lsn(unsafe { (*(*self.0).reader).EndRecPtr })
    }

    /// Processes the next record. A commit record replays its whole transaction into `output`.
    #[inline]
    pub fn step(&mut self, mut output: &mut dyn Output) {
        // SAFETY: the callbacks find `output` through the context only during this call, and it is
        // not otherwise used while Postgres may call them.
        unsafe {
            let (context, reader, mut error) = (self.0, (*self.0).reader, null_mut());
            (*context).output_writer_private = (&raw mut output).cast();
            // A boundary costs as much as a small record, so those that we do not look at pass only this one.
            let (is_read, is_processed) = pg_sys::ffi::pg_guard_ffi_boundary(|| {
                let is_read = !wal_reader::XLogReadRecord(reader, &mut error).is_null();
                let is_plain = is_read && !packer::concerns(&compat::record(reader));
                if is_plain {
                    LogicalDecodingProcessRecord(context, reader);
                }
                (is_read, is_plain)
            });
            if !is_read {
                wal_reader::fail(reader, error);
            }
            if !is_processed && !self.take(&compat::record(reader)) {
                pg_sys::ffi::pg_guard_ffi_boundary(|| LogicalDecodingProcessRecord(context, reader));
            }
            (*context).output_writer_private = null_mut();
        }
    }

    /// Does all that comes before Postgres processes the record. True if it must not.
    ///
    /// # Safety
    /// The reader has just returned the record, during [`Self::step`].
    #[inline]
    unsafe fn take(&mut self, record: &Record) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let (context, end, mut is_taken) = (self.0, self.position(), false);
            let committed = local_commit(context, record);
            let whole = match committed {
                Some((_, Kind::Plain)) => self.1.commit(context, record.xid),
                _ => {
                    with_output(context, |output| is_taken = self.1.take(context, record, output));
                    None
                }
            };
            if let Some((commit, _)) = committed {
                with_output(context, |output| output.before_commit(commit, end));
            }
            match whole {
                Some((whole, pack)) => replay_whole(context, record, whole, pack),
                None if record.manager == pg_sys::RmgrIds::RM_XACT_ID => replay::end_run(),
                None => {}
            }
            is_taken
        }
    }
}

/// Leaves Postgres nothing to replay at the commit.
///
/// # Safety
/// As for [`Decoding::take`]. The record commits that transaction.
#[inline]
unsafe fn replay_whole(context: *mut Context, commit: &Record, whole: Whole, pack: &[u8]) {
    const CONSISTENT: i32 = 2;
    // SAFETY: the caller's promise. The reorder buffer keeps the snapshot until it forgets the transaction.
    unsafe {
        let (builder, buffer, lsn) = ((*context).snapshot_builder, (*context).reorder, commit.position.0);
        if SnapBuildCurrentState(builder) == CONSISTENT && !SnapBuildXactNeedsSkip(builder, lsn) {
            with_output(context, |output| {
                replay::in_run(whole.snapshot, || {
                    output.begin(whole.began);
                    replay::unpack(pack, output);
                    output.commit(Altered::Nothing);
                })
            });
            // For pg_stat_replication_slots.
            (*buffer).totalTxns += 1;
            (*buffer).totalBytes += pack.len() as i64;
        }
        pg_sys::ReorderBufferForget(buffer, commit.xid, lsn);
    }
}

#[derive(Clone, Copy)]
enum Kind {
    /// It was not prepared, commits no subtransaction, and has left the catalog alone.
    Plain,
    Other,
}

/// The transaction that the record commits, if it is one of this database. The time is this server's:
/// under a replication origin, Postgres's decoding has whatever time the session gave, or none.
///
/// # Safety
/// The record is as the context's reader gave it.
#[inline]
unsafe fn local_commit(context: *mut Context, record: &Record) -> Option<(Commit, Kind)> {
    // SAFETY: the caller's promise; the main data is parsed only for commit records.
    unsafe {
        let operation = u32::from(record.info) & pg_sys::XLOG_XACT_OPMASK;
        if record.manager != pg_sys::RmgrIds::RM_XACT_ID
            || !matches!(operation, pg_sys::XLOG_XACT_COMMIT | pg_sys::XLOG_XACT_COMMIT_PREPARED)
        {
            return None;
        }
        let mut parsed = pg_sys::xl_xact_parsed_commit::default();
        ParseCommitRecord(record.info, record.main.as_ptr(), &mut parsed);
        let xid = if operation == pg_sys::XLOG_XACT_COMMIT { record.xid } else { parsed.twophase_xid };
        let is_plain = operation == pg_sys::XLOG_XACT_COMMIT
            && parsed.xinfo & (pg_sys::XACT_XINFO_HAS_SUBXACTS | pg_sys::XACT_XINFO_HAS_INVALS) == 0
            && !ReorderBufferXidHasCatalogChanges((*context).reorder, xid);
        let commit = Commit { lsn: record.position, xid: xid.into(), time: parsed.xact_time };
        (parsed.dbId == pg_sys::MyDatabaseId)
            .then_some((commit, if is_plain { Kind::Plain } else { Kind::Other }))
    }
}

/// # Safety
/// The context is one of ours. Its private pointer is null except during [`Decoding::step`].
#[inline]
unsafe fn with_output(context: *mut Context, call: impl FnOnce(&mut dyn Output)) -> bool {
    // SAFETY: the caller's promise.
    unsafe { (*context).output_writer_private.cast::<&mut dyn Output>().as_mut() }
        .map(|output| call(*output))
        .is_some()
}

/// Postgres's own reader would poll for the rest of a record, with our rows still unsent.
#[pg_guard]
unsafe extern "C-unwind" fn read_page(
    reader: *mut pg_sys::XLogReaderState,
    page: u64,
    length: i32,
    record: u64,
    buffer: *mut c_char,
) -> i32 {
    // SAFETY: a decoding context is its reader's private data. The arguments are passed on unchanged.
    unsafe {
        while wal::flushed().0 < page + length as u64
            && with_output((*reader).private_data.cast(), |output| output.idle())
        {}
        pg_sys::read_local_xlog_page(reader, page, length, record, buffer)
    }
}

#[pg_guard]
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn _PG_output_plugin_init(callbacks: *mut pg_sys::OutputPluginCallbacks) {
    // SAFETY: Postgres passes its zeroed struct.
    let callbacks = unsafe { &mut *callbacks };
    callbacks.startup_cb = Some(on_startup);
    callbacks.begin_cb = Some(on_begin);
    callbacks.change_cb = Some(on_change);
    callbacks.truncate_cb = Some(on_truncate);
    callbacks.message_cb = Some(on_message);
    callbacks.commit_cb = Some(on_commit);
}

#[pg_guard]
unsafe extern "C-unwind" fn on_startup(
    _context: *mut Context,
    options: *mut pg_sys::OutputPluginOptions,
    _is_new: bool,
) {
    if !process::is_decoder() {
        let code = PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED;
        pg_sys::panic::ErrorReport::new(
            code,
            "the bq_cdc output plugin runs only in bq_cdc's own worker",
            "on_startup",
        )
        .set_detail("Changes that another reader consumed would never reach BigQuery.")
        .set_hint("To read changes yourself, create a slot with pgoutput or test_decoding.")
        .report(PgLogLevel::ERROR);
    }
    // SAFETY: Postgres passes the context's options.
    let options = unsafe { &mut *options };
    options.output_type = pg_sys::OutputPluginOutputType::OUTPUT_PLUGIN_BINARY_OUTPUT;
    // They show that an ALTER TABLE has changed stored values. VACUUM FULL and CLUSTER log none.
    options.receive_rewrites = true;
}

/// Nothing is ever streamed. But when Postgres 18 discards a large transaction that was rolled back, it marks its
/// subtransactions as streamed, and would then fail for want of this. As a plugin's callback it would turn streaming on.
extern "C-unwind" fn on_stream_abort(
    _buffer: *mut pg_sys::ReorderBuffer,
    _transaction: *mut Transaction,
    _lsn: u64,
) {
}

#[pg_guard]
unsafe extern "C-unwind" fn on_begin(context: *mut Context, transaction: *mut Transaction) {
    // SAFETY: Postgres keeps the arguments alive during the callback.
    unsafe { with_output(context, |output| output.begin(Lsn((*transaction).first_lsn))) };
}

#[pg_guard]
unsafe extern "C-unwind" fn on_change(
    context: *mut Context,
    _transaction: *mut Transaction,
    relation: pg_sys::Relation,
    change: *mut Change,
) {
    // SAFETY: Postgres keeps the arguments alive during the callback, and nothing outlives it.
    unsafe {
        let action = match (*change).action {
            ChangeType::REORDER_BUFFER_CHANGE_INSERT => Action::Insert,
            ChangeType::REORDER_BUFFER_CHANGE_UPDATE => Action::Update,
            ChangeType::REORDER_BUFFER_CHANGE_DELETE => Action::Delete,
            other => pgrx::error!("bq_cdc was given a change of unknown kind {other}"),
        };
        let tuples = compat::change_tuples(&*change).map(|tuple| Tuple::new(tuple));
        let position = Lsn((*change).lsn);
        with_output(context, |output| output.change(position, &Relation::borrow(relation), action, tuples));
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_truncate(
    context: *mut Context,
    _transaction: *mut Transaction,
    count: i32,
    relations: *mut pg_sys::Relation,
    change: *mut Change,
) {
    // SAFETY: Postgres passes the change and `count` open relations.
    unsafe {
        let oids: Vec<u32> =
            (0..count as usize).map(|index| Relation::borrow(*relations.add(index)).oid()).collect();
        with_output(context, |output| output.truncate(Lsn((*change).lsn), &oids));
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_commit(context: *mut Context, transaction: *mut Transaction, _lsn: u64) {
    // SAFETY: Postgres keeps the arguments alive during the callback.
    unsafe {
        let altered = match (*transaction).txn_flags & pg_sys::RBTXN_HAS_CATALOG_CHANGES {
            0 => Altered::Nothing,
            _ => commented(transaction)
                .map_or(Altered::AnyComment, |commented| Altered::Definitions { commented }),
        };
        with_output(context, |output| output.commit(altered));
    }
}

/// The objects whose comments the transaction wrote. `None` if one of those rows is gone.
///
/// # Safety
/// The transaction is being replayed.
unsafe fn commented(transaction: *mut Transaction) -> Option<Vec<u32>> {
    #[repr(C)]
    struct Written {
        file: compat::FileId,
        place: pg_sys::ItemPointerData,
    }
    let _lock = Lock::wait_for(catalog::PG_DESCRIPTION);
    let comments = Relation::open(catalog::PG_DESCRIPTION)?;
    // SAFETY: the table is null, or has an entry for each catalog row that was written, which starts
    // as `Written` does. The scan runs to its end. The list of the same rows will not do: the size
    // of its nodes differs between minor versions. A comment's row starts with its object's OID.
    unsafe {
        let (rows, mut scan) = ((*transaction).tuplecid_hash, pg_sys::HASH_SEQ_STATUS::default());
        if rows.is_null() {
            return Some(Vec::new());
        }
        pg_sys::hash_seq_init(&mut scan, rows);
        let written = std::iter::from_fn(|| pg_sys::hash_seq_search(&mut scan).cast::<Written>().as_ref());
        let places: Vec<_> = written
            .filter(|row| compat::file_number(&row.file) == comments.file())
            .map(|row| row.place)
            .collect();
        let object = |place: pg_sys::ItemPointerData| {
            process::check_interrupts();
            let mut tuple = pg_sys::HeapTupleData { t_self: place, ..Default::default() };
            let has_block = pgrx::itemptr::item_pointer_get_block_number_no_check(place) < comments.blocks();
            let buffer = has_block.then(|| compat::fetch_any(comments.raw(), &mut tuple))??;
            let object = *pg_sys::heap_tuple_get_struct::<u32>(&mut tuple);
            pg_sys::ReleaseBuffer(buffer);
            Some(object)
        };
        places.into_iter().map(object).collect()
    }
}

/// Any role can write a message, other than a pack. One counts only for a relation that the same transaction attaches
/// or alters, so all that a false one can do is to keep its author's own rows out of BigQuery, or have them copied again.
#[pg_guard]
unsafe extern "C-unwind" fn on_message(
    context: *mut Context,
    _transaction: *mut Transaction,
    _lsn: u64,
    transactional: bool,
    prefix: *const c_char,
    size: usize,
    message: *const c_char,
) {
    // SAFETY: Postgres passes a C string and `size` bytes.
    unsafe {
        if CStr::from_ptr(prefix) == packer::PREFIX {
            let pack = std::slice::from_raw_parts(message.cast(), size);
            with_output(context, |output| replay::unpack(pack, output));
        } else if transactional && size >= 5 && CStr::from_ptr(prefix) == MESSAGE_PREFIX {
            let [relation @ .., code] = message.cast::<[u8; 5]>().read();
            let (relation, rest) = (
                u32::from_le_bytes(relation),
                std::slice::from_raw_parts(message.cast::<u8>().add(5), size - 5),
            );
            let remarks = [
                Remark::Attached,
                Remark::AttachedEmpty,
                Remark::Unlogged,
                Remark::Rearranged,
                Remark::Merged,
            ];
            if let Some(remark) = remarks.into_iter().find(|&remark| remark as u8 == code) {
                with_output(context, |output| output.remark(relation, remark));
            } else if let Some(rewrite) = Rewrite::from_bytes(rest).filter(|_| code == REWRITE) {
                with_output(context, |output| output.rewrite(relation, rewrite));
            }
        } else if transactional
            && size / 8 <= 1 + MAX_REPAIRED_KEYS
            && CStr::from_ptr(prefix) == DIFFERING_PREFIX
        {
            let (words, _) = std::slice::from_raw_parts(message.cast::<u8>(), size).as_chunks();
            let mut words = words.iter().map(|&word| u64::from_le_bytes(word));
            if let Some(relation) = words.next().and_then(|word| word.try_into().ok()) {
                with_output(context, |output| output.differing(relation, words.collect()));
            }
        }
    }
}
