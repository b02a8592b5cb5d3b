//! Which BigQuery column holds which source column.
//!
//! A layout only grows, and a name once given never changes. So it does not matter in which order
//! the stream, a replay and the copiers meet a table's schemas.

use std::collections::HashSet;

use bq_cdc_bigquery_types::{Field, Mode, Wire};
use bq_cdc_protocol::intent::WriteMode;
use bq_cdc_protocol::names;
use bq_cdc_protocol::naming::{candidates, in_naming_order};
pub use bq_cdc_protocol::naming::{folded, free_name};
use bq_cdc_protocol::schema::{Column, Kind, Native, PARTITION, Schema, TABLEOID};
use bq_cdc_protocol::types::Type;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const MAX_KEY_COLUMNS: usize = 16;
/// See [`key_prefix`].
pub const KEY_PREFIX_DIGITS: usize = 4;

pub const CHANGE_TYPE: &str = "_etl_change_type";
pub const SEQUENCE_NUMBER: &str = "_etl_change_sequence_number";
pub const SORT_KEYS: &str = "_etl_sort_keys";
pub const SOURCE_TIMESTAMP: &str = "_etl_source_timestamp";
pub const UUID: &str = "_etl_uuid";
pub const COPY_COMPLETE: &str = "_etl_copy_complete";
pub const EXACT: &str = "_etl_exact";
pub const UNCHANGED: &str = "_etl_unchanged";
pub const LAST_ATTNUM: &str = "_etl_last_attnum";
pub const KEY: &str = "_etl_key";
/// These two are of `<name>_changes`, and of the present rows of a history with soft deletes.
pub const DELETED: &str = "_etl_deleted";
pub const CHANGED_AT: &str = "_etl_changed_at";

pub fn wire(bq_type: Type) -> Wire {
    match bq_type {
        Type::Bool => Wire::Bool,
        Type::Int64 | Type::Timestamp => Wire::Int64,
        Type::Float64 => Wire::Double,
        Type::Bytes => Wire::Bytes,
        Type::Date => Wire::Int32,
        Type::Numeric | Type::BigNumeric | Type::String | Type::Time | Type::DateTime | Type::Json => {
            Wire::String
        }
    }
}

/// A nullable column of a table that has the views' types.
pub fn shown_field(name: &str, stored: Type, native: Option<Native>) -> Field {
    match native.map(|native| (native, native.element())) {
        Some((_, Some(element))) => Field::new(name, element.name(), Mode::Repeated),
        Some((native, None)) => Field::new(name, &native.type_name(), Mode::Nullable),
        None => Field::new(name, stored.name(), Mode::Nullable),
    }
    .without_collation()
}

/// One of bq_cdc's own columns.
pub struct Own {
    pub name: &'static str,
    pub bq_type: Type,
    pub repeated: bool,
}

/// bq_cdc's own columns of a table, in order. [`KEY`] is not among them.
pub fn own_columns(mode: WriteMode) -> Vec<Own> {
    let specific: &[_] = match mode {
        WriteMode::CurrentState => &[],
        WriteMode::AppendOnly => &[
            (CHANGE_TYPE, Type::String),
            (SEQUENCE_NUMBER, Type::String),
            (SORT_KEYS, Type::String),
            (SOURCE_TIMESTAMP, Type::Timestamp),
            (UUID, Type::String),
            (COPY_COMPLETE, Type::Bool),
        ],
    };
    let all =
        specific.iter().chain(&[(LAST_ATTNUM, Type::Int64), (EXACT, Type::Json), (UNCHANGED, Type::String)]);
    all.map(|&(name, bq_type)| Own { name, bq_type, repeated: matches!(name, SORT_KEYS | UNCHANGED) })
        .collect()
}

/// A source column under one name and type, and its name in BigQuery.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mapped {
    pub attnum: i16,
    pub source_name: String,
    pub bq_type: Type,
    pub name: String,
}

impl Mapped {
    fn new(column: &Column, name: String) -> Self {
        Self { attnum: column.attnum, source_name: column.name.clone(), bq_type: column.bq_type, name }
    }

    /// A rename is none if both names come to this one in BigQuery, and no other column's does.
    fn has_name(&self, column: &Column, schema: &Schema) -> bool {
        let leads_here = |name: &str| names::column_name(name) == self.name;
        self.source_name == column.name
            || leads_here(&self.source_name)
                && schema.columns.iter().filter(|other| leads_here(&other.name)).eq([column])
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// The physical table's columns.
    pub fields: Vec<Mapped>,
    /// The views' columns. They keep their names from one physical table to the next.
    pub shown: Vec<Mapped>,
    pub defaults: Vec<Fill>,
    /// The attnum that a mirror's table is partitioned by.
    pub partition: Option<i16>,
    /// By attnum, the least width that an integer of the key had before it was widened. See [`Self::key_width`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub key_widths: Vec<(i16, usize)>,
    /// By attnum, the names that the views' columns had before, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_names: Vec<(i16, String)>,
    /// Those of the views' columns that have another type there than in the table.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub natives: Vec<Converted>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Converted {
    pub attnum: i16,
    pub native: Native,
    /// For `bq_cdc.columns`.
    type_name: String,
}

/// What rows older than a column show for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fill {
    pub attnum: i16,
    pub bq_type: Type,
    /// GoogleSQL.
    pub literal: String,
}

impl Layout {
    /// A renamed column stays where it is in a mirror, whose view renames it. A history gets a new one.
    pub fn field(&self, column: &Column, schema: &Schema, mode: WriteMode) -> Option<&Mapped> {
        self.fields.iter().find(|field| {
            (field.attnum, field.bq_type) == (column.attnum, column.bq_type)
                && (mode == WriteMode::CurrentState || field.has_name(column, schema))
        })
    }

    /// Gives each of the schema's columns a field. One in `existing` that has the right name and
    /// type is taken over: a history outlives the state of a table that is removed and added again.
    pub fn extend(&mut self, schema: &Schema, mode: WriteMode, existing: &[Field]) {
        self.grow(schema, mode, existing, self.fields.is_empty());
    }

    /// Begins the layout of a history that exists, with the fields whose meaning is known.
    pub fn take_over(&mut self, schema: &Schema, existing: &[Field], known: Vec<Mapped>) {
        self.fields = known;
        self.grow(schema, WriteMode::AppendOnly, existing, true);
    }

    fn grow(&mut self, schema: &Schema, mode: WriteMode, existing: &[Field], is_taking_over: bool) {
        for column in in_naming_order(&schema.columns) {
            if self.field(column, schema, mode).is_some() {
                continue;
            } else if column.attnum == TABLEOID && column.name == PARTITION {
                self.fields.push(Mapped::new(column, PARTITION.into()));
                continue;
            }
            let clashes = |field: &&Field| field.type_name != column.bq_type.name();
            let taken = self
                .fields
                .iter()
                .map(|field| &field.name)
                .chain(existing.iter().filter(clashes).map(|f| &f.name));
            let mut shown = self.shown.iter().filter(|_| mode == WriteMode::CurrentState);
            let shown = shown.find(|shown| shown.attnum == column.attnum && shown.has_name(column, schema));
            let earlier = if is_taking_over && !existing.is_empty() {
                predecessors(column, schema, existing)
            } else {
                Vec::new()
            };
            let name = free_name(shown.map_or(&column.name, |shown| &shown.name), taken.chain(earlier));
            self.fields.push(Mapped::new(column, name));
        }
        self.fields.sort_by_key(|field| field.attnum);
    }

    /// Notes the names that a history's columns have in Postgres now.
    pub fn follow_names(&mut self, schema: &Schema) {
        for field in &mut self.fields {
            if let Some(column) = schema.column(field.attnum).filter(|column| field.has_name(column, schema))
            {
                field.source_name.clone_from(&column.name);
            }
        }
    }

    /// Makes the view's columns those of the schema.
    pub fn show(&mut self, schema: &Schema) {
        let is_current =
            |shown: &Mapped| schema.column(shown.attnum).is_some_and(|column| shown.has_name(column, schema));
        for gone in self.shown.extract_if(.., |shown| !is_current(shown)) {
            self.former_names.retain(|(_, name)| *name != gone.name);
            self.former_names.push((gone.attnum, gone.name));
        }
        self.former_names.retain(|&(attnum, _)| schema.column(attnum).is_some());
        for column in in_naming_order(&schema.columns).into_iter().filter(|column| column.attnum > 0) {
            if let Some(shown) = self.shown.iter_mut().find(|shown| shown.attnum == column.attnum) {
                (shown.bq_type, shown.source_name) = (column.bq_type, column.name.clone());
            } else {
                let name = free_name(&column.name, self.shown.iter().map(|shown| &shown.name));
                self.shown.push(Mapped::new(column, name));
            }
        }
        self.shown.sort_by_key(|shown| shown.attnum);
        let converted = |column: &Column| {
            column.native().map(|native| Converted {
                attnum: column.attnum,
                native,
                type_name: native.type_name(),
            })
        };
        self.natives = schema.columns.iter().filter_map(converted).collect();
    }

    pub fn native(&self, attnum: i16) -> Option<Native> {
        self.natives.iter().find(|converted| converted.attnum == attnum).map(|converted| converted.native)
    }

    /// Each field's name with its column's attnum.
    pub fn field_names(&self) -> Vec<(i16, String)> {
        self.fields.iter().map(|field| (field.attnum, field.name.clone())).collect()
    }

    /// A field that holds the values of a column which was dropped, or is no longer sent.
    pub fn abandoned(&self, schema: &Schema) -> Option<&Mapped> {
        let is_gone = |attnum| (1..=schema.last_attnum).contains(&attnum) && schema.column(attnum).is_none();
        self.fields.iter().find(|field| is_gone(field.attnum))
    }

    /// Notes the key's integers that are wider in the new schema, so that their rows keep their [`KEY`].
    pub fn keep_key_widths(&mut self, old: &Schema, new: &Schema) {
        for column in old.key.iter().filter_map(|&attnum| old.column(attnum)) {
            let is_wider =
                new.column(column.attnum).is_some_and(|now| now.kind.width() > column.kind.width());
            if let Some(width) = self.key_width(column).filter(|_| is_wider) {
                self.key_widths.retain(|&(attnum, _)| attnum != column.attnum);
                self.key_widths.push((column.attnum, width));
            }
        }
    }

    /// The bytes that a value of this column takes in [`KEY`]. An integer that does not fit them takes more.
    pub fn key_width(&self, column: &Column) -> Option<usize> {
        let is_integer = matches!(column.kind, Kind::Int2 | Kind::Int4 | Kind::Int8);
        let earlier = self.key_widths.iter().find(|&&(attnum, _)| attnum == column.attnum && is_integer);
        column.kind.width().map(|width| earlier.map_or(width, |&(_, earlier)| earlier.min(width)))
    }

    /// The fields of a mirror's key, in the key's order.
    pub fn key_fields(&self, schema: &Schema) -> Vec<&Mapped> {
        schema
            .key
            .iter()
            .filter_map(|&attnum| self.field(schema.column(attnum)?, schema, WriteMode::CurrentState))
            .collect()
    }
}

/// Whether a mirror's key columns can be BigQuery's primary key as they are. Otherwise [`KEY`] is:
/// BigQuery refuses some types and wide keys, and a stand-in could make two keys one.
pub fn has_plain_key(schema: &Schema) -> bool {
    schema.key.len() <= MAX_KEY_COLUMNS
        && schema
            .key
            .iter()
            .filter_map(|&attnum| schema.column(attnum))
            .all(|column| is_always_exact(schema, column))
}

/// Whether BigQuery holds every value of the column as it is, so that none is flagged with its text.
pub fn is_always_exact(schema: &Schema, column: &Column) -> bool {
    match column.kind {
        Kind::Bool | Kind::Int2 | Kind::Int4 | Kind::Int8 | Kind::Uuid | Kind::Bytea => {
            column.bq_type != Type::Float64
        }
        Kind::Text | Kind::Char | Kind::Other { .. } => schema.utf8,
        _ => false,
    }
}

/// Whether rows of this schema have [`KEY`].
pub fn has_key_field(mode: WriteMode, schema: &Schema) -> bool {
    match mode {
        WriteMode::CurrentState => !has_plain_key(schema),
        WriteMode::AppendOnly => !schema.key.is_empty(),
    }
}

/// What [`KEY`] has before the key's bytes, if rows of this schema have that column. A history's says
/// what kind of key it is, since the bytes of two kinds cannot be compared.
pub fn key_prefix(mode: WriteMode, schema: &Schema, layout: &Layout) -> Option<String> {
    if !has_key_field(mode, schema) {
        return None;
    } else if mode == WriteMode::CurrentState {
        return Some(String::new());
    }
    let key = schema.columns.iter().filter(|column| schema.key.contains(&column.attnum));
    let describe = |column: &Column| {
        format!(
            "{} {} {},",
            column.attnum,
            layout.key_width(column).unwrap_or_default(),
            column.bq_type.name()
        )
    };
    let digest = Sha256::digest(key.map(describe).collect::<String>());
    Some(const_hex::encode(&digest[..KEY_PREFIX_DIGITS / 2]))
}

/// Of the fields `name`, `name_2`, `name_3` and so on, all but the last: they belonged to earlier
/// columns of that name. Nothing can be told where a suffix is another present column's.
fn predecessors<'a>(column: &Column, schema: &Schema, existing: &'a [Field]) -> Vec<&'a String> {
    let base = names::column_name(&column.name);
    let others = schema.columns.iter().filter(|other| other.attnum != column.attnum);
    let others: HashSet<_> = others.map(|other| folded(&names::column_name(&other.name))).collect();
    let find = |name: String| {
        existing
            .iter()
            .map(|field| &field.name)
            .find(|found| **found == name && !others.contains(&folded(found)))
    };
    let mut lineage: Vec<_> = candidates(&base).map_while(find).collect();
    lineage.pop();
    lineage
}

/// The field of this name, or else one that BigQuery takes for it.
pub fn named_field<'a>(table: &'a bq_cdc_bigquery_types::Table, name: &str) -> Option<&'a Field> {
    let exact = table.fields.iter().find(|field| field.name == name);
    exact.or_else(|| table.fields.iter().find(|field| folded(&field.name) == folded(name)))
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A schema with the first column as its key.
    pub fn schema(columns: &[(i16, &str, Kind)]) -> Schema {
        let column = |&(attnum, name, kind): &(i16, &str, Kind)| Column {
            attnum,
            name: name.into(),
            kind,
            bq_type: kind.bq_type(),
            missing: None,
        };
        let last_attnum = columns.iter().map(|column| column.0).max().unwrap_or_default();
        Schema {
            columns: columns.iter().map(column).collect(),
            last_attnum,
            key: vec![1],
            identity: 'd',
            utf8: true,
        }
    }

    fn names(columns: &[Mapped]) -> Vec<&str> {
        columns.iter().map(|column| column.name.as_str()).collect()
    }

    #[test]
    fn colliding_names_get_suffixes_and_a_new_column_renames_no_old_one() {
        let mut layout = Layout::default();
        let first =
            [(1, "a.b", Kind::Int4), (2, "a_b", Kind::Int4), (3, "Tag", Kind::Text), (4, "tag", Kind::Text)];
        layout.extend(&schema(&first), WriteMode::AppendOnly, &[]);
        layout.extend(&schema(&[(5, "tag_2", Kind::Text)]), WriteMode::AppendOnly, &[]);
        assert_eq!(names(&layout.fields), ["a_b_2", "a_b", "Tag", "tag_2", "tag_2_2"]);
    }

    #[test]
    fn a_mirror_shows_a_re_added_column_under_its_name_from_a_new_field() {
        let mut layout = Layout::default();
        for columns in
            [[(1, "id", Kind::Int4), (2, "c", Kind::Int4)], [(1, "key", Kind::Int4), (3, "c", Kind::Int4)]]
        {
            layout.show(&schema(&columns));
            layout.extend(&schema(&columns), WriteMode::CurrentState, &[]);
        }
        assert_eq!(names(&layout.fields), ["id", "c", "c_2"]);
        assert_eq!(names(&layout.shown), ["key", "c"]);
    }

    #[test]
    fn a_history_takes_over_existing_fields_only_of_the_same_type() {
        let existing = [Field::new("id", "INT64", Mode::Nullable), Field::new("C", "INT64", Mode::Nullable)];
        let mut layout = Layout::default();
        layout.extend(
            &schema(&[(1, "id", Kind::Int8), (2, "c", Kind::Text)]),
            WriteMode::AppendOnly,
            &existing,
        );
        assert_eq!(names(&layout.fields), ["id", "c_2"]);
    }

    #[test]
    fn a_history_takes_over_the_last_field_of_a_name_that_was_used_twice() {
        let existing =
            ["v", "old", "v_2", "Tag", "tag_2"].map(|name| Field::new(name, "STRING", Mode::Nullable));
        let columns =
            [(1, "old", Kind::Text), (2, "v", Kind::Text), (3, "Tag", Kind::Text), (4, "tag", Kind::Text)];
        let mut layout = Layout::default();
        layout.extend(&schema(&columns), WriteMode::AppendOnly, &existing);
        assert_eq!(names(&layout.fields), ["old", "v_2", "Tag", "tag_2"]);
    }

    #[test]
    fn mending_a_look_alike_in_postgres_keeps_the_column() {
        let mut layout = Layout::default();
        for name in ["pri\u{441}e", "price"] {
            layout.extend(&schema(&[(1, name, Kind::Int4)]), WriteMode::AppendOnly, &[]);
            layout.follow_names(&schema(&[(1, name, Kind::Int4)]));
        }
        assert_eq!(names(&layout.fields), ["price"]);
        assert_eq!(layout.fields[0].source_name, "price");
    }
}
