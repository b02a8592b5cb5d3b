//! The one definition of each option.
//!
//! The arguments of the SQL functions, the view `bq_cdc.options`, hints, documents and the stored form
//! all follow from the list below. A new option takes a line here, its effect, and its docs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use crate::expression::literal;
use crate::pattern::Patterns;
use crate::value::{Column, Interval, Intervals, MapColumns, PartitionBy, Value};
use crate::{Capture, ColumnType, Deletes, Error, NativeType, Treatment, Types, WriteMode};

/// What SQL needs to know of an option.
#[derive(Serialize)]
pub struct Definition {
    pub name: &'static str,
    pub sql_type: &'static str,
    /// `alter_table` takes it.
    pub can_change: bool,
    /// `add_schema` takes it.
    pub suits_many: bool,
}

macro_rules! options {
    ($($(#[$doc:meta])* $name:ident: $kind:ty, can_change: $can_change:literal, suits_many: $suits_many:literal;)*) => {
        /// A table's options, with columns of type `C`. `None` is an option that is not given.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub struct Spec<C: Ord = String> {
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $name: Option<$kind>,)*
        }

        impl<C: Ord> Default for Spec<C> {
            fn default() -> Self {
                Self { $($name: None,)* }
            }
        }

        pub fn definitions() -> Vec<Definition> {
            type C = String;
            vec![$(Definition {
                name: stringify!($name),
                sql_type: <$kind>::SQL_TYPE,
                can_change: $can_change,
                suits_many: $suits_many,
            },)*]
        }

        impl<C: Ord> Spec<C> {
            /// `map` also gets the option's name. A column for which it gives nothing is left out.
            pub fn map_columns<D: Ord>(&self, mut map: impl FnMut(&'static str, &C) -> Option<D>) -> Spec<D> {
                Spec {
                    $($name: self.$name.as_ref().and_then(|value| {
                        MapColumns::<C, D>::map_columns(value, &mut |column| map(stringify!($name), column))
                    }),)*
                }
            }

            /// With the other's options where these have none.
            pub fn or(self, other: Self) -> Self {
                Self { $($name: self.$name.or(other.$name),)* }
            }

            pub fn clear(&mut self, option: &str) {
                $(if option == stringify!($name) {
                    self.$name = None;
                })*
            }
        }

        impl Spec {
            /// Takes the options out of `fields`, and leaves the rest.
            pub fn take(fields: &mut Map<String, Json>, intervals: Intervals) -> Result<Self, Error> {
                Ok(Self {
                    $($name: fields
                        .remove(stringify!($name))
                        .filter(|json| !json.is_null())
                        .map(|json| Value::read(stringify!($name), &json, intervals))
                        .transpose()?,)*
                })
            }

            /// The options that are given, as users write them, in the order of the arguments.
            pub fn entries(&self) -> Vec<(&'static str, Json)> {
                [$(self.$name.as_ref().map(|value| (stringify!($name), value.write())),)*].into_iter().flatten().collect()
            }
        }
    };
}

options! {
    write_mode: WriteMode, can_change: false, suits_many: true;
    bq_name: String, can_change: true, suits_many: false;
    column_types: BTreeMap<C, ColumnType>, can_change: true, suits_many: true;
    keep_detached: bool, can_change: false, suits_many: true;
    /// If set, no other column is sent.
    columns: Vec<C>, can_change: true, suits_many: false;
    exclude_columns: Vec<C>, can_change: true, suits_many: true;
    /// As the user wrote it.
    row_filter: String, can_change: true, suits_many: true;
    mask: BTreeMap<C, Treatment>, can_change: true, suits_many: true;
    dataset: String, can_change: true, suits_many: true;
    partition_by: PartitionBy<C>, can_change: true, suits_many: true;
    cluster_by: Vec<C>, can_change: true, suits_many: true;
    max_staleness: Interval, can_change: true, suits_many: true;
    compact_every: Interval, can_change: true, suits_many: true;
    capture: Capture, can_change: true, suits_many: true;
    cursor_column: Column<C>, can_change: true, suits_many: true;
    key: Vec<C>, can_change: true, suits_many: true;
    every: Interval, can_change: true, suits_many: true;
    look_back: Interval, can_change: true, suits_many: true;
    hide: Patterns, can_change: true, suits_many: true;
    /// Columns that nothing hides but a mask or an exclusion of their own.
    reveal: Vec<C>, can_change: true, suits_many: false;
    reconcile_every: Interval, can_change: true, suits_many: true;
    types: Types, can_change: true, suits_many: true;
    deletes: Deletes, can_change: true, suits_many: true;
    retain: Interval, can_change: true, suits_many: true;
    /// Whether a poll sends a delete for each row that fails the filter. It cannot tell whether such a row has
    /// ever passed, so that gives away the keys of hidden rows.
    send_filtered_keys: bool, can_change: true, suits_many: true;
}

/// The filter that says on purpose that every row is sent.
pub const ALL_ROWS: &str = "true";

impl<C: Ord> Spec<C> {
    pub fn mode(&self) -> WriteMode {
        self.write_mode.unwrap_or(WriteMode::CurrentState)
    }

    pub fn capture(&self) -> Capture {
        self.capture.unwrap_or(Capture::Wal)
    }

    pub fn is_polled(&self) -> bool {
        self.capture() != Capture::Wal
    }

    pub fn keeps_detached(&self) -> bool {
        self.keep_detached == Some(true)
    }

    pub fn sends_filtered_keys(&self) -> bool {
        self.send_filtered_keys == Some(true)
    }

    /// Whether a row that stops passing the filter stays in BigQuery until the next reconciliation.
    pub fn has_late_deletes(&self) -> bool {
        self.capture() == Capture::Poll && self.filter().is_some() && !self.sends_filtered_keys()
    }

    pub fn has_soft_deletes(&self) -> bool {
        self.deletes == Some(Deletes::Soft)
    }

    /// The same options in this mode, without those that are for the other.
    pub(crate) fn in_mode(&self, mode: WriteMode) -> Self
    where
        C: Clone,
    {
        let spec = Self { write_mode: Some(mode), ..self.clone() };
        match mode {
            WriteMode::AppendOnly => Self { max_staleness: None, ..spec },
            WriteMode::CurrentState => Self { compact_every: None, retain: None, deletes: None, ..spec },
        }
    }

    /// The type that the options give a column. `suited` are all that it can have, the usual one first.
    pub fn type_of(&self, column: &C, suited: &[ColumnType]) -> Option<ColumnType> {
        let chosen = self.column_types.as_ref().and_then(|types| types.get(column)).copied();
        let native = (self.types == Some(Types::Native)).then_some(ColumnType::Native(NativeType::Any));
        // The column's type may have changed since the choice was made.
        let find = |wanted: ColumnType| suited.iter().find(|&&other| wanted.accepts(other));
        chosen.into_iter().chain(native).find_map(find).or(suited.first()).copied()
    }

    /// Whether BigQuery keeps rows that no new copy replaces.
    pub fn keeps_rows(&self) -> bool {
        self.mode() == WriteMode::AppendOnly || self.keeps_detached()
    }

    /// The row filter, unless it passes every row on purpose.
    pub fn filter(&self) -> Option<&str> {
        self.row_filter.as_deref().filter(|text| !text.eq_ignore_ascii_case(ALL_ROWS))
    }

    pub fn hides_columns(&self) -> bool {
        self.columns.is_some() || self.exclude_columns.is_some() || self.mask.is_some() || self.hide.is_some()
    }

    pub fn reveals(&self, column: &C) -> bool {
        self.reveal.as_ref().is_some_and(|columns| columns.contains(column))
    }

    pub fn needs_salt(&self) -> bool {
        let patterns = self.hide.iter().flat_map(|hide| hide.0.values());
        patterns.chain(self.mask.iter().flat_map(BTreeMap::values)).any(|&how| how == Treatment::Sha256)
    }

    /// Gives options that mean the same the same form.
    pub fn tidy(mut self) -> Self {
        for list in [&mut self.columns, &mut self.exclude_columns, &mut self.reveal].into_iter().flatten() {
            list.sort();
            list.dedup();
        }
        for list in [&mut self.exclude_columns, &mut self.reveal, &mut self.cluster_by] {
            list.take_if(|list| list.is_empty());
        }
        self.column_types.take_if(|types| types.is_empty());
        self.mask.take_if(|mask| mask.is_empty());
        self.hide.take_if(|hide| hide.0.is_empty());
        self.types.take_if(|types| *types == Types::Standard);
        self.deletes.take_if(|deletes| *deletes == Deletes::Hard);
        self.keep_detached.take_if(|keeps| !*keeps);
        self.send_filtered_keys.take_if(|sends| !*sends);
        self.capture.take_if(|capture| *capture == Capture::Wal);
        self
    }
}

impl Spec {
    pub fn to_json(&self) -> Map<String, Json> {
        self.entries().into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    /// The statement that gives a table these options, for a hint.
    pub fn call(&self, function: &str, table: &str) -> String {
        let arguments =
            self.entries().into_iter().map(|(name, value)| format!(", {name} => {}", constant(&value)));
        format!("SELECT bq_cdc.{function}({}{});", literal(table), arguments.collect::<String>())
    }
}

fn constant(value: &Json) -> String {
    let element = |name: &str| match name.chars().all(|c| c.is_alphanumeric() || c == '_') {
        true if !name.eq_ignore_ascii_case("null") => name.to_owned(),
        _ => format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\"")),
    };
    match value {
        Json::String(text) => literal(text),
        Json::Array(names) => {
            let names: Vec<_> = names.iter().filter_map(Json::as_str).map(element).collect();
            literal(&format!("{{{}}}", names.join(", ")))
        }
        Json::Object(_) => literal(&value.to_string()),
        _ => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::testing::spec;

    #[test]
    fn what_is_written_reads_the_same() {
        let options = json!({
            "write_mode": "append_only", "column_types": {"n": "STRING"}, "keep_detached": true, "mask": {"a": "null"},
            "partition_by": "month(at)", "compact_every": "2 hours", "key": ["id"], "hide": {"%pin": "exclude"},
        });
        assert_eq!(json!(spec(options.clone()).to_json()), options);
    }

    #[test]
    fn a_call_has_every_option_and_keeps_names_text() {
        let options = spec(json!({"exclude_columns": ["ssn", "null", "\"o'k\\"], "mask": {"a": "SHA256"}}));
        let expected = r#"SELECT bq_cdc.add_table('t''s', exclude_columns => E'{ssn, "null", "\\"o''k\\\\"}', mask => '{"a":"sha256"}');"#;
        assert_eq!(options.call("add_table", "t's"), expected);
    }
}
