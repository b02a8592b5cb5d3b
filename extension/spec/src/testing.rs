//! What the unit tests share.

use serde_json::{Map, Value as Json, json};

use crate::binding::{Change, Sighting};
use crate::change::Request;
use crate::check::Shape;
use crate::{Bound, ColumnType, Spec, Type};

pub fn intervals(text: &str) -> Option<f64> {
    let (number, unit) = text.split_once(' ')?;
    Some(number.parse::<f64>().ok()? * if unit == "hours" { 3600.0 } else { 1.0 })
}

pub fn fields(json: Json) -> Map<String, Json> {
    serde_json::from_value(json).unwrap()
}

pub fn request(json: Json) -> Request {
    Request::take(&mut fields(json), &intervals).unwrap()
}

pub fn spec(json: Json) -> Spec {
    request(json).given
}

/// A table with these columns. An empty name is a dropped one.
pub fn sighting(names: &[&str]) -> Sighting {
    let columns =
        (1..).zip(names).filter(|(_, name)| !name.is_empty()).map(|(attnum, &name)| (attnum, name.into()));
    Sighting { relation: 1, exists: true, columns: columns.collect(), ..Sighting::default() }
}

pub fn renamed(number: i32, attnum: i16, before: &str, name: &str) -> (i32, Change) {
    (number, Change::Renamed { column: (attnum, name.into()), before: before.into() })
}

pub fn shape(names: &[&str]) -> Shape {
    let columns = names.iter().map(|&name| (name.into(), vec![ColumnType::Stored(Type::String)])).collect();
    Shape { name: "t".into(), is_partitioned: false, columns }
}

pub fn bound(names: &[&str], options: Json) -> Bound {
    Bound::new(&sighting(names)).with(&spec(options), |_, _| false)
}

pub fn hidden(table: &Bound) -> Json {
    json!(table.hidden())
}
