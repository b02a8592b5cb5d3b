//! What Postgres stores about a table, and the transitions by which it may change.
//!
//! Everyone may read these types. Only [`crate::scheduler::Table`] holds one that can be changed.
//! Where a field has `serde(rename)`, that is its name in the stored JSON.

pub mod backlog;
pub(crate) mod carrying;
pub mod compaction;
mod copy_plan;
mod cursor;
pub mod drift;
mod fencing;
pub mod forgetting;
mod format_1;
pub mod kept;
mod physical;
mod polled;
pub mod protections;
mod refusals;
mod repairing;
mod repairs;
mod serving;
pub mod shortcut;
mod table;

pub use self::copy_plan::{CopyPlan, Job, Range};
pub use self::cursor::Cursor;
pub use self::fencing::FencingEpoch;
pub use self::physical::{Archive, Physical, Predecessors};
pub use self::polled::Polled;
pub use self::repairs::{Damage, Repair, Stage, digest_of};
pub use self::table::{Beginning, Choices, Kinds, Run, TableState, Views, generation_of};
