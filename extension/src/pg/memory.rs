//! A memory context for Postgres's short-lived allocations.

use pgrx::pg_sys;

pub struct Context(pub(super) pg_sys::MemoryContext);

impl Context {
    pub fn new() -> Self {
        // SAFETY: the name is static, and the parent lives as long as the process.
        Self(unsafe {
            pg_sys::AllocSetContextCreateInternal(
                pg_sys::TopMemoryContext,
                c"bq_cdc".as_ptr(),
                0,
                1 << 10,
                1 << 20,
            )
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
