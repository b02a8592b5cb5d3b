//! The task of a table that is read again and again.

use std::sync::Arc;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;

use super::copier::Copier;
use super::{Orders, Table};
use crate::link::{Link, LinkError};
use crate::session::Session;

/// The stored part, in [`super::TableState`].
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct State {}

pub(super) async fn supervise(
    _table: Arc<Table>,
    _orders: watch::Receiver<Orders>,
    _copiers: UnboundedReceiver<Copier>,
) {
}

pub async fn serve(_session: Arc<Session>, _link: Link) -> Result<(), LinkError> {
    Ok(())
}
