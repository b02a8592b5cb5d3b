//! The part of a table that a client sets, checked against BigQuery's rules.

use std::collections::BTreeMap;

use chrono::{DateTime, Datelike, NaiveDate};
use prost::Message;
use serde_json::{Map, Value as Json, json};

use crate::error::{ApiError, ApiResult, integer, parse, require};
use crate::schema::{self, Field, Mode, Type};
use crate::value::{Cell, Value, time};
use crate::{names, wire};

/// `maxStaleness` is missing on purpose: the service accepts it and drops it.
const KEPT: [&str; 11] = [
    "schema",
    "view",
    "labels",
    "description",
    "friendlyName",
    "tableConstraints",
    "clustering",
    "timePartitioning",
    "rangePartitioning",
    "expirationTime",
    "defaultCollation",
];

const OUT_OF_RANGE: i64 = i64::MIN;
pub const MAX_PARTITIONS: usize = 10_000;

const KEY_TYPES: [Type; 9] = [
    Type::BigNumeric,
    Type::Boolean,
    Type::Bytes,
    Type::Date,
    Type::DateTime,
    Type::Integer,
    Type::Numeric,
    Type::String,
    Type::Timestamp,
];

const CLUSTERING_TYPES: [Type; 10] = [
    Type::BigNumeric,
    Type::Boolean,
    Type::Date,
    Type::DateTime,
    Type::Geography,
    Type::Integer,
    Type::Numeric,
    Type::Range,
    Type::String,
    Type::Timestamp,
];

#[derive(Debug)]
pub struct Definition {
    pub resource: Map<String, Json>,
    pub fields: Vec<Field>,
    pub key: Vec<usize>,
    /// The column of a table that is partitioned by a time column.
    pub partition_column: Option<usize>,
    pub view: Option<String>,
}

impl Definition {
    /// Checks a whole table resource, as a new table or as the successor of `old`.
    pub fn new(json: &Json, old: Option<&Definition>) -> ApiResult<Self> {
        for key in ["materializedView", "externalDataConfiguration", "requirePartitionFilter"] {
            if !matches!(json[key], Json::Null | Json::Bool(false)) {
                return Err(ApiError::unsupported(key));
            }
        }
        check_labels(json)?;
        let view: Option<String> = parse(&json["view"]["query"])?;
        let mut fields = schema::from_json(&json["schema"]["fields"])?;
        schema::check(&fields)?;
        if let Some(old) = old {
            require(old.view.is_some() == view.is_some(), || {
                "Cannot change a table into a view, or back".into()
            })?;
            if view.is_none() {
                fields = schema::evolve(&old.fields, &fields)?;
            }
        }
        let added = fields.iter_mut().skip(old.map_or(0, |old| old.fields.len()));
        for field in added.filter(|field| field.kind == Type::String && field.collation.is_none()) {
            field.collation = parse(&json["defaultCollation"])?;
        }
        require(view.is_none() || fields.iter().all(|field| field.tags().is_empty()), || {
            "A view cannot have policy tags".into()
        })?;

        let key = &json["tableConstraints"]["primaryKey"]["columns"];
        let key = columns(&fields, key, "the primary key", 16, &KEY_TYPES)?;
        let clustering = columns(&fields, &json["clustering"]["fields"], "clustering", 4, &CLUSTERING_TYPES)?;
        require(clustering.iter().all(|&column| !fields[column].is_collated()), || {
            "A field with a collation is not supported for clustering".into()
        })?;
        let partition_column = check_partitioning(&fields, json)?;
        let kept = KEPT.iter().filter(|key| !json[key].is_null());
        let mut resource: Map<_, _> = kept.map(|key| (key.to_string(), json[key].clone())).collect();
        resource.insert("schema".into(), json!({"fields": schema::to_json(&fields)}));
        if let Some(Json::Object(partitioning)) = resource.get_mut("timePartitioning") {
            partitioning.retain(|_, value| !value.is_null());
        }
        let new = Self { resource, fields, key, partition_column, view };

        let is_plain = new.key.is_empty() && clustering.is_empty() && !new.is_partitioned();
        require(new.view.is_none() || is_plain, || {
            "A view cannot have a key, clustering or partitioning".into()
        })?;
        if let Some(old) = old {
            require(old.partitioning() == new.partitioning(), || {
                "Cannot change the partitioning of a table".into()
            })?;
        }
        Ok(new)
    }

    fn partitioning(&self) -> [Option<&Json>; 3] {
        let time = |key| self.resource.get("timePartitioning").and_then(|time| time.get(key));
        [time("type"), time("field"), self.resource.get("rangePartitioning")]
    }

    /// Whether one table may replace the other.
    pub fn has_layout_of(&self, other: &Self) -> bool {
        self.view.is_some() == other.view.is_some()
            && self.partitioning() == other.partitioning()
            && self.resource.get("clustering") == other.resource.get("clustering")
    }

    /// The partition of an encoded row. NULL has one, and the values out of range share another.
    pub fn partition_of(&self, row: &[u8]) -> Option<i64> {
        let [_, _, range] = self.partitioning();
        let by_range = || schema::position(&self.fields, range?["field"].as_str()?);
        let value =
            Cell::decode(wire::items(row).nth(self.partition_column.or_else(by_range)?)?).ok()?.value?;
        if let Value::Integer(number) = value {
            let [start, end, interval] =
                ["start", "end", "interval"].map(|key| integer(&range?["range"][key]));
            let partition = (number.abs_diff(start?) / interval?.unsigned_abs()) as i64;
            return Some(if (start?..end?).contains(&number) { partition } else { OUT_OF_RANGE });
        }
        self.partition_at(time::instant(&value)?)
    }

    /// The partition of a time. Later ones have higher numbers.
    pub fn partition_at(&self, micros: i64) -> Option<i64> {
        let ([unit, ..], at) = (self.partitioning(), DateTime::from_timestamp_micros(micros)?);
        Some(match unit?.as_str()? {
            _ if !(1960..2160).contains(&at.year()) => OUT_OF_RANGE,
            "HOUR" => micros.div_euclid(time::DAY / 24),
            "DAY" => micros.div_euclid(time::DAY),
            "MONTH" => i64::from(at.year()) * 12 + i64::from(at.month()),
            _ => at.year().into(),
        })
    }

    /// The first and the last microsecond of each stretch of time that a partition has.
    pub fn spans(&self, partition: i64) -> Vec<(i64, i64)> {
        let month = |months: i64| {
            let first =
                NaiveDate::from_ymd_opt(months.div_euclid(12) as i32, months.rem_euclid(12) as u32 + 1, 1);
            first.unwrap_or_default().and_time(Default::default()).and_utc().timestamp_micros()
        };
        if partition == OUT_OF_RANGE {
            return vec![(month(12), month(1960 * 12) - 1), (month(2160 * 12), month(10_000 * 12) - 1)];
        }
        let start = |partition: i64| match self.partitioning()[0].and_then(Json::as_str) {
            Some("HOUR") => partition * (time::DAY / 24),
            Some("DAY") => partition * time::DAY,
            Some("MONTH") => month(partition - 1),
            _ => month(partition * 12),
        };
        vec![(start(partition), start(partition + 1) - 1)]
    }

    /// In milliseconds.
    pub fn partition_lifetime(&self) -> Option<i64> {
        integer(self.resource.get("timePartitioning")?.get("expirationMs")?)
    }

    /// In milliseconds since 1970.
    pub fn expires_ms(&self) -> Option<i64> {
        integer(self.resource.get("expirationTime")?)
    }

    pub fn is_partitioned(&self) -> bool {
        self.partitioning().iter().any(Option::is_some)
    }
}

pub fn check_labels(resource: &Json) -> ApiResult<()> {
    let labels = parse::<Option<BTreeMap<&str, &str>>>(&resource["labels"])?.unwrap_or_default();
    require(labels.len() <= 64, || "A resource can have at most 64 labels".into())?;
    labels.iter().try_for_each(|(key, value)| names::check_label(key, value))
}

fn columns(fields: &[Field], names: &Json, role: &str, most: usize, types: &[Type]) -> ApiResult<Vec<usize>> {
    let Some(names) = parse::<Option<Vec<&str>>>(names)? else { return Ok(Vec::new()) };
    require((1..=most).contains(&names.len()), || {
        format!("{} fields given for {role}; 1 to {most} are allowed", names.len())
    })?;
    let mut found = Vec::new();
    for name in names {
        let column = schema::position(fields, name).ok_or_else(|| {
            ApiError::invalid(format!("The field {name} specified for {role} is not in the schema"))
        })?;
        let field = &fields[column];
        require(types.contains(&field.kind) && !field.is(Mode::Repeated), || {
            format!("Field {name} has a type or mode that is not supported for {role}")
        })?;
        require(!found.contains(&column), || format!("Field {name} is given twice for {role}"))?;
        found.push(column);
    }
    Ok(found)
}

fn check_partitioning(fields: &[Field], json: &Json) -> ApiResult<Option<usize>> {
    let (time, range) = (&json["timePartitioning"], &json["rangePartitioning"]);
    if !range.is_null() {
        require(time.is_null(), || "A table can be partitioned in one way only".into())?;
        columns(fields, &json!([range["field"]]), "range partitioning", 1, &[Type::Integer])?;
        let bounds = ["start", "end", "interval"].map(|key| integer(&range["range"][key]));
        let valid = matches!(bounds, [Some(start), Some(end), Some(1..)] if start < end);
        require(valid, || "Range partitioning needs a start, a later end and a positive interval".into())?;
    }
    if time.is_null() {
        return Ok(None);
    }
    let types: &[Type] = match time["type"].as_str() {
        Some("HOUR") => &[Type::Timestamp, Type::DateTime],
        Some("DAY" | "MONTH" | "YEAR") => &[Type::Timestamp, Type::DateTime, Type::Date],
        _ => return Err(ApiError::invalid("The type of time partitioning must be HOUR, DAY, MONTH or YEAR")),
    };
    require(time["expirationMs"].is_null() || integer(&time["expirationMs"]) > Some(0), || {
        "The expiration of partitions must be positive".into()
    })?;
    if time["field"].is_null() {
        return Ok(None);
    }
    Ok(columns(fields, &json!([time["field"]]), "time partitioning", 1, types)?.pop())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(kind: &str, key: &str, value: Json) -> ApiResult<Definition> {
        Definition::new(&json!({"schema": {"fields": [{"name": "a", "type": kind}]}, key: value}), None)
    }

    #[test]
    fn keys_clustering_and_partitions_take_only_their_types() {
        let key = |kind| table(kind, "tableConstraints", json!({"primaryKey": {"columns": ["A"]}})).is_ok();
        assert_eq!(["BYTES", "INT64", "FLOAT64", "TIME", "JSON"].map(key), [true, true, false, false, false]);
        let cluster = |kind| table(kind, "clustering", json!({"fields": ["a"]})).is_ok();
        assert_eq!(["STRING", "BYTES"].map(cluster), [true, false]);
        let hourly = |kind| table(kind, "timePartitioning", json!({"type": "HOUR", "field": "a"})).is_ok();
        assert_eq!(["TIMESTAMP", "DATE"].map(hourly), [true, false]);
    }

    #[test]
    fn max_staleness_is_accepted_and_dropped() {
        let definition = table("INT64", "maxStaleness", json!("0-0 0 0:10:0")).unwrap();
        assert!(!definition.resource.contains_key("maxStaleness"));
    }
}
