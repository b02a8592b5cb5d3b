//! Whether a change to a table's definition has changed its contents without any row event. No I/O.

use bq_cdc_protocol::schema::{Kind, Makeup, Schema};

use crate::encode::literal;
use crate::layout::Type;

/// Gives the reason if rows written under `old` no longer say what the source holds.
pub fn check_schema(old: &Schema, new: &Schema) -> Result<(), String> {
    if old.key != new.key {
        return Err("Its key changed.".into());
    } else if old.identity != new.identity {
        return Err("Its replica identity changed.".into());
    }
    let is_same = |old: Kind, new: Kind| match (old, new) {
        // A change that rounds the values also rewrites the table, which the decoder reports.
        (Kind::Numeric { .. }, Kind::Numeric { .. }) => Type::of(old) == Type::of(new),
        _ => old == new,
    };
    match new
        .columns
        .iter()
        .find(|column| old.column(column.attnum).is_some_and(|was| !is_same(was.kind, column.kind)))
    {
        Some(column) => Err(format!("The type of column \"{}\" changed.", column.name)),
        None => Ok(()),
    }
}

pub fn check_makeup(old: &Makeup, new: &Makeup) -> Result<(), String> {
    match old.leaves == new.leaves {
        true => Ok(()),
        false => Err("Its partitions changed.".into()),
    }
}

/// For each added column with a constant default, its attnum and what a mirror's older rows show.
pub fn new_defaults(old: &Schema, new: &Schema) -> Result<Vec<(i16, String)>, String> {
    let added = new.columns.iter().filter(|column| column.attnum > old.last_attnum);
    let defaults = added.filter_map(|column| Some((column, literal(column.kind, column.missing.as_ref()?))));
    defaults
        .map(|(column, literal)| match literal {
            Some(literal) => Ok((column.attnum, literal)),
            None => {
                Err(format!("Column \"{}\" was added with a default that a view cannot show.", column.name))
            }
        })
        .collect()
}
