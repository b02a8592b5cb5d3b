//! The query of a mirror's view. No I/O.
//!
//! It carries what a physical table cannot: renames, drops, the default of an added column, and
//! the rows of partitions that only an archive still has.

use bq_cdc_bigquery::{TableRef, quote_identifier};
use bq_cdc_protocol::schema::TABLEOID;
use bq_cdc_protocol::types::Type;

use super::physical::Archive;
use crate::layout::{EXACT, LAST_ATTNUM, Layout, Mapped};

// No source column can have these names, so they hide none.
const ROW: &str = "_etl_row";
const NEWER: &str = "_etl_newer";

/// `key` is the attnums of the table's key.
pub fn query(physical: &TableRef, layout: &Layout, key: &[i16], archives: &[Archive]) -> String {
    let mut parts = vec![select(physical, layout, &layout.shown)];
    for archive in archives {
        let Some(tableoid) = field(&archive.layout, TABLEOID) else { continue };
        let table = TableRef { table: archive.name.clone(), ..physical.clone() };
        let leaves: Vec<_> = archive.leaves.iter().map(u32::to_string).collect();
        let mut part = select(&table, &archive.layout, &layout.shown);
        part += &format!("\nWHERE {} IN ({})", cell(ROW, tableoid), leaves.join(", "));
        // A row that has come back into the table replaces the kept one.
        let same = |&attnum: &i16| {
            let (old, new) = field(&archive.layout, attnum).zip(field(layout, attnum))?;
            (old.bq_type == new.bq_type && new.bq_type != Type::Json)
                .then(|| format!("{} = {}", cell(ROW, old), cell(NEWER, new)))
        };
        if let Some(same) = key.iter().map(same).collect::<Option<Vec<_>>>() {
            part += &format!(
                "\n  AND NOT EXISTS (SELECT 1 FROM {} AS {NEWER} WHERE {})",
                physical.quoted(),
                same.join(" AND ")
            );
        }
        parts.push(part);
    }
    parts.join("\nUNION ALL\n")
}

fn field(layout: &Layout, attnum: i16) -> Option<&Mapped> {
    layout.fields.iter().find(|field| field.attnum == attnum)
}

fn cell(row: &str, field: &Mapped) -> String {
    format!("{row}.{}", quote_identifier(&field.name))
}

fn select(table: &TableRef, layout: &Layout, columns: &[Mapped]) -> String {
    let item = |shown: &Mapped| {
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
            value = format!("SAFE_CAST(CAST({} AS STRING) AS {})", cell(ROW, old), wanted.name());
        } else if let Some(default) =
            layout.defaults.iter().find(|default| (default.attnum, default.bq_type) == (attnum, wanted))
        {
            value = format!("IF({ROW}.{LAST_ATTNUM} < {attnum}, {}, {value})", default.literal);
        }
        format!("{value} AS {}", quote_identifier(&shown.name))
    };
    let items: Vec<_> = columns.iter().map(item).chain([format!("{ROW}.{EXACT}")]).collect();
    format!("SELECT\n  {}\nFROM {} AS {ROW}", items.join(",\n  "), table.quoted())
}
