//! A table function, which is the only kind of routine here.

use serde_json::{Value as Json, json};

use crate::control::Micros;
use crate::error::{ApiError, ApiResult, parse, require};
use crate::names::{self, TableId};
use crate::schema::{self, Field, Type};

const MAX_COLUMNS: usize = 1024;

pub struct Routine {
    pub arguments: Vec<Field>,
    pub body: String,
    pub description: Option<String>,
    pub created: Micros,
    pub modified: Micros,
}

impl Routine {
    pub fn from_json(json: &Json, now: Micros) -> ApiResult<Self> {
        if json["routineType"] != "TABLE_VALUED_FUNCTION"
            || json["language"].as_str().is_some_and(|language| language != "SQL")
            || !json["returnTableType"].is_null()
        {
            return Err(ApiError::unsupported(
                "routines other than SQL table functions with an inferred result",
            ));
        }
        let arguments = parse::<Option<Vec<Json>>>(&json["arguments"])?.unwrap_or_default();
        let field =
            |argument: &Json| json!({"name": argument["name"], "type": argument["dataType"]["typeKind"]});
        let arguments = schema::from_json(&arguments.iter().map(field).collect())?;
        require(arguments.iter().all(|argument| names::is_identifier(&argument.name)), || {
            "The name of an argument must be an identifier".into()
        })?;
        let (body, description) = (parse(&json["definitionBody"])?, parse(&json["description"])?);
        Ok(Self { arguments, body, description, created: now, modified: now })
    }

    pub fn check_width(columns: usize) -> ApiResult<()> {
        require(columns <= MAX_COLUMNS, || {
            format!("A table function can return {MAX_COLUMNS} columns at most")
        })
    }

    pub fn etag(&self) -> String {
        format!("{:x}", self.modified)
    }

    pub fn to_json(&self, id: &TableId) -> Json {
        let argument = |field: &Field| {
            let kind = match field.kind {
                Type::Boolean => json!("BOOL"),
                Type::Integer => json!("INT64"),
                Type::Float => json!("FLOAT64"),
                other => json!(other),
            };
            json!({"name": field.name, "dataType": {"typeKind": kind}})
        };
        let mut json = json!({
            "etag": self.etag(),
            "routineReference": {"projectId": id.project, "datasetId": id.dataset, "routineId": id.table},
            "routineType": "TABLE_VALUED_FUNCTION",
            "language": "SQL",
            "arguments": self.arguments.iter().map(argument).collect::<Json>(),
            "definitionBody": self.body,
            "creationTime": (self.created / 1000).to_string(),
            "lastModifiedTime": (self.modified / 1000).to_string(),
        });
        if let Some(description) = &self.description {
            json["description"] = json!(description);
        }
        json
    }
}
