//! A table's changes on their way into BigQuery.
//!
//! [`Delivery`] says when the table works and when it waits. While it works, [`Changes`] reads its
//! segments, and a [`Writer`] appends the rows.

mod attempts;
mod changes;
mod recovery;
mod sender;
mod streams;
mod writer;

pub use self::attempts::{Delivery, Next};
pub use self::changes::Changes;
pub use self::recovery::{Recovery, Scope};
pub use self::streams::{Connection, Streams, Transport};
pub use self::writer::{Action, Encoded, Encoding, Step, Writer, Writes};
