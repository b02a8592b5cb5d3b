//! Everything that differs between major versions of Postgres. Callers see no `cfg`.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_sys;

#[cfg(not(feature = "pg15"))]
compile_error!("bq_cdc supports Postgres 15: build with the feature pg15");

/// Which file holds a relation.
pub type FileId = pg_sys::RelFileNode;

pub fn reserve_setting_prefix(prefix: &CStr) {
    // SAFETY: Postgres copies the string.
    unsafe { pg_sys::MarkGUCPrefixReserved(prefix.as_ptr()) }
}

/// The flushed end of the WAL, and its timeline.
pub fn flushed() -> (u64, u32) {
    let mut timeline = 0;
    // SAFETY: reads shared memory; callers have checked that recovery is over.
    let lsn = unsafe { pg_sys::GetFlushRecPtr(&mut timeline) };
    (lsn, timeline)
}

/// Has SIGTERM end the process at the next check for interrupts, and SIGHUP ask for a reload.
/// pgrx's own handlers set flags that waits inside Postgres never look at.
pub fn install_signal_handlers() {
    unsafe extern "C-unwind" {
        fn die(signal: i32);
        fn SignalHandlerForConfigReload(signal: i32);
    }
    // SAFETY: both are Postgres's own handlers for these signals.
    unsafe {
        pg_sys::pqsignal(pg_sys::SIGTERM as i32, Some(die));
        pg_sys::pqsignal(pg_sys::SIGHUP as i32, Some(SignalHandlerForConfigReload));
    }
}

/// Creates a logical slot that vanishes on error, and acquires it.
pub fn create_slot(name: &CStr) {
    // SAFETY: the name is copied; Postgres checks the rest.
    unsafe {
        pg_sys::ReplicationSlotCreate(
            name.as_ptr(),
            true,
            pg_sys::ReplicationSlotPersistency::RS_EPHEMERAL,
            false,
        )
    }
}

pub fn acquire_slot(name: &CStr) {
    // SAFETY: raises an error if the slot is missing or in use.
    unsafe { pg_sys::ReplicationSlotAcquire(name.as_ptr(), true) }
}

pub fn slot_is_invalidated(slot: &pg_sys::ReplicationSlotPersistentData) -> bool {
    slot.invalidated_at != 0 || slot.restart_lsn == 0
}

/// The record's `xl_info`, resource manager, transaction and main data.
///
/// # Safety
/// The reader has just returned a record.
pub unsafe fn record(reader: *mut pg_sys::XLogReaderState) -> (pg_sys::XLogRecord, *mut std::ffi::c_char) {
    // SAFETY: the caller's promise.
    unsafe { ((*(*reader).record).header, (*(*reader).record).main_data) }
}

pub fn commit_time(transaction: &pg_sys::ReorderBufferTXN) -> i64 {
    // SAFETY: both members of the union are timestamps.
    unsafe { transaction.xact_time.commit_time }
}

/// The old and the new tuple, either of which may be null.
///
/// # Safety
/// The change is an insert, update or delete.
pub unsafe fn change_tuples(change: &pg_sys::ReorderBufferChange) -> [pg_sys::HeapTuple; 2] {
    // SAFETY: the caller's promise selects this member of the union, whose buffers are null or live.
    unsafe {
        [change.data.tp.oldtuple, change.data.tp.newtuple]
            .map(|buffer| if buffer.is_null() { null_mut() } else { &raw mut (*buffer).tuple })
    }
}

/// # Safety
/// The descriptor stays alive and unchanged for `'a`.
pub unsafe fn attributes<'a>(descriptor: pg_sys::TupleDesc) -> &'a [pg_sys::FormData_pg_attribute] {
    // SAFETY: a descriptor ends in `natts` attributes.
    unsafe { (*descriptor).attrs.as_slice((*descriptor).natts as usize) }
}

pub fn file_of(relation: &mut pg_sys::RelationData) -> &mut FileId {
    &mut relation.rd_node
}

pub fn file_number(file: &FileId) -> u32 {
    file.relNode.to_u32()
}

/// The file that a row of `pg_class` names.
pub fn file_named_by(class: &pg_sys::FormData_pg_class) -> FileId {
    // SAFETY: both globals are set once, when the process connects.
    let (database, tablespace) = unsafe { (pg_sys::MyDatabaseId, pg_sys::MyDatabaseTableSpace) };
    let own = class.reltablespace;
    FileId {
        spcNode: if own == pg_sys::InvalidOid { tablespace } else { own },
        dbNode: database,
        relNode: class.relfilenode,
    }
}

/// A snapshot that sees every TOAST chunk that has not been pruned.
pub fn toast_snapshot() -> pg_sys::SnapshotData {
    pg_sys::SnapshotData { snapshot_type: pg_sys::SnapshotType::SNAPSHOT_TOAST, ..Default::default() }
}

/// # Safety
/// The relation is open.
pub unsafe fn close_files(relation: pg_sys::Relation) {
    // SAFETY: closing clears `rd_smgr`, and the next access opens it again.
    unsafe {
        if !(*relation).rd_smgr.is_null() {
            pg_sys::smgrclose((*relation).rd_smgr);
        }
    }
}

/// Writes a message that decoding delivers with the current transaction, if that commits.
pub fn log_message(prefix: &CStr, message: &[u8]) {
    unsafe extern "C-unwind" {
        fn LogLogicalMessage(
            prefix: *const std::ffi::c_char,
            message: *const u8,
            size: usize,
            transactional: bool,
        ) -> u64;
    }
    // SAFETY: both are copied into the WAL. pgrx has no binding, so its boundary for errors is set here.
    unsafe {
        pg_sys::ffi::pg_guard_ffi_boundary(|| {
            LogLogicalMessage(prefix.as_ptr(), message.as_ptr(), message.len(), true)
        })
    };
}

pub fn may_use_schema(role: u32, schema: pg_sys::Oid) -> bool {
    // SAFETY: a catalog look-up.
    unsafe {
        pg_sys::pg_namespace_aclcheck(schema, role.into(), pg_sys::ACL_USAGE)
            == pg_sys::AclResult::ACLCHECK_OK
    }
}

/// The text of a String node; null for a node of another kind.
///
/// # Safety
/// The pointer is to a node.
pub unsafe fn string_value(node: *mut pg_sys::Node) -> *const std::ffi::c_char {
    // SAFETY: the tag says which struct it is.
    unsafe {
        if (*node).type_ == pg_sys::NodeTag::T_String {
            (*node.cast::<pg_sys::String>()).sval
        } else {
            null_mut()
        }
    }
}

/// Starts the statement timer of this worker with so many milliseconds, or stops it.
pub fn cancel_after(milliseconds: Option<i32>) {
    const STATEMENT_TIMEOUT: i32 = 3;
    unsafe extern "C-unwind" {
        fn enable_timeout_after(id: i32, milliseconds: i32);
        fn disable_timeout(id: i32, keep_indicator: bool);
    }
    // SAFETY: connecting registered the timer. pgrx has no bindings, so its boundary for errors is set here.
    unsafe {
        pg_sys::ffi::pg_guard_ffi_boundary(|| match milliseconds {
            Some(milliseconds) => enable_timeout_after(STATEMENT_TIMEOUT, milliseconds),
            None => disable_timeout(STATEMENT_TIMEOUT, false),
        })
    }
}
