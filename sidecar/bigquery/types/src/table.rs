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
    /// Those of [`EXTRAS`] that are set.
    pub extras: Map<String, Value>,
    pub expiry: Expiry,
}

/// What users may set on a table, and bq_cdc only passes on.
const EXTRAS: [&str; 3] = ["friendlyName", "resourceTags", "encryptionConfiguration"];
/// The properties of a column that restrict who reads it.
const PROTECTIONS: [&str; 4] = ["policyTags", "dataPolicies", "dataPolicyList", "dataGovernanceTagsInfo"];

/// When BigQuery deletes a table or its partitions. Only the last two fields are sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Expiry {
    /// From its creation to its deletion.
    pub table_ms: Option<i64>,
    pub partition_ms: Option<i64>,
    /// Whether there are rows to lose.
    pub has_rows: bool,
    pub clears_table: bool,
    /// It takes [`Table::partitioning`].
    pub clears_partitions: bool,
}

impl Expiry {
    pub fn is_set(&self) -> bool {
        self.table_ms.or(self.partition_ms).is_some()
    }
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

    /// A new STRING column otherwise takes the default collation of its table or its dataset.
    pub fn without_collation(mut self) -> Self {
        if self.type_name == "STRING" {
            self.other.insert("collation".into(), "".into());
        }
        self
    }

    pub fn is_collated(&self) -> bool {
        self.other.get("collation").is_some_and(|collation| !is_blank(collation))
    }

    fn protections(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.other.iter().filter(|(name, value)| PROTECTIONS.contains(&name.as_str()) && !is_blank(value))
    }

    /// Whether it has a policy tag, or something else that hides or masks it.
    pub fn is_protected(&self) -> bool {
        self.protections().next().is_some()
    }

    pub fn is_protected_like(&self, other: &Self) -> bool {
        self.protections().eq(other.protections())
    }

    pub fn policy_tag(&self) -> Option<&str> {
        self.other.get("policyTags")?["names"][0].as_str()
    }

    /// Gives it whatever protects the other.
    pub fn protect_like(&mut self, other: &Self) {
        self.other.extend(other.protections().map(|(name, value)| (name.clone(), value.clone())));
    }
}

/// BigQuery writes a 64-bit integer as a string, and may write zero for one that is not set.
pub(crate) fn number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok()).filter(|&number| number > 0)
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.values().all(is_blank),
        _ => value.is_null() || value == "",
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
        let mut body = Value::Object(self.extras.clone());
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
            if self.expiry.clears_partitions {
                body["timePartitioning"]["expirationMs"] = Value::Null;
            }
        }
        if self.expiry.clears_table {
            body["expirationTime"] = Value::Null;
        }
        body
    }

    pub fn from_json(body: &Value) -> Result<Self, serde_json::Error> {
        fn part<'de, T: Deserialize<'de> + Default>(value: &'de Value) -> Result<T, serde_json::Error> {
            Ok(Option::deserialize(value)?.unwrap_or_default())
        }
        let extra =
            |name: &str| Some((name.to_owned(), body.get(name).filter(|value| !is_blank(value))?.clone()));
        Ok(Self {
            extras: EXTRAS.into_iter().filter_map(extra).collect(),
            expiry: Expiry {
                table_ms: number(&body["expirationTime"])
                    .map(|at| at - number(&body["creationTime"]).unwrap_or(0)),
                partition_ms: number(&body["timePartitioning"]["expirationMs"]),
                has_rows: number(&body["numRows"]).is_some() || !body["streamingBuffer"].is_null(),
                ..Expiry::default()
            },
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
