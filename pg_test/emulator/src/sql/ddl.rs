//! Applies a statement, other than a query, that the analyzer has accepted.

use prost::Message;
use serde_json::{Value as Json, json};

use crate::error::{ApiError, ApiResult, parse};
use crate::names::TableId;
use crate::store::Edit;
use crate::value::{Cells, Value, render};
use crate::{Emulator, schema, wire};

/// `verdict` describes the statement, and `values` is one row with the value of each of its options.
pub fn apply(emulator: &Emulator, kind: &str, id: &TableId, verdict: &Json, values: &[u8]) -> ApiResult<()> {
    let options = Options::new(verdict, values)?;
    let (now, conditional) = (emulator.clock.now(), verdict["conditional"] == true);
    let mut catalog = emulator.catalog.lock();
    let existing = catalog.table(id);
    if kind == "CREATE_VIEW" {
        let body = options.view(verdict)?;
        return match existing {
            Ok(_) if conditional => Ok(()),
            Ok(_) if verdict["replace"] == true => {
                catalog.edit_table(id, &Edit { body: &body, replace: true, if_match: None }, now).map(drop)
            }
            _ => catalog.insert_table(id, &body, now).map(drop),
        };
    }
    if existing.is_err() && conditional {
        return Ok(());
    }
    let table = existing?;
    let definition = table.definition();
    if definition.view.is_some() != (kind == "DROP_VIEW") {
        let actual = if definition.view.is_some() { "a view" } else { "a table" };
        return Err(ApiError::invalid_query(format!("{id} is {actual}, which {kind} does not apply to")));
    }
    match kind {
        "DROP_TABLE" | "DROP_VIEW" => catalog.delete_table(id).map(drop),
        "ALTER_TABLE" => {
            let mut fields = definition.fields.clone();
            fields.extend(schema::from_json(&verdict["fields"])?);
            let mut body = options.resource;
            body["schema"] = json!({"fields": schema::to_json(&fields)});
            catalog.edit_table(id, &Edit { body: &body, replace: false, if_match: None }, now)?;
            if let Some(interval) = options.max_staleness {
                *table.max_staleness.lock() = interval;
            }
            Ok(())
        }
        _ => {
            drop(catalog);
            if kind != "INSERT" && table.read()?.had_cdc {
                let message =
                    format!("{kind} is not supported on table {id}, because it has had UPSERT streams");
                return Err(ApiError::invalid_query(message));
            }
            Err(ApiError::unsupported(format!("running {kind}, although the statement is valid")))
        }
    }
}

struct Options {
    /// The options that are fields of the table resource.
    resource: Json,
    /// `Some(None)` removes it.
    max_staleness: Option<Option<String>>,
}

impl Options {
    /// The analyzer takes any option of any type, so both are checked here.
    fn new(verdict: &Json, values: &[u8]) -> ApiResult<Self> {
        let names = parse::<Option<Vec<String>>>(&verdict["options"])?.unwrap_or_default();
        let values =
            Cells::decode(wire::items(values).next().unwrap_or_default()).map_err(ApiError::internal)?;
        let mut options = Self { resource: json!({}), max_staleness: None };
        for (name, cell) in names.iter().zip(values.cells) {
            let text = cell.value.as_ref().map(|value| render::text(value, true));
            match (name.to_lowercase().as_str(), cell.value) {
                ("description", None | Some(Value::String(_))) => {
                    options.resource["description"] = json!(text)
                }
                ("max_staleness", None | Some(Value::Interval(_))) => options.max_staleness = Some(text),
                ("description" | "max_staleness", _) => {
                    return Err(ApiError::invalid_query(format!(
                        "Option {name} has a value of the wrong type"
                    )));
                }
                _ => return Err(ApiError::unsupported(format!("the option {name}"))),
            }
        }
        Ok(options)
    }

    fn view(self, verdict: &Json) -> ApiResult<Json> {
        if self.max_staleness.is_some() {
            return Err(ApiError::invalid_query("A view has no option max_staleness"));
        }
        super::check_view_length(parse(&verdict["query"])?)?;
        let mut body = self.resource;
        body["view"] = json!({"query": verdict["query"], "useLegacySql": false});
        body["schema"] = json!({"fields": verdict["fields"]});
        Ok(body)
    }
}
