//! Serves `bq_cdc.wait_for_sync`: has polled sources read, and says when the tables that it names have arrived.

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::poll::Demand;
use bq_cdc_protocol::position::Lsn;
use futures_util::future::join_all;

use crate::support::clock::postgres_micros;
use crate::support::link::{Link, LinkError};
use crate::table::Database;

pub async fn serve(database: &Database, mut link: Link) -> Result<(), LinkError> {
    let (Demand { tables, since, until }, _) = link.receive().await?;
    let Some(lsn) = until else {
        // A table that has not been taken up yet is read when it is.
        tables
            .into_iter()
            .filter_map(|id| database.scheduler.table(id))
            .for_each(|table| table.demand_read(since, postgres_micros()));
        return Ok(());
    };
    tokio::select! {
        _ = join_all(tables.into_iter().map(|id| arrival(database, id, lsn))) => link.send(&()).await,
        () = database.scheduler.until_ended() => Ok(()),
        // The session says no more, so this is its end.
        _ = link.receive::<()>() => Ok(()),
    }
}

async fn arrival(database: &Database, id: TableId, lsn: Lsn) {
    let table = &database.until_task(id).await.sink.table;
    table.until_acknowledged(lsn).await;
    // A commit before that may have called for a new copy.
    table.flush().await;
}
