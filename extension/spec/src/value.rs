//! The kinds of value that options have: how users write each, and which columns it names.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::pattern::Patterns;
use crate::{Capture, ColumnType, Deletes, Error, Granularity, Treatment, Types, WriteMode};

/// Reads an interval as Postgres does, in seconds. `None` if it is not one.
pub type Intervals<'a> = &'a dyn Fn(&str) -> Option<f64>;

/// A value in the JSON of a call's arguments, or of a document.
pub trait Value: Sized {
    const SQL_TYPE: &str;
    fn read(option: &str, json: &Json, intervals: Intervals) -> Result<Self, Error>;
    fn write(&self) -> Json;
}

/// Gives a value other references to its columns. A column that has none is left out.
pub trait MapColumns<C, D> {
    type Mapped;
    fn map_columns(&self, map: &mut impl FnMut(&C) -> Option<D>) -> Option<Self::Mapped>;
}

macro_rules! without_columns {
    ($($kind:ty),*) => {$(
        impl<C, D> MapColumns<C, D> for $kind {
            type Mapped = Self;
            fn map_columns(&self, _: &mut impl FnMut(&C) -> Option<D>) -> Option<Self> {
                Some(self.clone())
            }
        }
    )*};
}
without_columns!(String, bool, Interval, WriteMode, Capture, Patterns, Types, Deletes);

pub fn text<'a>(option: &str, json: &'a Json) -> Result<&'a str, Error> {
    let hint = || format!("Put the value of {option} in quotes.");
    json.as_str().ok_or_else(|| Error::invalid(option, "It must be a string.", hint()))
}

impl Value for String {
    const SQL_TYPE: &str = "text";
    fn read(option: &str, json: &Json, _: Intervals) -> Result<Self, Error> {
        Ok(text(option, json)?.trim().into())
    }
    fn write(&self) -> Json {
        json!(self)
    }
}

impl Value for bool {
    const SQL_TYPE: &str = "boolean";
    fn read(option: &str, json: &Json, _: Intervals) -> Result<Self, Error> {
        json.as_bool()
            .ok_or_else(|| Error::invalid(option, "It must be true or false.", "Write it without quotes."))
    }
    fn write(&self) -> Json {
        json!(self)
    }
}

macro_rules! keyword_values {
    ($($kind:ty),*) => {$(
        impl Value for $kind {
            const SQL_TYPE: &str = "text";
            fn read(option: &str, json: &Json, _: Intervals) -> Result<Self, Error> {
                Self::parse(option, text(option, json)?)
            }
            fn write(&self) -> Json {
                json!(self)
            }
        }
    )*};
}
keyword_values!(WriteMode, Capture, Types, Deletes);

/// In seconds, which are whole once the options have been checked.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Interval(pub f64);

impl Interval {
    pub fn whole_seconds(self) -> u64 {
        self.0.ceil() as u64
    }
}

impl std::fmt::Display for Interval {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let units = [(86_400.0, "day", "days"), (3600.0, "hour", "hours"), (60.0, "min", "min")];
        match units.into_iter().find(|(length, ..)| self.0 != 0.0 && self.0 % length == 0.0) {
            Some((length, one, _)) if self.0 == length => write!(out, "1 {one}"),
            Some((length, _, many)) => write!(out, "{} {many}", self.0 / length),
            None => write!(out, "{} s", self.0),
        }
    }
}

impl Value for Interval {
    const SQL_TYPE: &str = "interval";
    fn read(option: &str, json: &Json, intervals: Intervals) -> Result<Self, Error> {
        let seconds = json.as_str().and_then(intervals).filter(|seconds| seconds.is_finite());
        let hint = || format!("For example: {option} => '15 min'");
        seconds
            .map(Self)
            .ok_or_else(|| Error::invalid(option, "It must be a finite interval, in a string.", hint()))
    }
    fn write(&self) -> Json {
        json!(self.to_string())
    }
}

/// One column.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column<C>(pub C);

impl Value for Column<String> {
    const SQL_TYPE: &str = "text";
    fn read(option: &str, json: &Json, _: Intervals) -> Result<Self, Error> {
        Ok(Self(text(option, json)?.into()))
    }
    fn write(&self) -> Json {
        json!(self.0)
    }
}

impl<C, D> MapColumns<C, D> for Column<C> {
    type Mapped = Column<D>;
    fn map_columns(&self, map: &mut impl FnMut(&C) -> Option<D>) -> Option<Column<D>> {
        map(&self.0).map(Column)
    }
}

impl Value for Vec<String> {
    const SQL_TYPE: &str = "text[]";
    fn read(option: &str, json: &Json, _: Intervals) -> Result<Self, Error> {
        Self::deserialize(json).map_err(|_| {
            let detail = "It must be a list of names, in one dimension and without NULL.";
            Error::invalid(
                option,
                detail,
                format!(r#"For example: {option} => '{{a, b}}', or in JSON ["a", "b"]"#),
            )
        })
    }
    fn write(&self) -> Json {
        json!(self)
    }
}

impl<C, D> MapColumns<C, D> for Vec<C> {
    type Mapped = Vec<D>;
    fn map_columns(&self, map: &mut impl FnMut(&C) -> Option<D>) -> Option<Vec<D>> {
        Some(self.iter().filter_map(map).collect())
    }
}

/// Reads an object of strings. `gives` and `example` are for the error.
fn entries(option: &str, json: &Json, gives: &str, example: &str) -> Result<BTreeMap<String, String>, Error> {
    BTreeMap::deserialize(json).map_err(|_| {
        let detail = format!("It must be a JSON object that gives {gives}.");
        Error::invalid(option, detail, format!("For example: {option} => '{example}'"))
    })
}

impl Value for BTreeMap<String, ColumnType> {
    const SQL_TYPE: &str = "jsonb";
    fn read(option: &str, json: &Json, _: Intervals) -> Result<Self, Error> {
        let typed =
            entries(option, json, "columns' names the names of BigQuery types", r#"{"ref": "BYTES"}"#)?;
        let parse = |(name, wanted): (String, String)| {
            let detail = format!("Its column \"{name:.100}\" cannot be {wanted:.100} in BigQuery.");
            Ok((
                name,
                ColumnType::parse(option, &wanted).map_err(|error| Error {
                    sqlstate: "42804",
                    detail,
                    ..error
                })?,
            ))
        };
        typed.into_iter().map(parse).collect()
    }
    fn write(&self) -> Json {
        json!(self)
    }
}

impl Value for BTreeMap<String, Treatment> {
    const SQL_TYPE: &str = "jsonb";
    fn read(option: &str, json: &Json, _: Intervals) -> Result<Self, Error> {
        let gives = r#"columns' names the strings "sha256" or "null""#;
        let parse = |(name, mask): (String, String)| match Treatment::find(&mask) {
            Some(found @ (Treatment::Sha256 | Treatment::Null)) => Ok((name, found)),
            _ => Err(Error::invalid(
                option,
                format!("There is no mask \"{mask:.100}\"."),
                r#"Choose "sha256" or "null", or name the column in exclude_columns."#,
            )),
        };
        entries(option, json, gives, r#"{"email": "sha256", "phone": "null"}"#)?
            .into_iter()
            .map(parse)
            .collect()
    }
    fn write(&self) -> Json {
        json!(self)
    }
}

impl<C, D: Ord, V: Copy> MapColumns<C, D> for BTreeMap<C, V> {
    type Mapped = BTreeMap<D, V>;
    fn map_columns(&self, map: &mut impl FnMut(&C) -> Option<D>) -> Option<BTreeMap<D, V>> {
        Some(self.iter().filter_map(|(column, &value)| Some((map(column)?, value))).collect())
    }
}

impl Value for Patterns {
    const SQL_TYPE: &str = "jsonb";
    fn read(option: &str, json: &Json, _: Intervals) -> Result<Self, Error> {
        let gives = r#"patterns the strings "exclude", "sha256" or "null""#;
        let parse = |(pattern, typed): (String, String)| match Treatment::find(&typed) {
            None | Some(Treatment::Clear) => Err(Error::invalid(
                option,
                format!("There is no way to hide called \"{typed:.100}\"."),
                r#"Choose "exclude", "sha256" or "null"."#,
            )),
            Some(found) => Ok((pattern, found)),
        };
        let typed = entries(option, json, gives, r#"{"%token%": "exclude", "email": "sha256"}"#)?;
        Self::new(typed.into_iter().map(parse).collect::<Result<Vec<_>, _>>()?)
    }
    fn write(&self) -> Json {
        json!(self)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionBy<C> {
    pub column: C,
    /// `None` while `column` is as it was typed, since only the table can say whether `day(x)` is a name.
    pub granularity: Option<Granularity>,
}

impl PartitionBy<String> {
    /// Takes `month(created_at)` apart.
    pub fn split(&self, is_column: impl Fn(&str) -> bool) -> Result<Self, Error> {
        let call = self.column.trim().strip_suffix(')').and_then(|call| call.split_once('('));
        let Some((unit, column)) = call.filter(|_| self.granularity.is_none() && !is_column(&self.column))
        else {
            return Ok(Self { granularity: self.granularity.or(Some(Granularity::Day)), ..self.clone() });
        };
        let granularity = Granularity::find(unit).ok_or_else(|| {
            let detail = "BigQuery partitions by the hour, day, month or year of one column.";
            Error::invalid("partition_by", detail, "For example: partition_by => 'month(created_at)'")
        })?;
        Ok(Self { column: column.into(), granularity: Some(granularity) })
    }
}

impl Value for PartitionBy<String> {
    const SQL_TYPE: &str = "text";
    fn read(option: &str, json: &Json, _: Intervals) -> Result<Self, Error> {
        Ok(Self { column: text(option, json)?.into(), granularity: None })
    }
    fn write(&self) -> Json {
        json!(self.granularity.map_or(self.column.clone(), |unit| format!(
            "{}({})",
            unit.name(),
            self.column
        )))
    }
}

impl<C, D> MapColumns<C, D> for PartitionBy<C> {
    type Mapped = PartitionBy<D>;
    fn map_columns(&self, map: &mut impl FnMut(&C) -> Option<D>) -> Option<PartitionBy<D>> {
        Some(PartitionBy { column: map(&self.column)?, granularity: self.granularity })
    }
}
