//! A value as text, spelled the same here and in GoogleSQL.
//!
//! Each type has a *plain* text, which a person can read, and a *canonical* one, which equal values
//! share and which has neither `|` nor `=`. Every function has its GoogleSQL twin below it.

use std::collections::BTreeMap;
use std::io::Write;

use bq_cdc_protocol::schema::Kind;
use bq_cdc_protocol::types::Type;
use md5::{Digest, Md5};
use serde_json::value::RawValue;

use crate::encode::{Value, convert};
use crate::time::{MICROS_PER_DAY, POSTGRES_EPOCH_MICROS};

/// Integers of this many digits may be more exact than a double, and BigQuery keeps them so.
const LONG_INTEGER_DIGITS: usize = 16;
/// Deeper documents are flagged, and never come here.
const MAX_JSON_DEPTH: usize = 512;

/// Appends the plain text of a value that is not NULL.
pub fn plain(bq_type: Type, value: Value, out: &mut Vec<u8>) {
    match (bq_type, value) {
        (_, Value::Null) => {}
        (Type::Bool, Value::Integer(value)) => drop(write!(out, "{}", value != 0)),
        (Type::Date, Value::Integer(days)) => {
            let start = out.len();
            datetime(days * MICROS_PER_DAY, out);
            out.truncate(start + "2000-01-01".len());
        }
        (Type::Timestamp, Value::Integer(micros)) => datetime(micros, out),
        (_, Value::Integer(value)) => drop(write!(out, "{value}")),
        (_, Value::Float(value)) => float(value, out),
        (Type::Numeric | Type::BigNumeric, Value::Text(text)) => out.extend_from_slice(decimal(text)),
        (Type::Time | Type::DateTime, Value::Text(text)) => with_microseconds(text, out),
        (Type::Bytes, Value::Text(bytes)) => out.extend_from_slice(const_hex::encode(bytes).as_bytes()),
        (_, Value::Text(text)) => out.extend_from_slice(text),
    }
}

/// NULL for NULL.
pub fn plain_sql(bq_type: Type, value: &str) -> String {
    match bq_type {
        Type::Bool | Type::Int64 | Type::Numeric | Type::BigNumeric => format!("CAST({value} AS STRING)"),
        Type::Float64 => float_sql(value),
        Type::String => value.into(),
        Type::Bytes => format!("TO_HEX({value})"),
        Type::Date => format!("FORMAT_DATE('%E4Y-%m-%d', {value})"),
        Type::Time => format!("FORMAT_TIME('%H:%M:%E6S', {value})"),
        Type::DateTime => format!("FORMAT_DATETIME('%E4Y-%m-%d %H:%M:%E6S', {value})"),
        Type::Timestamp => format!("FORMAT_TIMESTAMP('%E4Y-%m-%d %H:%M:%E6S', {value}, 'UTC')"),
        Type::Json => format!("IF({value} IS NULL, NULL, TO_JSON_STRING({value}))"),
    }
}

/// Appends the canonical text of a value, and of the exact text that stands beside a flagged one.
pub fn cell(bq_type: Type, value: Value, exact: Option<&str>, out: &mut Vec<u8>) {
    match (bq_type, value) {
        (_, Value::Null) => out.push(b'-'),
        (Type::String | Type::Bytes, Value::Text(bytes)) => hashed(bytes, out),
        (Type::Json, Value::Text(document)) => {
            let mut tokens = Vec::with_capacity(document.len() * 2);
            // The encoder has passed it. Should it not parse after all, it shows as a difference.
            let _ = json(&String::from_utf8_lossy(document), MAX_JSON_DEPTH, &mut tokens);
            hashed(tokens.strip_suffix(b" ").unwrap_or_default(), out);
        }
        _ => plain(bq_type, value, out),
    }
    if let Some(exact) = exact {
        out.push(b'=');
        hashed(exact.as_bytes(), out);
    }
}

pub fn cell_sql(bq_type: Type, value: &str, exact: &str) -> String {
    let text = match bq_type {
        Type::String | Type::Bytes => format!("TO_HEX(MD5({value}))"),
        Type::Json => format!("TO_HEX(MD5({}))", json_sql(value)),
        _ => plain_sql(bq_type, value),
    };
    format!("CONCAT(IFNULL({text}, '-'), IFNULL(CONCAT('=', TO_HEX(MD5({exact}))), ''))")
}

fn hashed(bytes: &[u8], out: &mut Vec<u8>) {
    let mut digits = [0; 32];
    let _ = const_hex::encode_to_slice(Md5::digest(bytes), &mut digits);
    out.extend_from_slice(&digits);
}

/// Seventeen digits tell any two doubles apart, and unlike the shortest text have one spelling.
/// The two zeros are one value, and so are all NaNs.
fn float(value: f64, out: &mut Vec<u8>) {
    let text = format!("{value:.16e}");
    let _ = match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        _ if value == 0.0 => write!(out, "0"),
        Some((digits, power)) => write!(out, "{digits}e{power:+03}"),
        None => write!(out, "{text}"),
    };
}

fn float_sql(value: &str) -> String {
    format!(
        "CASE WHEN IS_NAN({value}) THEN 'NaN' WHEN {value} = 0 THEN '0' ELSE FORMAT('%.16e', {value}) END"
    )
}

/// Without zeros at the end of its fraction. A tiny negative number can have been cut to `-0.0`.
fn decimal(mut text: &[u8]) -> &[u8] {
    if text.contains(&b'.') {
        while let Some(shorter) = text.strip_suffix(b"0") {
            text = shorter;
        }
        text = text.strip_suffix(b".").unwrap_or(text);
    }
    if text == b"-0" { b"0" } else { text }
}

fn datetime(micros_since_1970: i64, out: &mut Vec<u8>) {
    let (cell, mut scratch) = ((micros_since_1970 - POSTGRES_EPOCH_MICROS).to_le_bytes(), Vec::new());
    plain(Type::DateTime, convert(Kind::Timestamp, Type::DateTime, &cell, &mut scratch).0, out);
}

fn with_microseconds(text: &[u8], out: &mut Vec<u8>) {
    let fraction = text.iter().position(|&byte| byte == b'.').map_or(0, |point| text.len() - point);
    out.extend_from_slice(text);
    out.extend_from_slice(b".000000".get(fraction..).unwrap_or_default());
}

/// Appends a document's tokens, each with a space after it. Members come in the order of their
/// names' bytes, as GoogleSQL prints them. Escapes and the spelling of numbers do not count.
fn json(document: &str, depth: usize, out: &mut Vec<u8>) -> Option<()> {
    let (document, depth) = (document.trim_ascii(), depth.checked_sub(1)?);
    let string = |text: &str, out: &mut Vec<u8>| drop(write!(out, "\"{}\"", text.replace('"', "\"\"")));
    match document.as_bytes().first()? {
        b'{' => {
            out.extend_from_slice(b"{ ");
            for (name, member) in serde_json::from_str::<BTreeMap<String, &RawValue>>(document).ok()? {
                string(&name, out);
                out.push(b' ');
                json(member.get(), depth, out)?;
            }
            out.push(b'}');
        }
        b'[' => {
            out.extend_from_slice(b"[ ");
            for element in serde_json::from_str::<Vec<&RawValue>>(document).ok()? {
                json(element.get(), depth, out)?;
            }
            out.push(b']');
        }
        b'"' => string(&serde_json::from_str::<String>(document).ok()?, out),
        b'-' | b'0'..=b'9' if !is_long_integer(document) => float(document.parse().ok()?, out),
        _ => out.extend_from_slice(document.as_bytes()),
    }
    out.push(b' ');
    Some(())
}

fn is_long_integer(number: &str) -> bool {
    number.trim_start_matches('-').len() >= LONG_INTEGER_DIGITS
        && (number.parse::<i64>().is_ok() || number.parse::<u64>().is_ok())
}

fn json_sql(value: &str) -> String {
    let (document, number) = (plain_sql(Type::Json, value), float_sql("CAST(_etl_token AS FLOAT64)"));
    format!(
        r#"(SELECT STRING_AGG(CASE
  WHEN STRPOS(_etl_token, '\\') > 0 THEN CONCAT('"', REPLACE(STRING(PARSE_JSON(_etl_token)), '"', '""'), '"')
  WHEN REGEXP_CONTAINS(_etl_token, r'^[^-0-9]|^-?[0-9]{{{LONG_INTEGER_DIGITS},}}$') THEN _etl_token
  ELSE {number} END, ' ' ORDER BY _etl_place)
FROM UNNEST(REGEXP_EXTRACT_ALL({document}, r'"(?:[^"\\]|\\.)*"|[\[\]{{}}]|[-+.\w]+')) AS _etl_token WITH OFFSET AS _etl_place)"#
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(bq_type: Type, value: Value) -> String {
        let mut out = Vec::new();
        cell(bq_type, value, None, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn doubles_are_spelled_as_printf_does() {
        let spelled = [0.1, -1e300, 2_f64.powi(-25), -0.0, -f64::NAN, f64::NEG_INFINITY]
            .map(|value| text(Type::Float64, Value::Float(value)));
        let expected = [
            "1.0000000000000001e-01",
            "-1.0000000000000001e+300",
            "2.9802322387695312e-08",
            "0",
            "NaN",
            "-inf",
        ];
        assert_eq!(spelled, expected);
    }

    #[test]
    fn a_decimal_does_not_show_its_scale() {
        let spelled =
            ["100", "100.00", "-0.50", "-0.000"].map(|n| text(Type::Numeric, Value::Text(n.as_bytes())));
        assert_eq!(spelled, ["100", "100", "-0.5", "0"]);
    }

    #[test]
    fn documents_are_equal_exactly_if_their_values_are() {
        let of = |document: &str| text(Type::Json, Value::Text(document.as_bytes()));
        assert_eq!(of(r#" {"b": [1.0, 1e2], "a": "\u0041"}"#), of(r#"{"a":"A","b":[1,100]}"#));
        let distinct = [
            "[1, 2]",
            "[2, 1]",
            "[[1], 2]",
            r#"["1", 2]"#,
            r#"["a", "b"]"#,
            r#"["a\" \"b"]"#,
            r#"{"a": "b"}"#,
            "9007199254740993",
            "9007199254740992",
            "null",
            r#""null""#,
        ];
        let texts: std::collections::HashSet<_> = distinct.into_iter().map(of).collect();
        assert_eq!(texts.len(), distinct.len());
    }
}
