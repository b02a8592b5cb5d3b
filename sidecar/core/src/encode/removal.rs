//! A row that BigQuery has, on its way back as a delete.
//!
//! The source no longer has the row, so its values come from a query, as text that loses nothing.

use bq_cdc_bigquery_types::Wire;
use bq_cdc_protocol::intent::WriteMode;
use bq_cdc_protocol::schema::{Column, Schema, TABLEOID};
use bq_cdc_protocol::types::Type;

use super::plan::Plan;
use super::wire;
use crate::layout;

/// The columns that a delete carries, each with its place in the schema.
pub fn removal_columns(mode: WriteMode, schema: &Schema) -> Vec<(usize, &Column)> {
    let is_needed = |column: &Column| match mode {
        WriteMode::CurrentState => schema.key.contains(&column.attnum) && layout::has_plain_key(schema),
        WriteMode::AppendOnly => {
            schema.key.is_empty() || schema.key.contains(&column.attnum) || column.attnum == TABLEOID
        }
    };
    schema.columns.iter().enumerate().filter(|(_, column)| is_needed(column)).collect()
}

/// GoogleSQL for the text that [`Plan::removal`] takes for a value.
pub fn returned_sql(bq_type: Type, value: &str) -> String {
    match bq_type {
        Type::String => value.into(),
        Type::Bool => format!("CAST(CAST({value} AS INT64) AS STRING)"),
        Type::Float64 => format!("FORMAT('%.17g', {value})"),
        Type::Bytes => format!("TO_HEX({value})"),
        Type::Date => format!("CAST(UNIX_DATE({value}) AS STRING)"),
        Type::Timestamp => format!("CAST(UNIX_MICROS({value}) AS STRING)"),
        Type::Json => format!("IF({value} IS NULL, NULL, TO_JSON_STRING({value}))"),
        Type::Int64 | Type::Numeric | Type::BigNumeric | Type::Time | Type::DateTime => {
            format!("CAST({value} AS STRING)")
        }
    }
}

impl Plan {
    /// Appends the cells of a [`super::Change::Removed`]. `texts` are those of the columns at `places`,
    /// of `_etl_exact` and of `_etl_key`. `None` if they are not.
    pub fn removal(&self, places: &[usize], texts: &[Option<String>], out: &mut Vec<u8>) -> Option<()> {
        let (values, [exact, key]) =
            texts.split_last_chunk().filter(|(values, _)| values.len() == places.len())?;
        for (&place, text) in places.iter().zip(values) {
            let (Some(text), number) = (text, place as u32 + 1) else { continue };
            match layout::wire(self.columns.get(place)?.bq_type) {
                Wire::Bool | Wire::Int32 | Wire::Int64 => wire::integer(out, number, text.parse().ok()?),
                Wire::Double => wire::double(out, number, text.parse().ok()?),
                Wire::Bytes => wire::bytes(out, number, &const_hex::decode(text).ok()?),
                Wire::String => wire::bytes(out, number, text.as_bytes()),
            }
        }
        for (number, text) in [(Some(self.exact), exact), (self.surrogate_key, key)] {
            if let Some((number, text)) = number.zip(text.as_ref()) {
                wire::bytes(out, number, text.as_bytes());
            }
        }
        Some(())
    }
}
