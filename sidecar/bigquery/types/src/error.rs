//! Failures, sorted by what the caller should do about them.

use std::fmt::Display;

/// A failed call.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    /// Names the call, the object and the causes. Holds no token, credential or row value.
    pub message: String,
    /// What to do about a denial, ending in a command where there is one.
    pub fix: Option<String>,
    /// It is transient, and lasts until the period of one of BigQuery's rate limits has passed.
    pub is_rate_limit: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// Retry with backoff. The call may or may not have been applied.
    Transient,
    /// A quota is used up, possibly for hours.
    Quota,
    /// No token could be had, or BigQuery rejected it. A later call uses a new one.
    Credentials,
    /// Needs an operator. The Storage Write API also says this of a missing or very new table.
    Denied,
    NotFound,
    AlreadyExists,
    /// The table changed after its etag was read.
    Stale,
    /// The same request will fail again.
    Invalid,
    /// The descriptor has a field that the table lacks, or gained only minutes ago.
    SchemaMismatch,
    /// The stream already has a row at the request's first offset.
    OffsetTaken,
    /// The request's offset is past the end of the stream.
    OffsetAhead,
    StreamFinalized,
    /// The whole request was refused because of the rows at these indexes, in ascending order.
    RowsRefused(Vec<usize>),
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), fix: None, is_rate_limit: false }
    }

    /// Puts the call and its object in front of the cause.
    pub fn during(self, call: impl Display) -> Self {
        Self { message: format!("{call}: {}", self.message), ..self }
    }
}
