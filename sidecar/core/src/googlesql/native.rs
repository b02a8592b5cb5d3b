//! Gives a stored value a type of BigQuery's own. No value makes a query fail.
//!
//! Tables hold such columns as JSON or as text. Google does not say that upserts take INTERVAL or GEOGRAPHY, a stored
//! ARRAY cannot be NULL, and a shape that BigQuery refuses would take its whole row with it.

use bq_cdc_bigquery_types::quote_string;
use bq_cdc_protocol::schema::Native;
use bq_cdc_protocol::types::Type;

use super::cast::convert;
use crate::layout::{EXACT, UNCHANGED};

pub fn type_name(stored: Type, native: Option<Native>) -> String {
    native.map_or(stored.name().into(), Native::type_name)
}

/// An array keeps the elements that it can hold.
pub fn value(native: Option<Native>, stored: String) -> String {
    let element = match native {
        None => return stored,
        Some(Native::Interval) => return format!("SAFE_CAST({stored} AS INTERVAL)"),
        Some(Native::Geography { is_planar }) => {
            return format!(
                "SAFE.ST_GEOGFROMTEXT({stored}{})",
                if is_planar { ", planar => TRUE" } else { "" }
            );
        }
        Some(Native::Array { of: Type::Bytes, .. }) => "SAFE.FROM_HEX(SUBSTR(_etl_e, 3))".into(),
        Some(Native::Array { of, .. }) => convert("_etl_e".into(), Type::String, of),
        Some(Native::Vector) => convert("_etl_e".into(), Type::String, Type::Float64),
    };
    format!(
        "ARRAY(SELECT {element} FROM UNNEST(JSON_VALUE_ARRAY({stored})) AS _etl_e WITH OFFSET AS _etl_o \
         WHERE {element} IS NOT NULL ORDER BY _etl_o)"
    )
}

/// A column of one row.
pub struct Cell<'a> {
    pub field: &'a str,
    pub native: Native,
    pub stored: String,
    /// Its value if that is in an older field of type STRING, which may not convert to `stored`.
    pub former_text: Option<String>,
}

/// The JSONPath of a field's entry in `_etl_exact`, quoted.
pub fn path(field: &str) -> String {
    quote_string(&format!("$.\"{field}\""))
}

/// The `_etl_exact` of the table's row of this alias, with the stored text of each value that its conversion has
/// changed and that was not flagged when it was sent.
pub fn exact<'a>(row: &str, columns: impl Iterator<Item = Cell<'a>>) -> String {
    let pair = |Cell { field, native, stored, former_text }| {
        let (converted, key) = (value(Some(native), stored.clone()), quote_string(field));
        let null = format!("IF({key} IN UNNEST({row}.{UNCHANGED}), NULL, 'NULL')");
        let null = former_text.map_or(null.clone(), |text| format!("IFNULL({text}, {null})"));
        let lost = match native {
            Native::Interval | Native::Geography { .. } => format!("IF({converted} IS NULL, {stored}, NULL)"),
            Native::Vector => format!("IF({stored} IS NULL, {null}, NULL)"),
            Native::Array { .. } => format!(
                "IF({stored} IS NULL, {null}, \
                 IF(ARRAY_LENGTH({converted}) = ARRAY_LENGTH(JSON_QUERY_ARRAY({stored})), NULL, TO_JSON_STRING({stored})))"
            ),
        };
        format!(", {}, IFNULL({row}.{EXACT}[{key}], TO_JSON({lost}))", path(field))
    };
    match columns.map(pair).collect::<String>() {
        pairs if pairs.is_empty() => format!("{row}.{EXACT}"),
        pairs => format!(
            "PARSE_JSON(NULLIF(TO_JSON_STRING(JSON_STRIP_NULLS(JSON_SET(IFNULL({row}.{EXACT}, JSON '{{}}'){pairs}))), '{{}}')) AS {EXACT}"
        ),
    }
}
