//! Columns: their JSON form, their limits, and the changes that the API allows.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::error::{ApiError, ApiResult, integer, parse, require};
use crate::names::{self, TableId};

const MAX_COLUMNS: usize = 10_000;
const MAX_DEPTH: usize = 15;

/// Either spelling is read; the legacy one is written, as BigQuery does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Type {
    #[serde(alias = "BOOL")]
    Boolean,
    #[serde(alias = "INT64")]
    Integer,
    #[serde(alias = "FLOAT64")]
    Float,
    String,
    Bytes,
    #[serde(alias = "DECIMAL")]
    Numeric,
    #[serde(alias = "BIGDECIMAL")]
    BigNumeric,
    Date,
    Time,
    DateTime,
    Timestamp,
    Json,
    Interval,
    Range,
    Geography,
    #[serde(alias = "STRUCT")]
    Record,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Mode {
    Nullable,
    Required,
    Repeated,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub kind: Type,
    /// Absent means NULLABLE, and is returned absent.
    pub mode: Option<Mode>,
    pub fields: Vec<Field>,
    pub description: Option<String>,
    pub max_length: Option<i64>,
    pub precision: Option<i64>,
    pub scale: Option<i64>,
    pub range_element: Option<Type>,
    /// Absent in a patch, it keeps what the column has.
    pub policy_tags: Option<Vec<String>>,
    /// Absent in a new column, it is the table's. An empty one is returned absent.
    pub collation: Option<String>,
}

impl Field {
    pub fn new(name: &str, kind: Type) -> Self {
        Self {
            name: name.to_owned(),
            kind,
            mode: None,
            fields: Vec::new(),
            description: None,
            max_length: None,
            precision: None,
            scale: None,
            range_element: None,
            policy_tags: None,
            collation: None,
        }
    }

    pub fn tags(&self) -> &[String] {
        self.policy_tags.as_deref().unwrap_or_default()
    }

    /// For a reader whom its policy tag keeps out.
    pub fn denied(&self, table: &TableId) -> ApiError {
        let column = format!("{}.{}", table.dotted(), self.name);
        ApiError::denied(format!("User does not have permission to access policy tag on column {column}."))
    }

    pub fn is_collated(&self) -> bool {
        self.collation.as_ref().is_some_and(|collation| !collation.is_empty())
    }

    pub fn is(&self, mode: Mode) -> bool {
        self.mode.unwrap_or(Mode::Nullable) == mode
    }

    fn from_json(json: &Json) -> ApiResult<Self> {
        let keyword =
            |json: &Json| json.as_str().filter(|s| !s.is_empty()).map(str::to_ascii_uppercase).into();
        let number = |key: &str| match &json[key] {
            Json::Null => Ok(None),
            value => {
                integer(value).map(Some).ok_or_else(|| ApiError::invalid(format!("Invalid {key}: {value}")))
            }
        };
        if !json["defaultValueExpression"].is_null() {
            return Err(ApiError::unsupported("column defaults"));
        }
        Ok(Self {
            name: parse(&json["name"])?,
            kind: parse(&keyword(&json["type"]))?,
            mode: parse(&keyword(&json["mode"]))?,
            fields: from_json(&json["fields"])?,
            description: parse(&json["description"])?,
            max_length: number("maxLength")?,
            precision: number("precision")?,
            scale: number("scale")?,
            range_element: parse(&keyword(&json["rangeElementType"]["type"]))?,
            policy_tags: match &json["policyTags"] {
                Json::Null => None,
                tags => Some(parse::<Option<_>>(&tags["names"])?.unwrap_or_default()),
            },
            collation: parse(&json["collation"])?,
        })
    }

    fn to_json(&self) -> Json {
        let text = |number: Option<i64>| number.map(|n| n.to_string());
        let mut json = json!({
            "name": self.name,
            "type": self.kind,
            "mode": self.mode,
            "fields": (!self.fields.is_empty()).then(|| to_json(&self.fields)),
            "description": self.description,
            "maxLength": text(self.max_length),
            "precision": text(self.precision),
            "scale": text(self.scale),
            "rangeElementType": self.range_element.map(|kind| json!({"type": kind})),
            "policyTags": (!self.tags().is_empty()).then(|| json!({"names": self.tags()})),
            "collation": self.collation.as_ref().filter(|_| self.is_collated()),
        });
        if let Some(object) = json.as_object_mut() {
            object.retain(|_, value| !value.is_null());
        }
        json
    }

    fn has_valid_parameters(&self) -> bool {
        let digits = match (self.kind, self.precision, self.scale.unwrap_or(0)) {
            (_, None, _) => self.scale.is_none(),
            (Type::Numeric, Some(p), s @ 0..=9) => (s.max(1)..=s + 29).contains(&p),
            (Type::BigNumeric, Some(p), s @ 0..=38) => (s.max(1)..=s + 38).contains(&p),
            _ => false,
        };
        let range = match self.range_element {
            None => self.kind != Type::Range,
            Some(element) => {
                self.kind == Type::Range && matches!(element, Type::Date | Type::DateTime | Type::Timestamp)
            }
        };
        digits
            && range
            && self.tags().len() <= 1
            && (!self.is_collated()
                || self.kind == Type::String && self.collation.as_deref() == Some("und:ci"))
            && self.max_length.is_none_or(|n| n > 0 && matches!(self.kind, Type::String | Type::Bytes))
            && self.fields.is_empty() != (self.kind == Type::Record)
            && self.description.as_ref().is_none_or(|text| text.chars().count() <= 1024)
    }
}

pub fn from_json(fields: &Json) -> ApiResult<Vec<Field>> {
    match fields {
        Json::Null => Ok(Vec::new()),
        Json::Array(fields) => fields.iter().map(Field::from_json).collect(),
        _ => Err(ApiError::invalid("The fields of a schema must be a list")),
    }
}

pub fn to_json(fields: &[Field]) -> Json {
    fields.iter().map(Field::to_json).collect()
}

/// Finds a column the way BigQuery does, ignoring case.
pub fn position(fields: &[Field], name: &str) -> Option<usize> {
    fields.iter().position(|field| field.name == name).or_else(|| {
        let name = name.to_lowercase();
        fields.iter().position(|field| field.name.to_lowercase() == name)
    })
}

pub fn check(fields: &[Field]) -> ApiResult<()> {
    let count = check_level(fields, 0)?;
    require(count <= MAX_COLUMNS, || {
        format!("Too many total leaf fields: {count}, max allowed: {MAX_COLUMNS}")
    })
}

fn check_level(fields: &[Field], depth: usize) -> ApiResult<usize> {
    let mut seen = HashSet::new();
    let mut count = fields.len();
    for field in fields {
        let name = &field.name;
        require(depth <= MAX_DEPTH, || format!("Field {name} is nested more than {MAX_DEPTH} levels deep"))?;
        names::check_column(name)?;
        require(seen.insert(name.to_lowercase()), || format!("Field {name} already exists in schema"))?;
        require(field.has_valid_parameters(), || {
            format!("Field {name} has invalid parameters for its type")
        })?;
        count += check_level(&field.fields, depth + 1)?;
    }
    Ok(count)
}

/// The schema after a patch. Old columns keep their places, which is what lets stored rows be positional.
pub fn evolve(old: &[Field], new: &[Field]) -> ApiResult<Vec<Field>> {
    let mismatch = |field: &Field, what: &str| {
        ApiError::invalid(format!("Provided Schema does not match Table. Field {} {what}", field.name))
    };
    let shape = |f: &Field| (f.kind, f.range_element, f.max_length, f.precision, f.scale.unwrap_or(0));
    let mut result = Vec::new();
    for before in old {
        let after =
            &new[position(new, &before.name).ok_or_else(|| mismatch(before, "is missing in new schema"))?];
        if shape(before) != shape(after) {
            return Err(mismatch(before, "has changed type"));
        }
        let relaxed = before.is(Mode::Required) && after.is(Mode::Nullable);
        if !relaxed && !after.is(before.mode.unwrap_or(Mode::Nullable)) {
            return Err(mismatch(before, "has changed mode"));
        }
        let fields = evolve(&before.fields, &after.fields)?;
        if after.collation.is_some() && after.is_collated() != before.is_collated() {
            return Err(mismatch(before, "has changed collation"));
        }
        let (name, collation) = (before.name.clone(), before.collation.clone());
        let policy_tags = after.policy_tags.clone().or_else(|| before.policy_tags.clone());
        result.push(Field { name, fields, policy_tags, collation, ..after.clone() });
    }
    for added in new.iter().filter(|field| position(old, &field.name).is_none()) {
        if added.is(Mode::Required) {
            return Err(mismatch(added, "cannot be added as REQUIRED"));
        }
        result.push(added.clone());
    }
    Ok(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn column(name: &str, kind: Type, mode: Mode) -> Field {
        Field { mode: Some(mode), ..Field::new(name, kind) }
    }

    #[test]
    fn a_patch_may_only_add_and_relax() {
        let old = [column("a", Type::Integer, Mode::Required)];
        let relaxed = [column("a", Type::Integer, Mode::Nullable)];
        let added = column("b", Type::String, Mode::Repeated);
        assert_eq!(evolve(&old, &[added.clone(), relaxed[0].clone()]).unwrap(), [relaxed[0].clone(), added]);
        assert!(evolve(&relaxed, &old).is_err());
        assert!(evolve(&old, &[]).is_err());
        assert!(evolve(&old, &[column("a", Type::Numeric, Mode::Required)]).is_err());
        assert!(evolve(&old, &[old[0].clone(), column("b", Type::Date, Mode::Required)]).is_err());
    }

    #[test]
    fn limits_hold() {
        let decimal =
            |kind, p, s| check(&[Field { precision: Some(p), scale: Some(s), ..Field::new("n", kind) }]);
        assert!(decimal(Type::Numeric, 38, 9).is_ok() && decimal(Type::BigNumeric, 76, 38).is_ok());
        assert!(decimal(Type::Numeric, 30, 0).is_err() && decimal(Type::Numeric, 12, 10).is_err());
        assert!(check(&[Field::new("a", Type::Date), Field::new("A", Type::Date)]).is_err());
        let wide: Vec<_> = (0..=MAX_COLUMNS).map(|i| Field::new(&format!("c{i}"), Type::Date)).collect();
        assert!(check(&wide).is_err() && check(&wide[1..]).is_ok());
    }
}
