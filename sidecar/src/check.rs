//! The checks that only the sidecar can make.

use std::sync::Arc;

use crate::link::{Link, LinkError};
use crate::server::Services;

pub async fn serve(_services: Arc<Services>, _link: Link) -> Result<(), LinkError> {
    Ok(())
}
