//! Merges a history into a plain table, its *base table*.
//!
//! The base table is always the source as of one commit: that before the *watermark*. A job moves the
//! watermark to the table's acknowledged LSN, and changes the base table whole or not at all. The job is
//! stored as a *claim* before it starts, and its id is known, so after a crash BigQuery tells whether it
//! ran. Whenever the base table's contents are in doubt, it is rebuilt from the newest complete copy.
//!
//! ```text
//!          ┌──── Succeeded: the watermark moves ─────┐
//!          ▼                                         │
//! no base, or a base ───────── plan ─────────► claimed
//!     ▲    ▲                                     │   │
//!     │    └──── Failed, Released: it stays ─────┘   │
//!     └───────── Overtaken: the base is in doubt ────┘
//! ```
//!
//! Say that the watermark is 100, and that BigQuery has acknowledged the commits before 180.
//!
//! 1. [`plan`] claims job 7, a MERGE of the commits from 100 to 180. Commits past 180 are noted apart.
//! 2. The claim is stored, the job starts, and the sidecar is killed.
//! 3. The next sidecar finds the claim, and asks BigQuery for job 7, which has succeeded.
//! 4. The watermark becomes 180, and the commits that were noted apart become the backlog.

pub mod erasure;
pub mod forgetting;
mod partitions;
mod plan;
pub mod rebuild;
mod search;
mod statements;
mod step;

pub use self::partitions::Survey;
pub use self::plan::{Plan, check_running, conclude, digest, handle, plan};
pub use self::search::Search;
pub use self::statements::{Statements, successor};
pub use self::step::Action;
pub use crate::objects::definition::base_table;
