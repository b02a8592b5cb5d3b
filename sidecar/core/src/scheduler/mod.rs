//! What the tables of one database share: the slot, the copiers, and the reports to Postgres.
//!
//! Two rules are kept here, and nowhere else.
//!
//! - The slot passes a commit only when every table has it. [`Scheduler::apply`] gives each table of
//!   the desired configuration a place in [`SlotProgress`], whether or not the table can run.
//! - Nothing goes to BigQuery before the state that explains it is stored. Each change of a table's
//!   state raises its [`Ticket`], and the machines release a write only once Postgres has confirmed that.

mod database;
mod record;
mod routes;
mod shared;
mod slot;
mod table;

pub use self::database::{Command, Scheduler};
pub use self::record::{Orders, Ticket};
pub use self::routes::{Feed, Item, Parcel};
pub use self::shared::Server;
pub use self::slot::SlotProgress;
pub use self::table::Table;
