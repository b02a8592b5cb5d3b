//! Ends a worker whose row filter does not come back, and remembers which filter that was.
//!
//! A filter can catch a cancel, take a transaction id, which decoding cannot survive, or turn its own
//! error into a fatal one. Nothing inside the process can undo those. So the worker ends and leaves a
//! [`Culprit`] in shared memory, the recorder stores it, and the next worker stops that one table
//! instead of calling the filter again.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::position::Lsn;
use pgrx::pg_sys;
use serde::{Deserialize, Serialize};

use super::{compat, settings, transaction};

/// A filter that a worker is about to call.
#[derive(Clone, Copy, Serialize)]
pub struct Suspect {
    pub table: TableId,
    pub filter: i32,
    /// The commit and the ordinal of the change. `None` in a copy.
    pub change: Option<(Lsn, u64)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Offence {
    TimedOut,
    TookXid,
    EndedWorker,
}

#[derive(Clone, Copy, Serialize)]
pub struct Culprit {
    #[serde(flatten)]
    pub suspect: Suspect,
    pub offence: Offence,
}

thread_local! {
    static SUSPECT: Cell<Option<Suspect>> = const { Cell::new(None) };
    /// What to blame the suspect for if the worker ends now. `None` outside a filter.
    static CHARGE: Cell<Option<Offence>> = const { Cell::new(None) };
    static TIMER: i32 = compat::register_timer(on_timeout);
}

static HAS_TIMED_OUT: AtomicBool = AtomicBool::new(false);
static IS_TERMINATED: AtomicBool = AtomicBool::new(false);

/// Names the filter that this worker calls from now on. A user's session names none, and has its own timeouts.
#[inline]
pub fn suspect(suspect: Suspect) {
    SUSPECT.set(Some(suspect));
}

/// Runs one step of the suspect. Does not return if that takes too long or leaves the worker unfit.
pub(super) fn watch<T>(step: impl FnOnce() -> T) -> T {
    let Some(suspect) = SUSPECT.get() else { return step() };
    let timer = TIMER.with(|&timer| timer);
    CHARGE.set(Some(Offence::EndedWorker));
    compat::set_timer(timer, Some(settings::max_filter_time()));
    let result = step();
    compat::set_timer(timer, None);
    if HAS_TIMED_OUT.load(Ordering::Relaxed) {
        compat::exit();
    } else if suspect.change.is_some() && transaction::has_written() {
        CHARGE.set(Some(Offence::TookXid));
        compat::exit();
    }
    CHARGE.set(None);
    // SAFETY: the rollback leaves advisory locks of the session, and the workers take none themselves.
    unsafe { pg_sys::LockReleaseSession(pg_sys::USER_LOCKMETHOD as _) };
    result
}

/// At a worker's exit: the filter that has ended it, if one has.
pub(super) fn culprit() -> Option<Culprit> {
    let offence = match CHARGE.get()? {
        _ if HAS_TIMED_OUT.load(Ordering::Relaxed) => Offence::TimedOut,
        Offence::EndedWorker if IS_TERMINATED.load(Ordering::Relaxed) => return None,
        offence => offence,
    };
    Some(Culprit { suspect: SUSPECT.get()?, offence })
}

unsafe extern "C-unwind" {
    fn die(signal: i32);
}

/// Ends the process at the next check for interrupts, which no handler in SQL can prevent.
unsafe extern "C-unwind" fn on_timeout() {
    HAS_TIMED_OUT.store(true, Ordering::Relaxed);
    // SAFETY: Postgres's own handler for SIGTERM, and a plain integer. The context of the last message
    // would show the filter's statements, which can quote a row.
    unsafe {
        pg_sys::Log_error_verbosity = pg_sys::PGErrorVerbosity::PGERROR_TERSE as i32;
        die(pg_sys::SIGTERM as i32);
    }
}

/// A worker's handler for SIGTERM, which is nobody's fault.
pub(super) unsafe extern "C-unwind" fn on_terminate(signal: i32) {
    IS_TERMINATED.store(true, Ordering::Relaxed);
    // SAFETY: Postgres's own handler for this signal.
    unsafe { die(signal) };
}
