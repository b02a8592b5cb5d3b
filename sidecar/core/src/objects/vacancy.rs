//! Looks after the fields that new rows leave empty, because their column has moved to another field or is gone.
//!
//! A row access policy that names such a field would see NULL in it, and might let everyone read those rows.

use std::collections::{BTreeSet, HashSet};

use bq_cdc_bigquery_types::{RowPolicy, Table as Object, TableRef};
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::schema::Schema;

use super::ancestry::{self, Ancestry};
use super::cache::{Call, Objects, Step};
use crate::failure::Pending;
use crate::googlesql::predicate::Predicate;
use crate::layout::{Layout, Mapped, folded};

impl Objects {
    /// Comes before rows of this schema are written to the table `name`.
    pub(super) fn guard_vacant_fields(&mut self, name: &str, layout: &Layout, schema: &Schema) -> Step<()> {
        let (actual, mode) = (self.get(name)?.unwrap_or_default(), self.table.choices.mode);
        let filled: Vec<_> =
            schema.columns.iter().filter_map(|column| layout.field(column, schema, mode)).collect();
        let later = layout.fields.iter().filter(|field| field.attnum > schema.last_attnum);
        let used: HashSet<_> = filled.iter().copied().chain(later).map(|field| folded(&field.name)).collect();
        let is_vacant = |name: &&String| !name.starts_with("_etl_") && !used.contains(&folded(name));
        let vacant: BTreeSet<_> =
            actual.fields.iter().map(|field| &field.name).filter(is_vacant).cloned().collect();
        let guarded = self.table.state(|state| state.carrying.vacant.clone());
        let new: Vec<_> = vacant.difference(&guarded).collect();
        if !new.is_empty() {
            if self.refresh(name, "vacancy") {
                return self.guard_vacant_fields(name, layout, schema);
            }
            self.hand_down(name, &actual, &new, layout, &filled)?;
        }
        if vacant != guarded {
            self.table.edit(|state| state.carrying.vacant = vacant);
        }
        Ok(())
    }

    /// Gives the tags and the policies of the `vacant` fields to those that have their columns now.
    fn hand_down(
        &mut self,
        name: &str,
        actual: &Object,
        vacant: &[&String],
        layout: &Layout,
        filled: &[&Mapped],
    ) -> Step<()> {
        let (policies, reference) = (self.policies(name)?, self.table.object(name));
        if policies.is_empty() && !actual.fields.iter().any(|field| field.is_protected()) {
            return Ok(());
        }
        let ancestry = Ancestry::within(actual, layout, filled).only_of(vacant);
        let mut wanted = actual.clone();
        wanted
            .fields
            .iter_mut()
            .filter(|field| !field.is_protected())
            .for_each(|field| ancestry.protect(actual, field));
        self.put(name, &wanted)?;
        for policy in policies {
            for old in vacant.iter().filter(|old| Predicate::new(&policy.predicate).names(old)) {
                let new = ancestry.heir(old);
                let predicate = new.and_then(|new| ancestry::widen(actual, &policy, old, new));
                let predicate = predicate.ok_or_else(|| unguarded(&reference, &policy, old, new))?;
                if predicate != policy.predicate {
                    let widened = Box::new(RowPolicy { predicate, ..policy });
                    return Err(Pending::Action(Call::PutPolicy(reference, widened)));
                }
            }
        }
        Ok(())
    }
}

fn unguarded(table: &TableRef, policy: &RowPolicy, old: &str, new: Option<&String>) -> Problem {
    let hint = match new {
        Some(new) => format!("Change the policy so that it names {new} too, where they have that column."),
        None => "Change the policy so that it does not name that field, or drop it.".into(),
    };
    let message = format!(
        "the row access policy {} of {table} names the field {old}, which new rows leave empty",
        policy.id
    );
    Problem::new(message, hint + " No change is lost meanwhile.")
}
