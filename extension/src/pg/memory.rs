//! A memory context for Postgres's short-lived allocations, and the allocator beneath it.

use pgrx::pg_sys;

use super::process;

/// Has this process keep a little of what it frees. glibc would give back each transaction's
/// memory, and the next would take a page fault for every page of it.
pub fn keep_freed() {
    #[cfg(target_env = "gnu")]
    // SAFETY: only sets two limits of the allocator, in a process that has one thread.
    unsafe {
        use nix::libc::{M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, mallopt};
        mallopt(M_TRIM_THRESHOLD, 16 << 20);
        mallopt(M_MMAP_THRESHOLD, 9 << 20);
    }
}

/// For what must outlive a subtransaction. In a user's session it ends with the transaction, since
/// destructors stand aside after an error or a cancel, and the session goes on.
pub(super) fn lasting() -> pg_sys::MemoryContext {
    // SAFETY: both are set while SQL or a worker runs.
    unsafe { if process::is_worker() { pg_sys::TopMemoryContext } else { pg_sys::TopTransactionContext } }
}

pub struct Context(pub(super) pg_sys::MemoryContext);

impl Context {
    pub fn new() -> Self {
        // SAFETY: the name is static, and the parent outlives this.
        Self(unsafe {
            pg_sys::AllocSetContextCreateInternal(lasting(), c"bq_cdc".as_ptr(), 0, 1 << 10, 1 << 20)
        })
    }

    /// Runs `work`, then frees what Postgres allocated for it.
    #[inline]
    pub fn scoped<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: the context lives as long as `self`. No safe wrapper returns memory of the current context.
        unsafe {
            let previous = pg_sys::MemoryContextSwitchTo(self.0);
            let result = work();
            pg_sys::CurrentMemoryContext = previous;
            if !(*self.0).isReset {
                pg_sys::MemoryContextReset(self.0);
            }
            result
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: it is ours, and not the current one outside `scoped`.
            unsafe { pg_sys::MemoryContextDelete(self.0) }
        }
    }
}
