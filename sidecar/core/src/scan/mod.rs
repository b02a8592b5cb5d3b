//! How a table's source is read: a copy or a repair beside its stream, or a poll.

mod answer;
mod copy;
mod deduplicator;
mod poll;
mod polled_rows;
mod range;
mod reconciliation;
mod removal;

pub use self::answer::{Part, Receiver, Setback, began};
pub use self::copy::{Copier, Copy, Instruction};
pub use self::deduplicator::Known;
pub use self::poll::Read;
pub use self::polled_rows::PolledRows;
pub use self::range::{Assignment, RangeCopy, Work};
pub use self::reconciliation::{Finding, Reconciliation};
pub use self::removal::Removal;
