//! BigQuery's tables, row descriptors and failures as plain data.
//!
//! They are apart from the client so that code which only decides what to send can use them without
//! depending on a runtime, a socket or a clock.

#![forbid(unsafe_code)]

mod access;
mod dataset;
mod descriptor;
mod error;
mod routine;
mod sql;
mod table;

pub use access::{Grants, RowPolicy};
pub use dataset::Dataset;
pub use descriptor::{Descriptor, Wire, WireField};
pub use error::{Error, ErrorKind};
pub use routine::Routine;
pub use sql::{quote_identifier, quote_string};
pub use table::{Expiry, Field, Mode, Partitioning, Table, TableRef};

/// The most bytes of rows to put in one request. BigQuery ends the call at a request of 20 MB;
/// the difference is room for the stream's name and the descriptor.
pub const MAX_REQUEST_BYTES: usize = 19_000_000;
