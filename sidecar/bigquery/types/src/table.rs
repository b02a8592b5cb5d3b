//! Tables and their JSON form.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use crate::sql::quote_identifier;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableRef {
    pub project: String,
    pub dataset: String,
    pub table: String,
}

impl TableRef {
    /// The name of the write stream that every table has.
    pub fn default_stream(&self) -> String {
        format!("{}/streams/_default", self.resource_name())
    }

    /// The table's name in GoogleSQL.
    pub fn quoted(&self) -> String {
        [&self.project, &self.dataset, &self.table].map(|part| quote_identifier(part)).join(".")
    }

    /// The table's name in the Storage Write API.
    pub fn resource_name(&self) -> String {
        format!("projects/{}/datasets/{}/tables/{}", self.project, self.dataset, self.table)
    }
}

impl fmt::Display for TableRef {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}.{}", self.project, self.dataset, self.table)
    }
}

/// A table or a view. Empty parts are not sent, so a patch leaves them as they are.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    pub etag: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub description: Option<String>,
    /// Not sent for a view, whose columns follow from its query.
    pub fields: Vec<Field>,
    pub primary_key: Vec<String>,
    pub clustering: Vec<String>,
    pub partitioning: Option<Partitioning>,
    /// A query in GoogleSQL.
    pub view: Option<String>,
}

/// By the time in a column.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partitioning {
    /// Empty for the time of ingestion.
    #[serde(rename = "field", default)]
    pub column: String,
    /// `HOUR`, `DAY`, `MONTH` or `YEAR`.
    #[serde(rename = "type")]
    pub unit: String,
}

impl Partitioning {
    pub fn new(column: &str, unit: &str) -> Self {
        Self { column: column.into(), unit: unit.into() }
    }
}

/// A column.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    /// As GoogleSQL spells it: `INT64`, `FLOAT64`, `BOOL`, `STRUCT`.
    #[serde(rename = "type", deserialize_with = "read_type")]
    pub type_name: String,
    #[serde(default, deserialize_with = "read_mode")]
    pub mode: Mode,
    /// A patch replaces the whole schema, so descriptions, policy tags and the like must go back.
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Mode {
    #[default]
    Nullable,
    Required,
    Repeated,
}

impl Field {
    pub fn new(name: &str, type_name: &str, mode: Mode) -> Self {
        Self { name: name.to_owned(), type_name: sql_type(type_name), mode, other: Map::new() }
    }

    pub fn description(&self) -> Option<&str> {
        self.other.get("description")?.as_str()
    }

    pub fn set_description(&mut self, description: &str) {
        self.other.insert("description".into(), description.into());
    }
}

fn sql_type(name: &str) -> String {
    match name.to_ascii_uppercase().as_str() {
        "INTEGER" => "INT64",
        "FLOAT" => "FLOAT64",
        "BOOLEAN" => "BOOL",
        "RECORD" => "STRUCT",
        other => other,
    }
    .to_owned()
}

fn read_type<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    Ok(sql_type(&String::deserialize(input)?))
}

fn read_mode<'de, D: Deserializer<'de>>(input: D) -> Result<Mode, D::Error> {
    match Option::<String>::deserialize(input)?.unwrap_or_default().to_ascii_uppercase().as_str() {
        "" | "NULLABLE" => Ok(Mode::Nullable),
        "REQUIRED" => Ok(Mode::Required),
        "REPEATED" => Ok(Mode::Repeated),
        other => Err(serde::de::Error::custom(format!("unknown column mode {other:?}"))),
    }
}

impl Table {
    pub fn to_json(&self) -> Value {
        let mut body = json!({});
        if !self.labels.is_empty() {
            body["labels"] = json!(self.labels);
        }
        if let Some(description) = &self.description {
            body["description"] = json!(description);
        }
        if let Some(query) = &self.view {
            body["view"] = json!({ "query": query, "useLegacySql": false });
        } else if !self.fields.is_empty() {
            body["schema"] = json!({ "fields": self.fields });
        }
        if !self.primary_key.is_empty() {
            body["tableConstraints"] = json!({ "primaryKey": { "columns": self.primary_key } });
        }
        if !self.clustering.is_empty() {
            body["clustering"] = json!({ "fields": self.clustering });
        }
        if let Some(partitioning) = &self.partitioning {
            body["timePartitioning"] = json!(partitioning);
        }
        body
    }

    pub fn from_json(body: &Value) -> Result<Self, serde_json::Error> {
        fn part<'de, T: Deserialize<'de> + Default>(value: &'de Value) -> Result<T, serde_json::Error> {
            Ok(Option::deserialize(value)?.unwrap_or_default())
        }
        Ok(Self {
            etag: part(&body["etag"])?,
            labels: part(&body["labels"])?,
            description: part(&body["description"])?,
            fields: part(&body["schema"]["fields"])?,
            primary_key: part(&body["tableConstraints"]["primaryKey"]["columns"])?,
            clustering: part(&body["clustering"]["fields"])?,
            partitioning: part(&body["timePartitioning"])?,
            view: part(&body["view"]["query"])?,
        })
    }
}
