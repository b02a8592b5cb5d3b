//! The `synced_through` that BigQuery has for each table, for `bq_cdc.deliveries`.
//!
//! It moves on an idle server too, which must write no WAL. So it is in a file, among Postgres's statistics.
//! Losing that only makes the view show NULL until a table's time next moves.

use std::collections::BTreeMap;
use std::{fs, io};

use bq_cdc_protocol::TableId;

use super::Config;
use crate::pg::process;

/// By dataset and `bq_name`, with a dot between them. Times are in microseconds since 2000.
pub type Times = BTreeMap<String, i64>;

/// The server's processes run in the data directory.
fn path() -> String {
    format!("pg_stat_tmp/bq_cdc_{}.json", process::database())
}

pub fn read() -> Times {
    fs::read(path()).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
}

/// Takes in these times, and forgets those of the places that no table has.
pub fn update(config: &Config, news: Vec<(TableId, Option<i64>)>) -> io::Result<()> {
    let (before, news, mut times) = (read(), BTreeMap::from_iter(news), Times::new());
    let Some(destination) = &config.destination else { return Ok(()) };
    for table in config.tables.iter().filter(|table| table.departure.is_none()) {
        let dataset = table.placement.dataset.as_ref().unwrap_or(&destination.dataset);
        let place = format!("{dataset}.{}", table.bq_name);
        let time = news.get(&table.id).copied().unwrap_or_else(|| before.get(&place).copied());
        times.extend(time.map(|time| (place, time)));
    }
    let draft = path() + ".new";
    fs::write(&draft, serde_json::to_vec(&times)?)?;
    fs::rename(draft, path())
}
