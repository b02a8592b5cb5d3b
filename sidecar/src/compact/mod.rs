//! Merges a history into a plain table.

use std::sync::Arc;

use crate::link::{Link, LinkError};
use crate::session::Session;
use crate::table::Table;

/// The stored part, in [`crate::table::TableState`].
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct State {}

#[derive(Debug, clap::Args)]
#[group(id = "compaction")]
pub struct Options {}

/// What all sessions share.
pub struct Pool;

impl Pool {
    pub fn new(_options: &Options) -> Self {
        Self
    }
}

/// One table's part.
#[derive(Default)]
pub struct Compactor {}

/// The commits that a batch of changes has rows of.
#[derive(Default)]
pub struct Written {}

impl Written {
    #[inline]
    pub fn add(&mut self, _generation: u64, _commit: &bq_cdc_protocol::position::Commit, _is_truncate: bool) {
    }
}

pub fn note(_table: &Table, _written: Written) {}

/// Runs beside a table's task, and is dropped with it.
pub async fn run(_table: Arc<Table>) -> std::convert::Infallible {
    std::future::pending().await
}

pub async fn serve(_session: Arc<Session>, _link: Link) -> Result<(), LinkError> {
    Ok(())
}
