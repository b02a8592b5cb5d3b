//! How a table's source is read: a copy beside its stream, or a poll.

mod answer;
mod copy;
mod deduplicator;
mod poll;
mod polled_rows;
mod range;
mod reconciliation;

pub use self::answer::{Part, Receiver, Setback, began};
pub use self::copy::{Copier, Copy, Instruction};
pub use self::deduplicator::Known;
pub use self::poll::Read;
pub use self::polled_rows::PolledRows;
pub use self::range::{Assignment, RangeCopy};
pub use self::reconciliation::{Finding, Reconciliation};
