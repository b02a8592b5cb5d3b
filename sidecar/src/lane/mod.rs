//! A lane: an ordered sequence of rows on its way into one BigQuery table, exactly once.
//!
//! [`offsets`] decides and does no I/O; [`writer`] carries its decisions out; [`recovery`] finds
//! out where a lane stands after a stop that was not clean.

mod offsets;
mod recovery;
#[cfg(test)]
mod simulation;
mod writer;

pub use self::recovery::{Probe, Scope};
pub use self::writer::Writer;

#[derive(Default)]
pub struct Streams {}
