//! Roles: what one may read, and running its code with its rights and no others.

use std::ffi::CStr;
use std::panic::AssertUnwindSafe;

use pgrx::pg_sys::panic::{CaughtError, ErrorReport};
use pgrx::pg_sys::{self, Oid};
use pgrx::{PgLogLevel, PgSqlErrorCode, PgTryBuilder};

use super::relation::Relation;
use super::{compat, text};

/// The session's role. Code that [`run_as`] runs must not pass for that, which in a worker is a superuser.
pub(super) fn caller() -> Oid {
    // SAFETY: both read this process's state.
    unsafe {
        if pg_sys::InSecurityRestrictedOperation() {
            let message = "cannot call bq_cdc's functions within a security-restricted operation";
            ErrorReport::new(PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE, message, "caller")
                .set_hint("Call it in a statement of your own.")
                .report(PgLogLevel::ERROR);
        }
        pg_sys::GetOuterUserId()
    }
}

/// As it must be written in SQL. `None` if the role has been dropped.
pub fn name(role: u32) -> Option<String> {
    // SAFETY: a catalog look-up that answers a C string or null.
    let name = unsafe { text::string(pg_sys::GetUserNameFromId(role.into(), true)) };
    (!name.is_empty()).then(|| text::quote(&name))
}

pub fn is_superuser(role: u32) -> bool {
    // SAFETY: a catalog look-up that answers false for a role that does not exist.
    unsafe { pg_sys::superuser_arg(role.into()) }
}

pub fn may_use_schema(role: u32, relation: &Relation) -> bool {
    // SAFETY: a catalog look-up.
    compat::may_use_schema(role, unsafe { pg_sys::get_rel_namespace(relation.oid().into()) })
}

/// Whether the role may select the column, or with `None` the whole relation.
pub fn may_select(role: u32, relation: &Relation, attnum: Option<i16>) -> bool {
    let (relation, role, select) = (relation.oid().into(), role.into(), pg_sys::ACL_SELECT as _);
    // SAFETY: catalog look-ups on a relation that is open.
    let verdict = unsafe {
        match attnum {
            Some(attnum) => pg_sys::pg_attribute_aclcheck(relation, attnum, role, select),
            None => pg_sys::pg_class_aclcheck(relation, role, select),
        }
    };
    verdict == pg_sys::AclResult::ACLCHECK_OK
}

pub fn is_under_row_security(role: u32, relation: &Relation) -> bool {
    // SAFETY: catalog look-ups.
    let verdict = unsafe { pg_sys::check_enable_rls(relation.oid().into(), role.into(), true) };
    verdict == pg_sys::CheckEnableRlsResult::RLS_ENABLED as i32
}

/// Runs `work` as the role, security-restricted, and undoes the settings that it changes.
/// After an error, the abort of the transaction or subtransaction does the undoing.
pub fn run_as<T>(role: u32, work: impl FnOnce() -> T) -> T {
    let (mut user, mut context) = (Oid::INVALID, 0);
    let restrictions = pg_sys::SECURITY_LOCAL_USERID_CHANGE | pg_sys::SECURITY_RESTRICTED_OPERATION;
    // SAFETY: the steps that ANALYZE takes around a table's index expressions, inside a transaction.
    unsafe {
        pg_sys::GetUserIdAndSecContext(&mut user, &mut context);
        pg_sys::SetUserIdAndSecContext(role.into(), context | restrictions as i32);
        let level = pg_sys::NewGUCNestLevel();
        let result = work();
        pg_sys::AtEOXact_GUC(false, level);
        pg_sys::SetUserIdAndSecContext(user, context);
        result
    }
}

/// Changes a setting until the enclosing [`run_as`] returns.
pub(super) fn set(name: &CStr, value: &CStr) {
    // A source of lower rank would also become the session's default, and so outlast the call.
    let (context, source) = (pg_sys::GucContext::PGC_USERSET, pg_sys::GucSource::PGC_S_SESSION);
    let action = pg_sys::GucAction::GUC_ACTION_SAVE;
    // SAFETY: both strings are copied.
    unsafe {
        pg_sys::set_config_option(name.as_ptr(), value.as_ptr(), context, source, action, true, 0, false)
    };
}

/// An error of code that [`confine`] ran. Its words may quote the values that the code was given.
pub struct Raised {
    pub code: PgSqlErrorCode,
    pub message: String,
}

/// Long enough for any function of one row. All tables wait for the decoder meanwhile.
pub const WORKER_LIMIT_SECONDS: i32 = 5;

/// Runs a role's code as [`run_as`] does, read-only, and in a subtransaction that an error ends.
/// `work` must own nothing of Postgres's, since destructors stand aside after an error.
pub(super) fn confine<T>(role: u32, work: impl FnOnce() -> T) -> Result<T, Raised> {
    // SAFETY: a subtransaction as PL/pgSQL makes one for a block with handlers. Its end restores the
    // user, the read-only flag and, after an error, the stack of snapshots. While decoding, the
    // catalog's snapshot is the only one there is, and SQL functions need an active one.
    unsafe {
        let (memory, owner, is_worker) =
            (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner, !pg_sys::MyBgworkerEntry.is_null());
        pg_sys::BeginInternalSubTransaction(std::ptr::null());
        pg_sys::CurrentMemoryContext = memory;
        pg_sys::XactReadOnly = true;
        let guarded = || {
            let needs_snapshot = !pg_sys::ActiveSnapshotSet();
            if needs_snapshot {
                pg_sys::PushActiveSnapshot(pg_sys::GetCatalogSnapshot(pg_sys::RelationRelationId));
            }
            if is_worker {
                compat::cancel_after(Some(WORKER_LIMIT_SECONDS * 1000));
            }
            let result = run_as(role, work);
            if needs_snapshot {
                pg_sys::PopActiveSnapshot();
            }
            Ok(result)
        };
        let outcome = PgTryBuilder::new(AssertUnwindSafe(guarded))
            .catch_others(|caught| {
                let (CaughtError::PostgresError(report)
                | CaughtError::ErrorReport(report)
                | CaughtError::RustPanic { ereport: report, .. }) = &caught;
                Err(Raised { code: report.sql_error_code(), message: report.message().into() })
            })
            .execute();
        if is_worker {
            compat::cancel_after(None);
        }
        match outcome {
            Ok(_) => pg_sys::ReleaseCurrentSubTransaction(),
            Err(_) => pg_sys::RollbackAndReleaseCurrentSubTransaction(),
        }
        (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = (memory, owner);
        if let (Err(Raised { code: code @ PgSqlErrorCode::ERRCODE_QUERY_CANCELED, .. }), false) =
            (&outcome, is_worker)
        {
            ErrorReport::new(*code, "canceling statement within a row filter", "confine")
                .report(PgLogLevel::ERROR);
        }
        outcome
    }
}
