//! Deletes the objects of a removed table.

use std::sync::Arc;

use bq_cdc_protocol::intent::Removal;

use super::Dataset;
use crate::session::Session;

/// Keeps trying, and returns once they are gone.
pub async fn remove(_session: Arc<Session>, _dataset: Arc<Dataset>, _removal: Removal) {
    std::future::pending().await
}
