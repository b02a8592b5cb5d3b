//! The `OPTIONS` of a DDL statement. The analyzer takes any option of any type, so both are checked here.

use prost::Message;
use serde_json::{Value as Json, json};

use crate::error::{ApiError, ApiResult, parse};
use crate::value::{Cell, Cells, Value, time};

pub struct Options {
    /// The options that are fields of the table resource.
    pub resource: Json,
    /// An encoded interval. `Some(None)` removes it.
    pub max_staleness: Option<Option<Vec<u8>>>,
}

impl Options {
    /// `row` has a filler, which is there for when no option is, and then the value of each name.
    pub fn new(names: &Json, row: &[u8]) -> ApiResult<Self> {
        let values = Cells::decode(row).map_err(ApiError::internal)?.cells.into_iter().skip(1);
        let mut options = Self { resource: json!({}), max_staleness: None };
        for (name, cell) in parse::<Vec<&str>>(names)?.into_iter().zip(values) {
            let wrong = || ApiError::invalid_query(format!("Option {name} has a value of the wrong type"));
            match (name.to_lowercase().as_str(), cell.value) {
                (key @ ("description" | "labels"), None) => options.resource[key] = Json::Null,
                ("description", Some(Value::String(text))) => options.resource["description"] = json!(text),
                ("labels", Some(Value::Array(pairs))) => {
                    options.resource["labels"] =
                        pairs.cells.iter().map(label).collect::<Option<Json>>().ok_or_else(wrong)?;
                }
                ("max_staleness", None) => options.max_staleness = Some(None),
                ("max_staleness", Some(Value::Interval(bytes))) => {
                    if time::interval_micros(&bytes) < 0 {
                        return Err(ApiError::invalid_query("max_staleness cannot be negative"));
                    }
                    options.max_staleness = Some(Some(bytes));
                }
                ("description" | "labels" | "max_staleness", _) => return Err(wrong()),
                _ => return Err(ApiError::unsupported(format!("the option {name}"))),
            }
        }
        Ok(options)
    }

    /// For the objects that are not tables.
    pub fn without_staleness(self) -> ApiResult<Json> {
        if self.max_staleness.is_some() {
            return Err(ApiError::invalid_query("Only a table has the option max_staleness"));
        }
        Ok(self.resource)
    }
}

fn label(pair: &Cell) -> Option<(&str, &str)> {
    let Some(Value::Record(pair)) = &pair.value else { return None };
    match &pair.cells[..] {
        [Cell { value: Some(Value::String(key)) }, Cell { value: Some(Value::String(value)) }] => {
            Some((key, value))
        }
        _ => None,
    }
}
