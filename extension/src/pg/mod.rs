//! Safe wrappers around the parts of Postgres that bq_cdc uses. All `unsafe` lives below here.
//!
//! Any `pg_sys` call may raise an ERROR, which unwinds as a panic. Destructors that would call Postgres
//! stand aside then, and leave the clean-up to its abort. A worker exits after an error and is started
//! again, unless the work that failed was one table's: that runs in a subtransaction, by way of
//! [`transaction::attempt`] or, for code that a role controls, of the [`gate`].

pub mod catalog;
pub mod cell;
pub mod changes;
pub mod commits;
mod compat;
pub mod decoding;
pub mod display;
pub mod dml;
pub mod error;
pub mod filter;
mod gate;
mod hash;
pub mod heap;
mod heap_record;
pub mod heartbeat;
mod heirs;
pub mod hooks;
pub mod hypertable;
pub mod invalidation;
pub mod language;
pub mod lookup;
pub mod memory;
pub mod pack;
pub mod packer;
pub mod private;
pub mod process;
pub mod query;
pub mod relation;
pub mod replay;
pub mod rewrite;
pub mod role;
pub mod routine;
pub mod row;
pub mod secret;
pub mod settings;
pub mod shared;
pub mod slot;
pub mod spi;
pub mod text;
mod text_size;
pub mod toast;
pub mod transaction;
mod tree;
pub mod types;
pub mod wal;
mod wal_reader;
pub mod watchdog;

use pgrx::pg_sys;

/// Sets bq_cdc up in the postmaster. Does nothing if the library is loaded later, or by `pg_upgrade`.
pub fn init() {
    // SAFETY: plain flags, set before any library is loaded.
    if unsafe { !pg_sys::process_shared_preload_libraries_in_progress || pg_sys::IsBinaryUpgrade } {
        return;
    }
    settings::define();
    compat::reserve_setting_prefix(c"bq_cdc");
    shared::reserve();
    heartbeat::reserve();
    hooks::install();
    process::register_launcher();
}
