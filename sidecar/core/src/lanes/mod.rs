//! The arithmetic that brings rows into one BigQuery table exactly once.
//!
//! A table's changes are one ordered sequence of rows, and so is each range of its copy. Since one
//! connection is slow, a sequence is dealt out to a *lane set*, whose lanes each have a stream.

mod allowance;
mod autoscaler;
pub mod lane_set;
mod offsets;

pub use self::allowance::{Allowance, Grant};
pub use self::autoscaler::Autoscaler;
pub use self::offsets::{Admission, Lane, Outcome};
