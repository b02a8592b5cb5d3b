//! The policy tags and row access policies that were last seen on a table's objects.
//!
//! They stand in where BigQuery no longer has them: for a table that was deleted or has moved, and for a column
//! that was not sent for a while. Postgres keeps them past the table's state, in `bq_cdc.protections`.

use bq_cdc_bigquery_types::{Field, RowPolicy, Table as Object};
use bq_cdc_protocol::names;
use bq_cdc_protocol::schema::Schema;
use bq_cdc_protocol::types::Type;
use serde::{Deserialize, Serialize};

use crate::layout::{Mapped, folded};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Protections {
    /// Of a mirror's table or a history. `None` if it has none.
    pub rows: Option<Sighting>,
    pub compacted: Option<Sighting>,
}

impl Protections {
    /// Whether every reader gets the same of these columns from a history as from its compacted table.
    pub fn are_alike(&self, columns: &[Mapped]) -> bool {
        let is_shown = |seen: &Seen| columns.iter().any(|column| Some(column.attnum) == seen.attnum);
        let is_covered = |one: &Option<Sighting>, other: &Option<Sighting>| {
            let has_twin = |seen: &Seen| {
                let mut others = other.iter().flat_map(|other| &other.fields);
                others.any(|twin| twin.attnum == seen.attnum && twin.field.is_protected_like(&seen.field))
            };
            one.as_ref().is_none_or(|one| {
                let mut tagged = one.fields.iter().filter(|seen| seen.field.is_protected());
                one.policies == Some(Vec::new())
                    && tagged.all(|seen| {
                        !seen.field.name.starts_with("_etl_") && (!is_shown(seen) || has_twin(seen))
                    })
            })
        };
        is_covered(&self.rows, &self.compacted) && is_covered(&self.compacted, &self.rows)
    }
}

/// A database's catalog, and a table's OID there. Attnums mean the same only within one.
pub type Relation = (String, u32);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sighting {
    pub relation: Relation,
    /// The public name of the table, with its dataset.
    pub place: String,
    /// The name of the table that was seen.
    pub table: String,
    pub fields: Vec<Seen>,
    /// Tagged columns that earlier tables had.
    pub absent: Vec<Seen>,
    /// `None` if it has some that the sidecar may not read.
    pub policies: Option<Vec<RowPolicy>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    pub attnum: Option<i16>,
    /// The name of its column at the time.
    pub column: String,
    pub field: Field,
}

impl Seen {
    /// The fields of `table`. `columns` has, by field, what is known of its column.
    pub fn all(table: &Object, columns: impl Fn(&str) -> (Option<i16>, Option<String>)) -> Vec<Self> {
        let seen = |actual: &Field| {
            let (attnum, column) = columns(&actual.name);
            let mut field = Field::new(&actual.name, &actual.type_name, actual.mode);
            field.protect_like(actual);
            Self { attnum, column: column.unwrap_or_else(|| actual.name.clone()), field }
        };
        table.fields.iter().map(seen).collect()
    }

    /// What its column would be called in a new table.
    pub fn name(&self) -> String {
        match self.field.name.starts_with("_etl_") {
            true => self.field.name.clone(),
            false => names::column_name(&self.column),
        }
    }
}

impl Sighting {
    /// Whether `old`, one of its own, is the column `new` of a table with the fields `all`.
    fn is_same(&self, old: &Seen, relation: &Relation, new: &Seen, all: &[Seen]) -> bool {
        let attnum = old.attnum.filter(|_| self.relation == *relation);
        match attnum.filter(|&attnum| all.iter().any(|seen| seen.attnum == Some(attnum))) {
            Some(attnum) => new.attnum == Some(attnum),
            None => folded(&old.name()) == folded(&new.name()),
        }
    }

    fn tagged(&self) -> impl Iterator<Item = &Seen> {
        self.fields.iter().rev().chain(&self.absent).filter(|seen| seen.field.is_protected())
    }

    /// The protected field that the column `new` once had, in a table with the fields `all`.
    pub fn tag_of(&self, relation: &Relation, new: &Seen, all: &[Seen]) -> Option<&Field> {
        self.tagged().find(|old| self.is_same(old, relation, new, all)).map(|old| &old.field)
    }

    /// A protected field that was absent at a swap or a restore, and whose name no column of `all` has. If that column
    /// has been renamed, nothing says which it is. Columns that come with the swap itself go by their names.
    pub fn untraceable(&self, relation: &Relation, all: &[Seen]) -> Option<&Field> {
        let lacks_attnum =
            |old: &Seen| self.relation.0 != relation.0 || self.relation == *relation && old.attnum.is_none();
        let is_named = |old: &Seen| all.iter().any(|new| self.is_same(old, relation, new, all));
        self.absent.iter().find(|old| lacks_attnum(old) && !is_named(old)).map(|old| &old.field)
    }

    /// Its fields with their attnums, as far as those mean anything for this relation.
    pub fn attnums(&self, relation: &Relation) -> Vec<(i16, String)> {
        let known = self.fields.iter().filter(|_| self.relation == *relation);
        known.filter_map(|seen| Some((seen.attnum?, seen.field.name.clone()))).collect()
    }

    /// Those of a history's `existing` fields that held the schema's columns, if it is of the same relation.
    pub fn mapped(&self, relation: &Relation, schema: &Schema, existing: &[Field]) -> Option<Vec<Mapped>> {
        let mapped = |Seen { attnum, column, field }: &Seen| {
            existing
                .iter()
                .find(|found| (&found.name, &found.type_name) == (&field.name, &field.type_name))?;
            let attnum = attnum.filter(|&attnum| schema.column(attnum).is_some())?;
            let bq_type = Type::find(&field.type_name)?;
            let is_last =
                self.fields.iter().rfind(|seen| seen.attnum == Some(attnum))?.field.name == field.name;
            let source_name = if is_last { column } else { &field.name }.clone();
            Some(Mapped { attnum, source_name, bq_type, name: field.name.clone() })
        };
        (self.relation == *relation).then(|| self.fields.iter().filter_map(mapped).collect())
    }

    /// What to remember once this is seen after `earlier`. `None` if nothing is protected.
    pub fn after(mut self, earlier: Option<&Self>) -> Option<Self> {
        if let Some(earlier) = earlier {
            let has_attnums =
                earlier.relation == self.relation && self.fields.iter().any(|new| new.attnum.is_some());
            let is_present = |old: &Seen| match old.attnum.filter(|_| has_attnums) {
                Some(attnum) => self.fields.iter().any(|new| new.attnum == Some(attnum)),
                None => self.fields.iter().any(|new| earlier.is_same(old, &self.relation, new, &self.fields)),
            };
            let kept = |old: &Seen| Seen {
                attnum: old.attnum.filter(|_| earlier.relation == self.relation),
                ..old.clone()
            };
            self.absent = earlier.tagged().filter(|old| !is_present(old)).map(kept).collect();
        }
        (self.tagged().next().is_some() || self.policies != Some(Vec::new())).then_some(self)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A name that ends in `!` is tagged.
    fn sighting(oid: u32, columns: &[(i16, &str)]) -> Sighting {
        let seen = |&(attnum, name): &(i16, &str)| {
            let (column, tags) = name.strip_suffix('!').map_or((name, vec![]), |name| (name, vec!["tag"]));
            let field = json!({"name": column, "type": "STRING", "policyTags": {"names": tags}});
            Seen {
                attnum: Some(attnum),
                column: column.into(),
                field: serde_json::from_value(field).unwrap(),
            }
        };
        let fields = columns.iter().map(seen).collect();
        let relation = (String::new(), oid);
        Sighting {
            relation,
            place: "d.t".into(),
            table: "t".into(),
            fields,
            absent: Vec::new(),
            policies: Some(Vec::new()),
        }
    }

    fn tagged(old: &Sighting, new: &Sighting) -> Vec<String> {
        let has_tag = |seen: &&Seen| old.tag_of(&new.relation, seen, &new.fields).is_some();
        new.fields.iter().filter(has_tag).map(|seen| seen.column.clone()).collect()
    }

    #[test]
    fn a_tag_goes_by_attnum_in_the_same_table_and_by_name_in_another() {
        let old = sighting(1, &[(1, "a!"), (2, "b")]);
        assert_eq!(tagged(&old, &sighting(1, &[(1, "b"), (2, "a")])), ["b"]);
        assert_eq!(tagged(&old, &sighting(2, &[(1, "b"), (2, "A")])), ["A"]);
        assert_eq!(tagged(&old, &sighting(1, &[(2, "b"), (3, "a")])), ["a"]);
    }

    #[test]
    fn a_tag_outlasts_its_columns_absence_but_not_its_own_removal() {
        let first = sighting(1, &[(1, "a!"), (2, "b")]);
        let without = sighting(1, &[(2, "b")]).after(Some(&first)).unwrap();
        assert_eq!(tagged(&without, &sighting(1, &[(1, "c"), (2, "b")])), ["c"]);
        assert_eq!(sighting(1, &[(1, "a"), (2, "b")]).after(Some(&without)), None);
    }
}
