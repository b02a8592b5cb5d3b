//! Compares a table in BigQuery with its source.

use std::sync::Arc;

use crate::link::{Link, LinkError};
use crate::session::Session;

pub async fn serve(_session: Arc<Session>, _link: Link) -> Result<(), LinkError> {
    Ok(())
}

/// Those who watch a table's changes.
#[derive(Default)]
pub struct Taps {}
