//! Table functions and their JSON form.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::table::TableRef;

/// A table function in GoogleSQL. A routine has no labels.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Routine {
    pub etag: Option<String>,
    pub description: String,
    /// Names and types. They are not read back.
    #[serde(skip)]
    pub parameters: Vec<(&'static str, &'static str)>,
    pub definition_body: String,
}

impl Routine {
    pub fn to_json(&self, name: &TableRef) -> Value {
        let argument =
            |&(name, kind): &(&str, &str)| json!({ "name": name, "dataType": { "typeKind": kind } });
        json!({
            "routineReference": { "projectId": name.project, "datasetId": name.dataset, "routineId": name.table },
            "routineType": "TABLE_VALUED_FUNCTION",
            "language": "SQL",
            "arguments": self.parameters.iter().map(argument).collect::<Vec<_>>(),
            "definitionBody": self.definition_body,
            "description": self.description,
        })
    }
}
