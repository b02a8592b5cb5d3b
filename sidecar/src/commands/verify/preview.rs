//! The first rows of what users query in BigQuery.

use bq_cdc_bigquery::quote_identifier;
use bq_cdc_core::layout::{CHANGE_TYPE, Mapped, SORT_KEYS};
use bq_cdc_core::scheduler::Table;
use bq_cdc_core::state::TableState;
use bq_cdc_core::verify::canonical;
use bq_cdc_core::verify::replica::ROW;
use bq_cdc_protocol::intent::WriteMode;
use bq_cdc_protocol::schema::Native;
use bq_cdc_protocol::types::Type;
use bq_cdc_protocol::verify::Order;

use super::call::{Asker, Stop};
use super::readiness;
use crate::support::link::Link;

/// Keeps a preview's memory small. A larger row shows only its size.
const MAX_ROW_BYTES: usize = 64 << 10;

pub async fn send(asker: Asker<'_>, link: &mut Link, rows: u32) -> Result<(), Stop> {
    let (sink, table) = (asker.sink, &asker.sink.table);
    // After the first copy there is always something to show, also while the table has stopped.
    if table.state(|state| state.copied_rows == 0) {
        readiness::copied(sink, link).await?;
    }
    let order = table.state(|state| order(state, table.choices.mode));
    // The marker of a copy has no values.
    let condition =
        if table.is_mirror() { String::new() } else { format!(" WHERE {ROW}.{CHANGE_TYPE} != 'RESYNC'") };
    let from = table.state(|state| rows_of(table, state));
    let sql = format!(
        "SELECT IF(BYTE_LENGTH(text) > {MAX_ROW_BYTES}, \
           FORMAT('{{\"_etl_row\":{{\"omitted_bytes\":%d}}}}', BYTE_LENGTH(text)), text)\n\
         FROM (SELECT TO_JSON_STRING({ROW}) AS text, {} FROM {from} AS {ROW}{condition})\nORDER BY {} LIMIT {rows}",
        Vec::from_iter(order.iter().enumerate().map(|(place, term)| format!("{term} AS term_{place}")))
            .join(", "),
        Vec::from_iter((0..order.len()).map(|place| format!("term_{place}"))).join(", "),
    );
    for row in asker.ask(link, &sql).await?.into_iter().flatten().flatten() {
        link.send(&Order::Row(row)).await?;
    }
    Ok(())
}

/// Google does not say that a GEOGRAPHY has a form in JSON.
fn rows_of(table: &Table, TableState { layout, .. }: &TableState) -> String {
    let is_shape = |shown: &&Mapped| {
        table.is_mirror() && matches!(layout.native(shown.attnum), Some(Native::Geography { .. }))
    };
    let as_text = |shown: &Mapped| format!("ST_ASTEXT({0}) AS {0}", quote_identifier(&shown.name));
    match Vec::from_iter(layout.shown.iter().filter(is_shape).map(as_text)).join(", ") {
        shapes if shapes.is_empty() => table.public_table().quoted(),
        shapes => format!("(SELECT * REPLACE ({shapes}) FROM {} AS {ROW})", table.public_table().quoted()),
    }
}

/// A history as it is replayed, and a mirror by its key.
fn order(state: &TableState, mode: WriteMode) -> Vec<String> {
    if mode == WriteMode::AppendOnly {
        return vec![format!("ARRAY_TO_STRING({ROW}.{SORT_KEYS}, ' ')")];
    }
    let term = |attnum: &i16| {
        let shown = state.layout.shown.iter().find(|shown| shown.attnum == *attnum)?;
        let value = format!("{ROW}.{}", quote_identifier(&shown.name));
        let is_unordered = shown.bq_type == Type::Json || state.layout.native(*attnum).is_some();
        Some(if is_unordered { canonical::plain_sql(Type::Json, &value) } else { value })
    };
    let key = state.run.iter().flat_map(|run| &run.schema.key);
    key.filter_map(term).chain([format!("TO_JSON_STRING({ROW})")]).collect()
}
