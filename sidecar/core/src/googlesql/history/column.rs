//! One of today's columns, from the fields that have held it.
//!
//! A rename and a change of type each give a column another field. A row has a value in one of them
//! at most, and in none if it is older than the column.

use bq_cdc_bigquery_types::{quote_identifier, quote_string};
use bq_cdc_protocol::schema::Native;
use bq_cdc_protocol::types::Type;

use crate::googlesql::cast::convert;
use crate::googlesql::native;
use crate::layout::{EXACT, Fill, LAST_ATTNUM, Layout, Mapped};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub attnum: i16,
    pub name: String,
    /// As it is stored.
    pub bq_type: Type,
    pub native: Option<Native>,
    pub(super) source_name: String,
    pub(super) fields: Vec<Mapped>,
    /// What rows older than the column show.
    pub default: Option<Fill>,
}

impl Column {
    pub fn new(shown: &Mapped, layout: &Layout) -> Self {
        let Mapped { attnum, source_name, bq_type, name } = shown.clone();
        let fields = layout.fields.iter().filter(|field| field.attnum == attnum).cloned().collect();
        let default = layout.defaults.iter().find(|fill| fill.attnum == attnum).cloned();
        Self { attnum, name, bq_type, native: layout.native(attnum), source_name, fields, default }
    }

    pub(super) fn shown(&self) -> Mapped {
        let Self { attnum, name, bq_type, source_name, .. } = self.clone();
        Mapped { attnum, source_name, bq_type, name }
    }

    pub(super) fn type_name(&self) -> String {
        native::type_name(self.bq_type, self.native)
    }

    /// Its value under [`Self::alias`], as fields of a STRUCT whose JSON tells it from any other value.
    pub(super) fn comparable(&self) -> String {
        match (self.alias(), self.native, self.bq_type) {
            (alias, Some(Native::Geography { .. }), _) => format!("ST_ASTEXT({alias})"),
            // As text, JSON's null and SQL's would be one.
            (alias, None, Type::Json) => format!("{alias}, {alias} IS NULL"),
            (alias, ..) => alias,
        }
    }

    /// Its value in the history's row of this alias, in the type that it is stored in.
    pub(super) fn stored(&self, row: &str) -> String {
        let cell = |field: &Mapped| (format!("{row}.{}", quote_identifier(&field.name)), field.bq_type);
        let default = |fill: &Fill| {
            (format!("IF({row}.{LAST_ATTNUM} < {}, {}, NULL)", fill.attnum, fill.literal), fill.bq_type)
        };
        let stored = self.fields.iter().map(cell).chain(self.default.iter().map(default));
        first_of(stored.map(|(value, from)| convert(value, from, self.bq_type)).collect(), self.bq_type)
    }

    /// Its value in the row of this alias, from when it was stored as text, if it has been and no longer is.
    pub(super) fn former_text(&self, row: &str) -> Option<String> {
        let fields =
            self.fields.iter().filter(|field| field.bq_type == Type::String && self.bq_type != Type::String);
        let cells = Vec::from_iter(fields.map(|field| format!("{row}.{}", quote_identifier(&field.name))));
        (!cells.is_empty()).then(|| first_of(cells, Type::String))
    }

    /// Its exact text in the row of this alias, if it was flagged there.
    pub fn exact(&self, row: &str) -> String {
        let text = |field: &Mapped| format!("JSON_VALUE({row}.{EXACT}[{}])", quote_string(&field.name));
        first_of(self.fields.iter().map(text).collect(), Type::String)
    }

    /// Whether Postgres may store it out of line, and so leave it out of an update's record.
    pub(super) fn can_be_unchanged(&self) -> bool {
        use Type::{BigNumeric, Bytes, Json, Numeric, String};
        self.fields.iter().any(|field| matches!(field.bq_type, String | Bytes | Json | Numeric | BigNumeric))
    }

    /// Whether this array of field names has it.
    pub(super) fn is_among(&self, names: &str) -> String {
        let has = |field: &Mapped| format!("{} IN UNNEST({names})", quote_string(&field.name));
        self.fields.iter().map(has).collect::<Vec<_>>().join(" OR ")
    }

    /// Its name between the steps of a query, where no name of a user's may meet one of ours.
    pub(super) fn alias(&self) -> String {
        format!("c{}", self.attnum).replace('-', "_")
    }
}

fn first_of(values: Vec<String>, bq_type: Type) -> String {
    match &values[..] {
        [] => format!("CAST(NULL AS {})", bq_type.name()),
        [only] => only.clone(),
        _ => format!("COALESCE({})", values.join(", ")),
    }
}
