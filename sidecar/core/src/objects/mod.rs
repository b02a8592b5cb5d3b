//! A table's objects in BigQuery.
//!
//! They are derived from the stored state, so every step can be repeated after a crash. Each method of
//! [`Objects`] compares the state with what it knows of BigQuery, and either has its result or returns
//! the one [`Call`] that it needs next. Each object is in one of four states:
//!
//! ```text
//! unknown ─ Get ─► missing ─ Insert ─► unknown      A write is always followed by a read, which also
//! unknown ─ Get ─► present ─ Patch ──► unknown      settles one whose answer was lost, and one that
//! listed ── is to be changed ────────► unknown      raced with someone else's.
//! ```
//!
//! Say that the mirror `orders` is truncated. Its state now names the table `orders__g0_2f_1`.
//!
//! 1. `Get(orders__g0_2f_1)` finds nothing.
//! 2. `Store` waits until Postgres has that name, and then `Insert` and `Get` make the table, with all that
//!    users have set on the one before it: see [`carry`].
//! 3. `Store`, `Patch(orders)` and `Get(orders)` move the view to it.
//! 4. `Delete` drops the table that the view showed before.

pub mod ancestry;
mod bequest;
mod cache;
mod carry;
pub mod cautions;
pub mod definition;
pub mod errand;
pub(crate) mod expiry;
mod placement;
mod recall;
mod reconcile;
mod repeats;
mod vacancy;
pub mod views;

pub use self::cache::{Call, Objects, Step};
pub use self::recall::{Role, Watched};
