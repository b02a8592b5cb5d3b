//! The names of the columns that are hidden in the schemas that a table is or was in.

use std::collections::{BTreeSet, HashMap};

use bq_cdc_spec::inherit::{HiddenNames, Inheritance};

use super::subject::Subject;
use crate::pg::changes;
use crate::store::configuration::{self, Entry};

/// Reads those of each set of schemas once.
#[derive(Default)]
pub struct SchemaNames(HashMap<BTreeSet<String>, HiddenNames>);

impl SchemaNames {
    /// What the table hides likewise, by the schemas of these relations.
    pub fn inheritance(&mut self, table: &Subject, relations: &[u32]) -> Inheritance {
        let schemas = relations.iter().copied().flat_map(changes::schemas).collect();
        let names = self.0.entry(schemas).or_insert_with_key(|schemas| {
            let mut names = HiddenNames::default();
            let entries = configuration::read::<Vec<Entry>>("_restricted_in", schemas);
            entries.iter().for_each(|entry| names.add(&entry.observed()));
            names
        });
        names.inheritance(&table.binding())
    }
}
