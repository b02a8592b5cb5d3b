//! The part of `bq_cdc.plan` that foresees what the sidecar will make of each column.

use bq_cdc_protocol::naming;
use bq_cdc_protocol::schema::{Column, Element, Kind};
use bq_cdc_protocol::types::Type;
use serde::Serialize;

#[derive(Serialize)]
pub struct Planned {
    attnum: i16,
    bq_name: String,
    bq_type: Type,
    may_flag: Vec<&'static str>,
}

/// `utf8` is whether the server guarantees that text is UTF-8.
pub fn columns(columns: &[Column], utf8: bool) -> Vec<Planned> {
    let mut planned: Vec<Planned> = Vec::new();
    for &Column { attnum, ref name, kind, bq_type, .. } in naming::in_naming_order(columns) {
        let bq_name = naming::free_name(name, planned.iter().map(|other| &other.bq_name));
        let mut may_flag = reasons(kind, bq_type);
        if !utf8 && matches!(kind, Kind::Text | Kind::Json | Kind::Array { .. } | Kind::Other { .. }) {
            may_flag.push("invalid_utf8");
        }
        planned.push(Planned { attnum, bq_name, bq_type, may_flag });
    }
    planned
}

/// Why a value of this kind may not arrive as it is.
fn reasons(kind: Kind, bq_type: Type) -> Vec<&'static str> {
    const JSON: [&str; 3] = ["too_precise", "duplicate_key", "too_deep"];
    match kind {
        Kind::Int8 if bq_type == Type::Float64 => vec!["too_precise"],
        Kind::Money { scale } => narrowing(19 - i32::from(scale), scale.into(), bq_type),
        Kind::Numeric { bounds: Some((precision, scale)) } => {
            [vec!["not_a_number"], narrowing(precision - scale, scale, bq_type)].concat()
        }
        Kind::Numeric { bounds: None } => vec!["not_a_number", "infinite", "out_of_range", "too_precise"],
        Kind::Date | Kind::Timestamp | Kind::Timestamptz => vec!["infinite", "out_of_range"],
        Kind::Time => vec!["out_of_range"],
        Kind::Json => JSON.into(),
        Kind::Array { element: Element::Json, .. } => {
            [&["array_bounds", "json_null_element"][..], &JSON].concat()
        }
        Kind::Array { .. } => vec!["array_bounds"],
        _ => Vec::new(),
    }
}

/// For a decimal with this many digits before and after its point.
fn narrowing(whole: i32, fraction: i32, bq_type: Type) -> Vec<&'static str> {
    let (is_too_large, is_too_precise) = match bq_type {
        Type::Int64 => (whole > 18, fraction > 0),
        Type::Numeric => (whole > 29, fraction > 9),
        Type::BigNumeric => (whole > 38, fraction > 38),
        _ => (whole > 308, whole + fraction > 15),
    };
    is_too_large
        .then_some("out_of_range")
        .into_iter()
        .chain(is_too_precise.then_some("too_precise"))
        .collect()
}
