//! Why a table has stopped, and how to tell when it is worth another try.

use std::time::Duration;

use bq_cdc_bigquery::{Error, ErrorKind};
use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::Problem;
use tokio::time::{Instant, sleep};

use crate::lane::Probe;
use crate::pace::Backoff;

/// How long a table retries in place. After that it gives back its memory, so that others go on.
pub const PATIENCE: Duration = Duration::from_secs(2);
pub const QUICK_RETRIES: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));

pub struct Failure {
    pub problem: Problem,
    /// The write that failed. A replay is costly, so none is asked for until this succeeds.
    pub probe: Option<Box<Probe>>,
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self { problem, probe: None }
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
            ErrorKind::Credentials => {
                "Check the sidecar's Google credentials. It picks up mended ones by itself."
            }
            ErrorKind::Denied => {
                "Grant the sidecar's identity roles/bigquery.dataEditor. The table then catches up by itself."
            }
            ErrorKind::Quota => {
                "Wait, or raise the project's BigQuery quota. The table then catches up by itself."
            }
            ErrorKind::NotFound => {
                "Check the project and dataset in bq_cdc.destination. The sidecar keeps trying."
            }
            ErrorKind::SchemaMismatch => {
                "BigQuery can take minutes to accept a new column. The sidecar keeps trying."
            }
            ErrorKind::Invalid | ErrorKind::RowsRefused(_) => {
                "If someone changed the table in BigQuery, undo that, or call bq_cdc.resync."
            }
            _ => "The sidecar keeps trying. If this lasts, check its network and BigQuery's status.",
        };
        Problem::new(error, hint).into()
    }
}

/// Repeats a call that is safe to repeat, while it fails in a way that may pass at once.
pub async fn persist<T, F: Future<Output = Result<T, Error>>>(
    mut call: impl FnMut() -> F,
) -> Result<T, Error> {
    let (started, mut backoff) = (Instant::now(), QUICK_RETRIES);
    loop {
        match call().await {
            Err(error) if may_pass(&error.kind) && started.elapsed() < PATIENCE => {
                sleep(backoff.delay()).await
            }
            outcome => return outcome,
        }
    }
}

/// A table that has just been created can be denied for a while, so that counts too.
fn may_pass(kind: &ErrorKind) -> bool {
    matches!(kind, ErrorKind::Transient | ErrorKind::Credentials | ErrorKind::Denied | ErrorKind::Quota)
}
