//! A value as GoogleSQL.

use bq_cdc_bigquery_types::quote_string;
use bq_cdc_protocol::rows::{Cell, Reader};
use bq_cdc_protocol::schema::Column;
use bq_cdc_protocol::types::Type;

use super::convert::convert;
use super::value::Value;

/// What rows older than the column show. `None` if that would be flagged, or would bloat a view.
pub fn literal(&Column { kind, bq_type, ref missing, .. }: &Column) -> Option<String> {
    const MAX_BYTES: usize = 2048;
    let Ok(Cell::Value(cell)) = Reader(missing.as_ref()?).cell(kind.width()) else { return None };
    let mut scratch = Vec::new();
    let (value, None) = convert(kind, bq_type, cell, &mut scratch) else { return None };
    constant(value, bq_type).filter(|_| !matches!(value, Value::Text(text) if text.len() > MAX_BYTES))
}

/// `None` for NULL.
pub fn constant(value: Value, bq_type: Type) -> Option<String> {
    let quoted = |text| quote_string(&String::from_utf8_lossy(text));
    Some(match (value, bq_type) {
        (Value::Null, _) => return None,
        (Value::Integer(value), Type::Bool) => (value != 0).to_string(),
        (Value::Integer(days), Type::Date) => format!("DATE_FROM_UNIX_DATE({days})"),
        (Value::Integer(micros), Type::Timestamp) => format!("TIMESTAMP_MICROS({micros})"),
        (Value::Integer(value), _) => value.to_string(),
        (Value::Float(value), _) => format!("CAST('{value:e}' AS FLOAT64)"),
        (Value::Text(bytes), Type::Bytes) => format!("FROM_HEX('{}')", const_hex::encode(bytes)),
        (Value::Text(text), Type::Json) => {
            format!("PARSE_JSON({}, wide_number_mode => 'round')", quoted(text))
        }
        (Value::Text(text), _) => format!("CAST({} AS {})", quoted(text), bq_type.name()),
    })
}
