//! What a relation's replica identity writes to the WAL of a row that is updated or deleted.

use crate::pg::catalog;
use crate::pg::relation::{Attribute, Relation};

pub(super) fn names(attributes: &[Attribute], attnums: &[i16]) -> Vec<String> {
    attributes
        .iter()
        .filter(|attribute| attnums.contains(&attribute.attnum))
        .map(|a| a.name.clone())
        .collect()
}

pub fn logs_whole_rows(leaf: &Relation) -> bool {
    leaf.identity() == b'f'
}

/// Whether the relation's deletes log these columns.
pub fn logs(leaf: &Relation, columns: &[String]) -> bool {
    logged_columns(leaf).is_none_or(|logged| columns.iter().all(|column| logged.contains(column)))
}

/// The columns of the old row that a delete logs; `None` if that is all of them.
pub(super) fn logged_columns(leaf: &Relation) -> Option<Vec<String>> {
    let identity = leaf.identity();
    let is_identity = |index: &catalog::UniqueIndex| match identity {
        b'd' => index.primary && index.immediate,
        b'i' => index.replica_identity,
        _ => false,
    };
    let index = (!logs_whole_rows(leaf))
        .then(|| catalog::unique_indexes(leaf.oid()).into_iter().find(is_identity))?;
    Some(index.map(|index| names(&leaf.attributes(), &index.attnums)).unwrap_or_default())
}
