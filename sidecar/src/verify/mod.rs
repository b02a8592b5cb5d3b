//! Compares a table in BigQuery with its source.

mod tap;

use std::sync::Arc;

pub use self::tap::Taps;
use crate::link::{Link, LinkError};
use crate::session::Session;

pub async fn serve(_session: Arc<Session>, _link: Link) -> Result<(), LinkError> {
    Ok(())
}
