//! Quick retries of one call to BigQuery.

use backon::Retryable;
use bq_cdc_bigquery::{Error, ErrorKind};
use bq_cdc_core::failure::{PATIENCE, QUICK_RETRIES};
use tokio::time::{Instant, sleep};

/// Repeats a call that is safe to repeat, while it fails in a way that may pass at once.
pub async fn retry<T, F: Future<Output = Result<T, Error>>>(call: impl FnMut() -> F) -> Result<T, Error> {
    let started = Instant::now();
    let is_worth_it = |error: &Error| may_pass(&error.kind) && started.elapsed() < PATIENCE;
    call.retry(QUICK_RETRIES.policy()).sleep(sleep).when(is_worth_it).await
}

/// A table that has just been created can be denied for a while, so that counts too.
fn may_pass(kind: &ErrorKind) -> bool {
    matches!(kind, ErrorKind::Transient | ErrorKind::Credentials | ErrorKind::Denied | ErrorKind::Quota)
}
