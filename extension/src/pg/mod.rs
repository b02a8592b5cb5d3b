//! Safe wrappers around the parts of Postgres that bq_cdc uses. All `unsafe` lives below here.
//!
//! Any `pg_sys` call may raise an ERROR, which unwinds as a panic. Workers never carry on after
//! one: they exit and are started again, so nothing here needs to be consistent after unwinding.
//! Destructors that would call Postgres stand aside then, and leave the clean-up to its abort.
//! The one exception is a row filter, which `role::confine` runs in a subtransaction.

mod anchor;
pub mod catalog;
mod compat;
pub mod decoding;
mod entry;
pub mod filter;
pub mod heap;
pub mod hooks;
pub mod invalidation;
pub mod memory;
pub mod process;
pub mod pulse;
pub mod query;
pub mod relation;
pub mod role;
pub mod row;
pub mod shared;
pub mod slot;
pub mod spi;
pub mod text;
pub mod toast;
pub mod transaction;
mod types;
pub mod wal;
