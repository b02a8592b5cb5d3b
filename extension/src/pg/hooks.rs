//! What bq_cdc does inside users' sessions: wake the workers after a commit, make way for DROP,
//! and note what the catalog forgets: [`changes`], and each [`Remark`] for the decoder.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use pgrx::pg_sys::panic::ErrorReport;
use pgrx::pg_sys::{self, ObjectAccessType, Oid, XactEvent};
use pgrx::{PgLogLevel, PgSqlErrorCode, pg_guard};

use super::decoding::Remark;
use super::relation::Relation;
use super::{catalog, changes, decoding, error, gate, heirs, process, rewrite, shared, slot, spi};

const MAKE_WAY_LIMIT: Duration = Duration::from_secs(10);

static IS_INSTALLED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static NEXT_HOOK: Cell<pg_sys::object_access_hook_type> = const { Cell::new(None) };
    static REGISTERED: Cell<bool> = const { Cell::new(false) };
    static CHANGED: Cell<bool> = const { Cell::new(false) };
    /// Whether the workers must know of its commit at once.
    static IS_URGENT: Cell<bool> = const { Cell::new(false) };
    /// Whether this transaction may have dropped the extension.
    static DROPPED: Cell<bool> = const { Cell::new(false) };
    /// What dropping the extension in this statement would leave undone.
    static UNDONE: Cell<Option<String>> = const { Cell::new(None) };
}

/// The postmaster does this for all sessions. Without the preload, a session does it when it needs to.
pub fn install() {
    if !IS_INSTALLED.swap(true, Ordering::Relaxed) {
        // SAFETY: this process has one thread, and libraries are never unloaded.
        unsafe {
            NEXT_HOOK.set(pg_sys::object_access_hook);
            pg_sys::object_access_hook = Some(on_object_access);
        }
        rewrite::install();
    }
}

/// Has this session warn of these things, if there are any, should it drop the extension now.
pub fn warn_at_drop(undone: Option<String>) {
    UNDONE.set(undone);
}

/// Has the workers read the configuration if this transaction commits.
pub fn wake_at_commit() {
    if !REGISTERED.replace(true) {
        // SAFETY: the callback lives as long as the process; libraries are never unloaded.
        unsafe { pg_sys::RegisterXactCallback(Some(on_transaction_end), std::ptr::null_mut()) };
    }
    CHANGED.set(true);
}

/// As [`wake_at_commit`], for a change after which less may be sent. It cannot be prepared: COMMIT PREPARED
/// calls no hook, so the workers would go on sending for a moment.
pub fn stop_at_commit() {
    wake_at_commit();
    IS_URGENT.set(true);
}

/// Whether this transaction has changed the configuration.
pub fn has_uncommitted_changes() -> bool {
    CHANGED.get()
}

#[pg_guard]
unsafe extern "C-unwind" fn on_transaction_end(event: XactEvent::Type, _argument: *mut c_void) {
    if IS_URGENT.take() && event == XactEvent::XACT_EVENT_PRE_PREPARE {
        error::raise(
            PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED,
            "cannot PREPARE a transaction that has changed what bq_cdc sends",
            "The workers would not learn of its commit at once, and could send what it holds back.",
            "Call bq_cdc in a transaction that ends with COMMIT.",
        );
    }
    match event {
        // A recorder drops the slot too, but there is none without the preload, or in a template.
        XactEvent::XACT_EVENT_PRE_COMMIT | XactEvent::XACT_EVENT_PRE_PREPARE
            if DROPPED.take()
                && shared::read(process::database()).recorder == 0
                && spi::extension().is_none() =>
        {
            slot::discard_own(process::database());
        }
        // By now a commit is visible. The recorder stays for a prepared one, and polls for its end.
        XactEvent::XACT_EVENT_COMMIT | XactEvent::XACT_EVENT_PREPARE
            if CHANGED.take() && shared::exists() =>
        {
            shared::call(process::database());
        }
        XactEvent::XACT_EVENT_ABORT => CHANGED.set(false),
        _ => {}
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_object_access(
    access: ObjectAccessType::Type,
    class: Oid,
    object: Oid,
    column: i32,
    argument: *mut c_void,
) {
    if let Some(next) = NEXT_HOOK.get() {
        // SAFETY: passes the arguments on unchanged, behind pgrx's boundary for errors.
        unsafe { pg_sys::ffi::pg_guard_ffi_boundary(|| next(access, class, object, column, argument)) };
    }
    let is_at_work = || shared::read(process::database()).oid != 0;
    match (access, class) {
        (ObjectAccessType::OAT_POST_ALTER, catalog::PG_INHERITS) => {
            // SAFETY: this kind of access comes with this argument, which names the parent.
            let parent = unsafe { (*argument.cast::<pg_sys::ObjectAccessPostAlter>()).auxiliary_id };
            let affects_options = changes::note_parent(object.to_u32(), parent.to_u32());
            heirs::note_parent(object.to_u32(), parent.to_u32());
            if is_at_work() {
                note_attachment(object.to_u32());
                if affects_options {
                    wake_at_commit();
                }
            }
        }
        (ObjectAccessType::OAT_POST_ALTER, pg_sys::RelationRelationId) => {
            changes::note_rename(object.to_u32(), column as i16);
            rewrite::note_column(object.to_u32(), column as i16);
            if column == 0 && catalog::is_unlogged(object.to_u32()) && spi::extension().is_some() {
                decoding::log_remark(object.to_u32(), Remark::Unlogged);
            }
        }
        (ObjectAccessType::OAT_POST_CREATE, pg_sys::RelationRelationId) => match column {
            0 => rewrite::note_relation(object.to_u32()),
            _ => heirs::note_column(object.to_u32(), column as i16),
        },
        (ObjectAccessType::OAT_POST_CREATE, catalog::PG_ATTRDEF) => {
            changes::note_expression(object.to_u32(), column as i16)
        }
        (ObjectAccessType::OAT_DROP, pg_sys::RelationRelationId) if column == 0 => {
            heirs::note_drop(object.to_u32());
            changes::note_drop(object.to_u32())
        }
        (ObjectAccessType::OAT_DROP, pg_sys::DatabaseRelationId) => make_way(object.to_u32()),
        (ObjectAccessType::OAT_DROP, pg_sys::ExtensionRelationId)
            if spi::extension() == Some(object.to_u32()) =>
        {
            DROPPED.set(true);
            if let Some(undone) = UNDONE.take() {
                ErrorReport::new(PgSqlErrorCode::ERRCODE_WARNING, "bq_cdc is dropped with work left undone", "bq_cdc")
                    .set_detail(undone)
                    .set_hint("Do that by hand in BigQuery. bq_cdc.wait_for_sync, called before the drop, waits for it.")
                    .report(PgLogLevel::WARNING);
            }
            wake_at_commit();
        }
        (ObjectAccessType::OAT_FUNCTION_EXECUTE, _) => gate::before_call(object),
        _ => {}
    }
}

/// Attaching a partition or a child brings rows into a table without any event for them, and so calls for a
/// new copy. Only now can anyone tell that there were none.
fn note_attachment(child: u32) {
    for leaf in catalog::leaf_oids(child).into_iter().filter_map(Relation::open) {
        if leaf.kind() == b'r' && leaf.persistence() == b'p' && leaf.is_heap() {
            let is_empty = leaf.is_locked_exclusively() && leaf.blocks() == 0;
            decoding::log_remark(leaf.oid(), if is_empty { Remark::AttachedEmpty } else { Remark::Attached });
        }
    }
}

/// DROP DATABASE waits for other sessions, but fails at once on an active slot. It has locked the
/// database by now, which the recorder takes as its cue to leave. Postgres drops the idle slot.
fn make_way(database: u32) {
    let started = Instant::now();
    loop {
        let entry = shared::read(database);
        if [entry.recorder, entry.decoder, entry.replayer] == [0; 3] || started.elapsed() > MAKE_WAY_LIMIT {
            return;
        }
        process::wake(entry.recorder);
        process::sleep(Duration::from_millis(5));
    }
}
