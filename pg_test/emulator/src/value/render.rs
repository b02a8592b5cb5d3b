//! Values as the REST API shows them.

use base64::Engine;
use prost::Message;
use serde_json::{Value as Json, json};

use super::{Cell, Cells, Value, decimal, time};
use crate::error::{ApiError, ApiResult};
use crate::schema::{Field, Mode};

/// A row as `{"f": [{"v": ...}]}`, cut down to the given columns.
pub fn row(fields: &[Field], columns: &[usize], row: &[u8], int64_timestamps: bool) -> ApiResult<Json> {
    let row = Cells::decode(row).map_err(ApiError::internal)?;
    record(fields, columns.iter().copied(), &row, int64_timestamps)
}

fn record(
    fields: &[Field],
    columns: impl Iterator<Item = usize>,
    row: &Cells,
    int64: bool,
) -> ApiResult<Json> {
    // A row stored before a column was added is shorter than the schema.
    let value = |column: usize| row.cells.get(column).and_then(|cell| cell.value.as_ref());
    let cells = columns.map(|column| Ok(wrap("v", cell(&fields[column], value(column), int64)?)));
    Ok(wrap("f", cells.collect::<ApiResult<_>>()?))
}

/// Unlike `json!`, this moves the value.
fn wrap(key: &str, value: Json) -> Json {
    Json::from_iter([(key, value)])
}

pub fn cell(field: &Field, value: Option<&Value>, int64: bool) -> ApiResult<Json> {
    match value {
        None if field.is(Mode::Repeated) => Ok(json!([])),
        None => Ok(Json::Null),
        Some(Value::Array(array)) => array
            .cells
            .iter()
            .map(|element| Ok(wrap("v", cell(field, element.value.as_ref(), int64)?)))
            .collect(),
        Some(Value::Record(cells)) => record(&field.fields, 0..field.fields.len(), cells, int64),
        Some(scalar) => Ok(text(scalar, int64).into()),
    }
}

/// The text of a scalar. Arrays and records have none.
pub fn text(value: &Value, int64_timestamps: bool) -> String {
    match value {
        Value::Integer(number) => number.to_string(),
        Value::Boolean(truth) => truth.to_string(),
        Value::Float(number) => float(*number),
        Value::String(text) | Value::Json(text) => text.clone(),
        Value::Bytes(bytes) => base64::engine::general_purpose::STANDARD.encode(bytes),
        Value::Date(days) => time::date_text(*days),
        Value::Timestamp(_) => {
            let micros = time::instant(value).unwrap_or_default();
            if int64_timestamps { micros.to_string() } else { format!("{:E}", micros as f64 / 1e6) }
        }
        Value::DateTime(civil) => time::datetime_text(*civil),
        Value::Time(packed) => time::time_text(packed >> 30, packed & ((1 << 30) - 1)),
        Value::Numeric(bytes) => decimal::to_text(bytes, decimal::NUMERIC_SCALE),
        Value::BigNumeric(bytes) => decimal::to_text(bytes, decimal::BIGNUMERIC_SCALE),
        Value::Interval(bytes) => time::interval_text(bytes),
        Value::Range(range) => {
            let bound = |cell: &Option<Box<Cell>>| match cell.as_ref().and_then(|cell| cell.value.as_ref()) {
                Some(value) => text(value, int64_timestamps),
                None => "UNBOUNDED".to_owned(),
            };
            format!("[{}, {})", bound(&range.start), bound(&range.end))
        }
        Value::Array(_) | Value::Record(_) => String::new(),
    }
}

/// The shortest digits that round-trip, laid out as Postgres does so that it can compute the same digest.
fn float(number: f64) -> String {
    if number.is_infinite() {
        return if number < 0.0 { "-Infinity" } else { "Infinity" }.to_owned();
    }
    let scientific = format!("{number:e}");
    match scientific.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) if !(-4..15).contains(&exponent) => format!("{digits}e{exponent:+03}"),
        _ => number.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_read_as_in_postgres() {
        let numbers = [1.0, -0.0, 0.1, 0.0001, 0.00001, 1e14, 1.5e15, 1e300, f64::NAN, f64::NEG_INFINITY];
        assert_eq!(
            numbers.map(float).join(" "),
            "1 -0 0.1 0.0001 1e-05 100000000000000 1.5e+15 1e+300 NaN -Infinity"
        );
    }
}
