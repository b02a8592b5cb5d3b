//! GoogleSQL that reads a history as the table that it records. No I/O.
//!
//! The rows say which generation, key and place each has, so a query needs to be told only how
//! today's columns are stored. It stays right while copies begin, end and are abandoned.

mod column;
mod lineage;
mod moves;
mod query;

use bq_cdc_bigquery::TableRef;
use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::schema::TABLEOID;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::column::Column;
pub use self::lineage::Lineage;
pub use self::query::AS_OF_ARGUMENT;
use crate::layout::{Layout, Mapped};
use crate::table::TableState;

/// What follows a history's name in the names of its other objects.
pub const CURRENT: &str = "_current";
pub const VERSIONS: &str = "_versions";
pub const COMPACTED: &str = "_compacted";

/// Of the history's row `h`. It sorts as a replay goes.
pub const PLACE: &str = "ARRAY_TO_STRING(h._etl_sort_keys, '/')";

/// A moment between two commits of a generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cut {
    pub generation: u64,
    pub lsn: Lsn,
}

impl Cut {
    /// The rows whose [`PLACE`] is below this are before the cut.
    pub fn place(self) -> String {
        format!("{:016x}/{:016x}", self.generation, self.lsn.0)
    }
}

/// Which kinds of generation a history may have. Each kind adds steps to its queries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kinds {
    pub keyed: bool,
    pub keyless: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    table: TableRef,
    /// The source's, as they are today.
    pub columns: Vec<Column>,
    /// By attnum. Empty if there is none today.
    pub key: Vec<i16>,
    kinds: Kinds,
}

impl Model {
    /// `None` while the table has no generation.
    pub fn new(table: TableRef, state: &TableState) -> Option<Self> {
        Some(Self {
            table,
            columns: state.layout.shown.iter().map(|shown| Column::new(shown, &state.layout)).collect(),
            key: state.run.as_ref()?.schema.key.clone(),
            kinds: state.kinds,
        })
    }

    /// Adds the column that tells a row's partition in Postgres, if the history has it.
    pub fn with_tableoid(mut self, layout: &Layout) -> Self {
        let field = layout.fields.iter().find(|field| field.attnum == TABLEOID);
        self.columns.extend(field.map(|field| Column::new(field, layout)));
        self
    }

    pub fn shown(&self) -> Vec<Mapped> {
        self.columns.iter().map(Column::shown).collect()
    }
}

/// A function's name may have only 256 ASCII letters, digits and underscores, which a table's need not.
pub fn function_name(bq_name: &str) -> String {
    let fits = |c: char| c.is_ascii_alphanumeric() || c == '_';
    if bq_name.len() <= 250 && bq_name.chars().all(fits) {
        return format!("{bq_name}_as_of");
    }
    let mended: String = bq_name.chars().take(200).map(|c| if fits(c) { c } else { '_' }).collect();
    format!("{mended}_{}_as_of", const_hex::encode(&Sha256::digest(bq_name)[..4]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_a_function_cannot_have_stay_apart() {
        assert_eq!(function_name("orders_2"), "orders_2_as_of");
        let names = ["a-b", "a b", "заказы", "товары", &"x".repeat(251)].map(function_name);
        assert_eq!(std::collections::HashSet::from(names.clone()).len(), names.len());
        assert!(names.iter().all(|name| name.is_ascii() && name.len() <= 256 && name.ends_with("_as_of")));
    }
}
