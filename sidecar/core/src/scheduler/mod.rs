//! What the tables of one database share: the slot, the memory, the copiers, and the reports to Postgres.
//!
//! Two rules are kept here, and nowhere else.
//!
//! - The slot passes a commit only when every table has it. [`Scheduler::apply`] gives each table of
//!   the desired configuration a place in the slot's progress, whether it runs, waits or is being removed.
//! - Nothing goes to BigQuery before the state that explains it is stored. Each change of a table's
//!   state raises its [`Ticket`], and the machines release a write only once Postgres has confirmed that.

mod database;
mod memory;
mod moments;
mod record;
mod routes;
mod shared;
mod slot;
mod streams;
mod table;
mod wait;

pub use self::database::{Command, Scheduler};
pub use self::memory::{Budget, Memory, Share, cost};
pub use self::record::{Orders, Ticket};
pub use self::routes::{Feed, Item, Parcel};
pub use self::shared::Server;
pub use self::slot::Stream;
pub use self::streams::Delay;
pub use self::table::Table;
pub(crate) use self::table::{LIMIT_OF_COLUMNS, NEW_COLUMN};
