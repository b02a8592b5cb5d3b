//! The query of a mirror's view.
//!
//! It carries what a physical table cannot: renames, drops, the default of an added column, dates
//! outside its partitions, and the rows of partitions that only an archive still has.

use std::collections::BTreeMap;

use bq_cdc_bigquery_types::{TableRef, quote_identifier, quote_string};
use bq_cdc_protocol::schema::TABLEOID;
use bq_cdc_protocol::types::Type;

use super::cast::convert;
use super::{gate, native};
use crate::layout::{EXACT, LAST_ATTNUM, Layout, Mapped};
use crate::state::Archive;

// No source column can have these names, so they hide none.
const ROW: &str = "_etl_row";
const NEWER: &str = "_etl_newer";
/// Matches Postgres's text of a date or a timestamp in the years 1 to 9999.
pub const IN_RANGE: &str = "'^[0-9]{4}-[^B]*$'";

/// While there is no complete copy to show.
pub fn failing_query(layout: &Layout, message: &str) -> String {
    let type_name = |shown: &Mapped| native::type_name(shown.bq_type, layout.native(shown.attnum));
    let columns = layout.shown.iter().map(|shown| (shown.name.as_str(), type_name(shown)));
    gate::query(columns.chain([(EXACT, Type::Json.name().into())]), "UNNEST([FALSE]) AS _etl_whole", message)
}

/// `key` is the attnums of the table's key.
pub fn query(physical: &TableRef, layout: &Layout, key: &[i16], archives: &[Archive]) -> String {
    let named = |name: &str| TableRef { table: name.into(), ..physical.clone() };
    let mut parts = match layout.partition.and_then(|attnum| field(layout, attnum)) {
        None => vec![select(physical, layout, layout, None)],
        // A condition on the column prunes only where that is selected as it is stored.
        Some(by) => [(None, "NOT NULL"), (layout.partition, "NULL")]
            .map(|(restored, test)| {
                format!("{}\nWHERE {} IS {test}", select(physical, layout, layout, restored), cell(ROW, by))
            })
            .into(),
    };
    for (age, archive) in archives.iter().enumerate() {
        let Some(is_kept) = is_kept(ROW, archive) else { continue };
        let mut part = select(&named(&archive.name), &archive.layout, layout, archive.layout.partition);
        part += &format!("\nWHERE {is_kept}");
        // A row whose key has come back replaces the kept one.
        let later = archives[age + 1..]
            .iter()
            .map(|later| (named(&later.name), &later.layout, self::is_kept(NEWER, later)));
        for (table, newer, is_kept) in later.chain([(physical.clone(), layout, None)]) {
            if let Some(same) =
                key.iter().map(|&attnum| is_same(attnum, &archive.layout, newer)).collect::<Option<Vec<_>>>()
            {
                let condition = same.into_iter().chain(is_kept).collect::<Vec<_>>().join(" AND ");
                part += &format!(
                    "\n  AND NOT EXISTS (SELECT 1 FROM {} AS {NEWER} WHERE {condition})",
                    table.quoted()
                );
            }
        }
        parts.push(part);
    }
    parts.join("\nUNION ALL\n")
}

fn is_kept(row: &str, archive: &Archive) -> Option<String> {
    let leaves: Vec<_> = archive.leaves.iter().map(u32::to_string).collect();
    Some(format!("{} IN ({})", cell(row, field(&archive.layout, TABLEOID)?), leaves.join(", ")))
}

/// `None` if the column cannot be compared.
fn is_same(attnum: i16, older: &Layout, newer: &Layout) -> Option<String> {
    let (old, new) = field(older, attnum).zip(field(newer, attnum))?;
    (old.bq_type == new.bq_type && new.bq_type != Type::Json)
        .then(|| format!("{} = {}", value(ROW, old, older.partition), value(NEWER, new, newer.partition)))
}

fn field(layout: &Layout, attnum: i16) -> Option<&Mapped> {
    layout.fields.iter().find(|field| field.attnum == attnum)
}

fn cell(row: &str, field: &Mapped) -> String {
    format!("{row}.{}", quote_identifier(&field.name))
}

/// The cell. In the column `restored`, one that is NULL since BigQuery had no partition for it is made from its exact text.
fn value(row: &str, field: &Mapped, restored: Option<i16>) -> String {
    let stored = cell(row, field);
    if restored != Some(field.attnum) {
        return stored;
    }
    let exact = format!("JSON_VALUE({row}.{EXACT}[{}])", quote_string(&field.name));
    let (first, last) = match field.bq_type {
        Type::Date => ("0001-01-01", "9999-12-31"),
        _ => ("0001-01-01 00:00:00", "9999-12-31 23:59:59.999999"),
    };
    let zone = if field.bq_type == Type::Timestamp { "+00" } else { "" };
    format!(
        "IFNULL({stored}, SAFE_CAST(CASE
    WHEN REGEXP_CONTAINS({exact}, {IN_RANGE}) THEN REPLACE({exact}, '+00', '')
    WHEN REGEXP_CONTAINS({exact}, '^-|BC$') THEN '{first}'
    WHEN {exact} IS NOT NULL THEN '{last}' END || '{zone}' AS {}))",
        field.bq_type.name()
    )
}

/// The columns that `today` shows, from a table that was written in `layout`.
fn select(table: &TableRef, layout: &Layout, today: &Layout, restored: Option<i16>) -> String {
    let cell = |row, field| value(row, field, restored);
    let stored = |shown: &Mapped| {
        let (attnum, wanted) = (shown.attnum, shown.bq_type);
        let has_text = |bq_type| !matches!(bq_type, Type::Json | Type::Bytes);
        let (stored, field) =
            (field(layout, attnum), field(layout, attnum).filter(|field| field.bq_type == wanted));
        let mut value =
            field.map_or_else(|| format!("CAST(NULL AS {})", wanted.name()), |field| cell(ROW, field));
        // Only an archive can lack a column, or have it under an earlier type.
        if let Some(old) =
            stored.filter(|old| old.bq_type != wanted && has_text(old.bq_type) && has_text(wanted))
        {
            value = convert(convert(cell(ROW, old), old.bq_type, Type::String), Type::String, wanted);
        } else if let Some(default) =
            layout.defaults.iter().find(|default| (default.attnum, default.bq_type) == (attnum, wanted))
        {
            value = format!("IF({ROW}.{LAST_ATTNUM} < {attnum}, {}, {value})", default.literal);
        }
        value
    };
    let item = |shown: &Mapped| {
        format!(
            "{} AS {}",
            native::value(today.native(shown.attnum), stored(shown)),
            quote_identifier(&shown.name)
        )
    };
    let natives = today.shown.iter().filter_map(|shown| {
        Some(native::Cell {
            field: &field(layout, shown.attnum).unwrap_or(shown).name,
            native: today.native(shown.attnum)?,
            stored: stored(shown),
            former_text: None,
        })
    });
    let items: Vec<_> = today.shown.iter().map(item).chain([native::exact(ROW, natives)]).collect();
    format!("SELECT\n  {}\nFROM {} AS {ROW}", items.join(",\n  "), table.quoted())
}

/// By the field of the physical table, its name in a view that has this query. It reads what [`select`] writes first.
pub fn aliases(query: &str) -> BTreeMap<String, String> {
    let alias = |line: &str| {
        let (value, name) = line.strip_suffix("`,")?.rsplit_once(" AS `")?;
        Some((value.rsplit_once(&format!("{ROW}.`"))?.1.split_once('`')?.0.into(), name.into()))
    };
    query.lines().take_while(|line| !line.starts_with("FROM ")).filter_map(alias).collect()
}
