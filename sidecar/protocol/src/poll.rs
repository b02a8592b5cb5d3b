//! Sources that are read again and again, and not followed in the WAL.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Polling {
    pub every_ms: u64,
}
