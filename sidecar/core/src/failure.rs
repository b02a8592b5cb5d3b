//! Why a table has stopped, and how to tell when it is worth another try.

use std::time::Duration;

use bq_cdc_bigquery_types::{Descriptor, Error, ErrorKind, TableRef};
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::Problem;
use bytes::Bytes;

use crate::time::Backoff;

/// How long a table retries in place. After that it gives back its memory, so that others go on.
pub const PATIENCE: Duration = Duration::from_secs(2);
pub const QUICK_RETRIES: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));

pub const CHECK_CREDENTIALS: &str =
    "Check the sidecar's Google credentials. It picks up mended ones by itself.";
pub const SEE_TABLES: &str = "To see why, run: SELECT * FROM bq_cdc.tables;";

pub struct Failure {
    pub problem: Problem,
    /// The write that failed. A replay is costly, so none is asked for until this succeeds.
    pub probe: Option<Box<Probe>>,
    /// BigQuery refused a permission, which a row access policy may be the cause of.
    pub is_denied: bool,
    /// BigQuery could not be asked, so it says nothing of the table.
    pub is_outage: bool,
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self { problem, probe: None, is_denied: false, is_outage: false }
    }
}

impl From<FrameError> for Failure {
    fn from(error: FrameError) -> Self {
        Problem::new(error, "Check that the extension and the sidecar are of the same release.").into()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let hint = match error.kind {
            ErrorKind::Credentials => CHECK_CREDENTIALS,
            ErrorKind::Denied => "To see what is missing, run: SELECT * FROM bq_cdc.check();",
            ErrorKind::Quota => {
                "Wait, or raise the project's BigQuery quota. The table then catches up by itself."
            }
            ErrorKind::NotFound => {
                "Check the project and dataset in bq_cdc.destination. BigQuery can also take minutes to find a table that has \
                 replaced another. The sidecar keeps trying."
            }
            ErrorKind::SchemaMismatch => {
                "BigQuery can take minutes to accept a new column. The sidecar keeps trying."
            }
            ErrorKind::RowsRefused(_) => {
                "The table holds its changes, and goes on once BigQuery takes them. If the rows are at fault, mend them in \
                 the source. Then call bq_cdc.resync, or remove a history with force => true and add it again."
            }
            ErrorKind::Invalid => {
                "If someone changed the table in BigQuery, undo that, or call bq_cdc.resync."
            }
            _ => "The sidecar keeps trying. If this lasts, check its network and BigQuery's status.",
        };
        let is_outage = matches!(error.kind, ErrorKind::Transient | ErrorKind::Credentials);
        Self { is_denied: error.kind == ErrorKind::Denied, is_outage, ..explain(error, hint).into() }
    }
}

/// A failed call in words, with this hint unless the error has its own fix.
pub fn explain(error: Error, hint: &str) -> Problem {
    Problem::new(&error, error.fix.as_deref().unwrap_or(hint))
}

/// What a machine needs before it can go on. It is called again once that has been done, and
/// picks up where it stopped.
pub enum Pending<A> {
    Action(A),
    Failed(Failure),
}

impl<A, F: Into<Failure>> From<F> for Pending<A> {
    fn from(failure: F) -> Self {
        Self::Failed(failure.into())
    }
}

/// A write that failed, to try again on its own.
#[derive(Clone)]
pub struct Probe {
    pub table: TableRef,
    /// `None` if it was the creation of a stream.
    pub append: Option<Append>,
}

/// Repeating it is safe: it has its offset or its sequence numbers, and recovery comes after it.
#[derive(Clone)]
pub struct Append {
    pub stream: String,
    pub descriptor: Descriptor,
    pub offset: Option<u64>,
    pub rows: Bytes,
    /// How many of them BigQuery refused, if that is why it failed.
    pub refused: Option<usize>,
}

impl Probe {
    /// Fails only in ways that recovery and a replay would not mend.
    pub fn judge(&self, answer: Result<(), Error>) -> Result<(), Failure> {
        let Err(error) = answer else { return Ok(()) };
        let has_offset = self.append.as_ref().is_some_and(|append| append.offset.is_some());
        let refused = self.append.as_ref().and_then(|append| append.refused);
        match &error.kind {
            ErrorKind::RowsRefused(rows) if refused.is_some_and(|before| rows.len() >= before) => {
                Err(error.into())
            }
            ErrorKind::OffsetTaken | ErrorKind::OffsetAhead | ErrorKind::RowsRefused(_) => Ok(()),
            kind if has_offset && is_closed(kind) => Ok(()),
            _ => Err(error.into()),
        }
    }
}

/// Whether a stream has expired, or was finalized before.
pub fn is_closed(kind: &ErrorKind) -> bool {
    matches!(
        kind,
        ErrorKind::NotFound | ErrorKind::StreamFinalized | ErrorKind::Invalid | ErrorKind::AlreadyExists
    )
}

pub fn silence(table: &TableRef, timeout: Duration) -> Error {
    Error::new(ErrorKind::Transient, format!("AppendRows to {table}: no answer within {timeout:?}"))
}
