//! The language of the public functions: PL/pgSQL that runs as its owner, and knows who called it.
//!
//! SECURITY DEFINER would do the first, but forgets the caller. The session's role will not do in its
//! place: in a cascading delete or in another SECURITY DEFINER function, a lesser role's code calls us.

use std::cell::Cell;

use pgrx::pg_sys::{self, Datum, FunctionCallInfo};
use pgrx::{PgSqlErrorCode, pg_guard};

use super::{catalog, error, role};

thread_local! {
    /// The current user at the call of the outermost public function that is running.
    static CALLED_BY: Cell<Option<u32>> = const { Cell::new(None) };
}

/// Ends a call also when an error leaves it.
struct Call(Option<u32>);

impl Drop for Call {
    fn drop(&mut self) {
        CALLED_BY.set(self.0);
    }
}

/// The role whose rights count: the lesser of the session's and that of the code that called.
pub fn caller() -> u32 {
    let refuse = |message: &str, detail: &str, hint: &str| {
        error::raise(PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE, message, detail, hint);
    };
    // SAFETY: both read this process's state.
    let (is_restricted, session) =
        unsafe { (pg_sys::InSecurityRestrictedOperation(), pg_sys::GetOuterUserId().to_u32()) };
    if is_restricted {
        refuse(
            "cannot call bq_cdc's functions within a security-restricted operation",
            "Row filters, polled views and maintenance commands run code on another role's behalf.",
            "Call it in a statement of your own.",
        );
    }
    let code = CALLED_BY.get().unwrap_or_else(role::current);
    let caller = role::lesser(session, code);
    if caller == role::NOBODY {
        let [session, code] = [session, code].map(|role| role::name(role).unwrap_or_default());
        refuse(
            &format!("cannot call bq_cdc's functions as {code} in a session of {session}"),
            "Neither role is a member of the other, so either choice would give one of them the other's rights.",
            "Call it in a statement of your own, or give the calling function to a superuser.",
        );
    }
    caller
}

#[unsafe(no_mangle)]
extern "C" fn pg_finfo_bq_cdc_call_handler() -> &'static pg_sys::Pg_finfo_record {
    &pg_sys::Pg_finfo_record { api_version: 1 }
}

#[pg_guard]
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn bq_cdc_call_handler(call: FunctionCallInfo) -> Datum {
    let _call = Call(CALLED_BY.replace(Some(CALLED_BY.get().unwrap_or_else(role::current))));
    // SAFETY: Postgres passes a call of a function in our language, which PL/pgSQL's handler compiles
    // like one of its own. That handler has this signature, and a missing one raises an error.
    unsafe {
        let (library, name) = (c"$libdir/plpgsql".as_ptr(), c"plpgsql_call_handler".as_ptr());
        let handler = pg_sys::load_external_function(library, name, true, std::ptr::null_mut());
        let handler = std::mem::transmute::<
            *mut std::ffi::c_void,
            unsafe extern "C-unwind" fn(FunctionCallInfo) -> Datum,
        >(handler);
        let owner =
            catalog::function((*(*call).flinfo).fn_oid).map_or(role::NOBODY, |function| function.owner);
        role::switch_to(owner, || pg_sys::ffi::pg_guard_ffi_boundary(|| handler(call)))
    }
}
