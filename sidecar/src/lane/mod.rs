//! Rows on their way into one BigQuery table, exactly once.
//!
//! A *track* is an ordered sequence of rows: a table's changes, or one range of its copy. Since one
//! connection is slow, a track is dealt out to *lanes*, each with a stream of its own.
//!
//! [`track`], [`offsets`] and [`gauge`] decide and do no I/O. [`writer`] carries their decisions out
//! for a track, and [`sender`] for a lane. [`recovery`] finds out where a lane stands after a stop
//! that was not clean, and [`streams`] keeps the use of streams within BigQuery's quotas.

mod gauge;
mod intake;
mod offsets;
mod recovery;
mod sender;
#[cfg(test)]
mod simulation;
mod streams;
pub mod track;
mod writer;

pub use self::intake::Intake;
pub use self::recovery::{Probe, Scope};
pub use self::streams::{Allowance, Streams};
pub use self::writer::Writer;
