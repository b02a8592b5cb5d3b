//! The query of a mirror's view.
//!
//! It carries what a physical table cannot: renames, drops, the default of an added column, and
//! the rows of partitions that only an archive still has.

use bq_cdc_bigquery_types::{TableRef, quote_identifier};
use bq_cdc_protocol::schema::TABLEOID;
use bq_cdc_protocol::types::Type;

use crate::layout::{EXACT, LAST_ATTNUM, Layout, Mapped};
use crate::state::Archive;

// No source column can have these names, so they hide none.
const ROW: &str = "_etl_row";
const NEWER: &str = "_etl_newer";

/// `key` is the attnums of the table's key.
pub fn query(physical: &TableRef, layout: &Layout, key: &[i16], archives: &[Archive]) -> String {
    let named = |name: &str| TableRef { table: name.into(), ..physical.clone() };
    let mut parts = vec![select(physical, layout, &layout.shown)];
    for (age, archive) in archives.iter().enumerate() {
        let Some(is_kept) = is_kept(ROW, archive) else { continue };
        let mut part = select(&named(&archive.name), &archive.layout, &layout.shown);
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
        .then(|| format!("{} = {}", cell(ROW, old), cell(NEWER, new)))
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
