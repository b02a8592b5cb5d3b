//! Whether a change to a table's definition has changed its contents without any row event.
//!
//! Each check gives the reason if rows that were written before no longer say what the source holds.

use bq_cdc_protocol::schema::{Column, Kind, RelationInfo, Schema, TYPES_CHANGED, has_altered};

use super::kept::without;
use super::repairs::Damage;
use crate::encode::literal;

pub fn check_schema(old: &Schema, new: &Schema) -> Result<(), String> {
    if old.key != new.key {
        return Err("Its key changed.".into());
    } else if old.identity != new.identity {
        return Err("Its replica identity changed.".into());
    }
    let has_appeared = |column: &&Column| {
        (1..=old.last_attnum).contains(&column.attnum) && old.column(column.attnum).is_none()
    };
    if let Some(column) = new.columns.iter().find(has_appeared) {
        return Err(format!("Column \"{}\" is no longer excluded.", column.name));
    }
    let is_same = |old: &Column, new: &Column| match (old.kind, new.kind) {
        _ if old.bq_type != new.bq_type => false,
        // A change that rounds the values also rewrites the table, which the decoder reports.
        (Kind::Numeric { .. }, Kind::Numeric { .. }) => true,
        // Likewise for one with USING.
        (old, new) => old == new || is_widened(old, new),
    };
    match new.columns.iter().find(|column| old.column(column.attnum).is_some_and(|was| !is_same(was, column)))
    {
        Some(column) => Err(format!("The type of column \"{}\" changed.", column.name)),
        None => Ok(()),
    }
}

/// Whether both are integers that travel in the same way, as numbers or as text, and the new one is wider.
fn is_widened(old: Kind, new: Kind) -> bool {
    let by_width = [Kind::Int2, Kind::Int4, Kind::Int8];
    let as_text = [21, 23, 20].map(|type_oid| Kind::Other { type_oid });
    [by_width, as_text]
        .iter()
        .any(|kinds| kinds.iter().skip_while(|&&kind| kind != old).any(|&kind| kind == new))
}

/// Gives the partitions whose rows have come or gone. `fresh` are those that were empty when they were attached.
pub fn check_relation(
    old: &RelationInfo,
    new: &RelationInfo,
    fresh: &[u32],
    keep_detached: bool,
) -> Result<Damage, String> {
    let damage = Damage::between(old, new, fresh, keep_detached);
    let files = |relation_info: &RelationInfo| {
        relation_info.leaves.iter().copied().zip(relation_info.files.iter().copied()).collect::<Vec<_>>()
    };
    if has_altered(&old.type_fingerprints, &new.type_fingerprints) {
        Err(TYPES_CHANGED.into())
    } else if !without(&damage.came, &new.leaves).is_empty() {
        Err("A partition with partitions of its own was detached and attached again.".into())
    } else if old.last_attnum != new.last_attnum && !damage.came.is_empty() {
        // That partition's default for the column would pass for the table's.
        Err("It gained a column and a partition with rows in one transaction.".into())
    } else if old.last_attnum != new.last_attnum && has_altered(&files(old), &files(new)) {
        // CLUSTER writes an added column's default into the rows, and forgets that there was one.
        Err("It gained a column and a new file in one transaction.".into())
    } else {
        Ok(damage)
    }
}

/// Whether the way from one description to another takes neither a copy nor a repair.
pub fn is_harmless(old: (&Schema, &RelationInfo), new: (&Schema, &RelationInfo)) -> bool {
    check_schema(old.0, new.0).is_ok()
        && check_relation(old.1, new.1, &[], false).is_ok_and(|damage| damage.is_empty())
}

/// The columns that were added with a constant default, and that default in GoogleSQL if it has such a form.
pub fn new_defaults<'a>(old: &Schema, new: &'a Schema) -> Vec<(&'a Column, Option<String>)> {
    let added =
        new.columns.iter().filter(|column| column.attnum > old.last_attnum && column.missing.is_some());
    added.map(|column| (column, literal(column))).collect()
}
