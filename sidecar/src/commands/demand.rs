//! Takes the demand of a `bq_cdc.wait_for_sync` that polled sources be read. It then watches the stored state.

use bq_cdc_protocol::poll::Demand;

use crate::support::link::{Link, LinkError};
use crate::table::Database;

pub async fn serve(database: &Database, mut link: Link) -> Result<(), LinkError> {
    let (Demand { tables, since }, _) = link.receive().await?;
    // A table that has not been taken up yet is read when it is.
    for table in tables.into_iter().filter_map(|id| database.scheduler.table(id)) {
        table.demand_read(since);
    }
    Ok(())
}
