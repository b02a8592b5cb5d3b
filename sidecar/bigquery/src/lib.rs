//! A client for the parts of BigQuery's REST and Storage Write APIs that replication needs.
//!
//! Every call is made once. A failure is classified where it enters, as an [`ErrorKind`] that says
//! what to do next, and retrying is left to the caller, which alone knows what is safe to repeat.

#![forbid(unsafe_code)]

mod append;
mod call;
mod catalog;
mod client;
mod credentials;
mod descriptor;
mod error;
mod jobs;
mod multiplex;
mod outgoing;
mod pool;
mod probe;
mod proto;
mod query;
mod rest;
mod routine;
mod settings;
mod sql;
mod streams;
mod table;
mod tokens;
mod turns;

pub use append::{Appender, MAX_REQUEST_BYTES};
pub use catalog::Dataset;
pub use client::Client;
pub use descriptor::{Descriptor, Wire, WireField};
pub use error::{Error, ErrorKind};
pub use jobs::{Job, JobRef};
pub use routine::Routine;
pub use settings::{DEFAULT_REST_ENDPOINT, DEFAULT_WRITE_ENDPOINT, Settings};
pub use sql::{quote_identifier, quote_string};
pub use table::{Field, Mode, Partitioning, Table, TableRef};
