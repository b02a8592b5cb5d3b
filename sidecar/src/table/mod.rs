//! The tasks that run a database's tables: they carry the machines' actions out, and bring them events.

mod compaction;
mod database;
pub mod freshness;
mod job;
mod poll;
mod read;
mod removal;
mod router;
pub mod scan;
mod stream;
mod task;

pub use self::database::Database;
pub use self::task::Task;
