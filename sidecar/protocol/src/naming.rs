//! How the columns of one table get distinct names in BigQuery.

use std::collections::HashSet;

use crate::names;
use crate::schema::Column;

/// BigQuery compares column names ignoring case.
pub fn folded(name: &str) -> String {
    name.to_uppercase().to_lowercase()
}

/// `base`, `base_2`, `base_3` and so on.
pub fn candidates(base: &str) -> impl Iterator<Item = String> {
    std::iter::once(base.into()).chain((2..).map(move |n| names::column_name(&format!("{base}_{n}"))))
}

pub fn free_name<'a>(source_name: &str, taken: impl Iterator<Item = &'a String>) -> String {
    let taken: HashSet<_> = taken.map(|name| folded(name)).collect();
    candidates(&names::column_name(source_name))
        .find(|name| !taken.contains(&folded(name)))
        .unwrap_or_default()
}

/// Columns whose names need no mending choose first, so that they keep them.
pub fn in_naming_order(columns: &[Column]) -> Vec<&Column> {
    let mut columns: Vec<_> = columns.iter().collect();
    columns.sort_by_cached_key(|column| names::column_name(&column.name) != column.name);
    columns
}
