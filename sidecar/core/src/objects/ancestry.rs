//! Which column of a table continues which earlier one, and what it therefore takes over.

use std::collections::BTreeMap;

use bq_cdc_bigquery_types::{Field, Grants, RowPolicy, Table as Object, quote_identifier};
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::names;
use bq_cdc_protocol::naming::candidates;

use super::definition::is_own_label;
use crate::googlesql::predicate::Predicate;
use crate::layout::{Layout, Mapped, named_field};

/// All that is set on a table that another is to replace.
pub struct Legacy {
    pub name: String,
    pub table: Object,
    /// By field, the name that its column has now, if that is known.
    pub aliases: BTreeMap<String, String>,
    pub policies: Vec<RowPolicy>,
    pub grants: Grants,
}

/// Pairs of an old field and a new one. Those that are known to be one column come before mere namesakes.
#[derive(Clone)]
pub struct Ancestry(Vec<(String, String)>);

impl Ancestry {
    /// `old` and `new` are fields with their columns' attnums.
    pub fn of_columns(old: &[(i16, String)], new: &[(i16, String)]) -> Self {
        let same = |(attnum, name): &(i16, String)| {
            Some((name.clone(), new.iter().find(|new| new.0 == *attnum)?.1.clone()))
        };
        Self(old.iter().filter_map(same).collect())
    }

    /// From one table to another: by attnum as far as those are known, and otherwise by name.
    pub fn between(legacy: &Legacy, old: &[(i16, String)], heir: &Object, new: &[(i16, String)]) -> Self {
        Self::of_columns(old, new).by_name(&legacy.table, &legacy.aliases, heir)
    }

    /// Adds the fields that are in both tables.
    pub fn and_namesakes(mut self, donor: &Object, heir: &Object) -> Self {
        self.0.splice(..0, Self(Vec::new()).by_name(donor, &BTreeMap::new(), heir).0);
        self
    }

    fn by_name(mut self, donor: &Object, aliases: &BTreeMap<String, String>, heir: &Object) -> Self {
        for old in &donor.fields {
            if self.heir(&old.name).is_none() {
                let namesake = named_field(heir, aliases.get(&old.name).unwrap_or(&old.name));
                self.0.extend(namesake.map(|new| (old.name.clone(), new.name.clone())));
            }
        }
        self
    }

    /// Leaves the pairs of these old fields.
    pub fn only_of(mut self, old: &[&String]) -> Self {
        self.0.retain(|pair| old.contains(&&pair.0));
        self
    }

    /// For some fields of one table, such as those that a history gains for a column that is renamed or retyped.
    pub fn within(actual: &Object, layout: &Layout, fields: &[&Mapped]) -> Self {
        let mut pairs = Vec::new();
        for new in fields {
            let is_renamed = |old: &Mapped| {
                layout
                    .fields
                    .iter()
                    .any(|other| other.attnum == old.attnum && other.source_name != old.source_name)
            };
            let same = layout.fields.iter().filter(|old| old.attnum == new.attnum);
            let dropped =
                layout.fields.iter().filter(|old| old.source_name == new.source_name && !is_renamed(old));
            let base = names::column_name(&new.source_name);
            let unknown = candidates(&base).map_while(|name| Some(&named_field(actual, &name)?.name));
            let unknown = unknown.filter(|name| layout.fields.iter().all(|known| known.name != **name));
            let ancestors: Vec<_> = same.chain(dropped).map(|old| &old.name).chain(unknown).collect();
            // The latest first.
            let latest = actual.fields.iter().rev().filter(|old| ancestors.contains(&&old.name));
            pairs.extend(latest.map(|old| (old.name.clone(), new.name.clone())));
        }
        Self(pairs)
    }

    pub fn ancestors(&self, new: &str) -> impl Iterator<Item = &String> {
        self.0.iter().filter(move |pair| pair.1 == new).map(|pair| &pair.0)
    }

    pub fn heir(&self, old: &str) -> Option<&String> {
        self.0.iter().find(|pair| pair.0 == old).map(|pair| &pair.1)
    }

    /// Gives a column the policy tag of its ancestors, unless one has been chosen for it.
    pub fn protect(&self, donor: &Object, new: &mut Field) {
        let tagged = self
            .ancestors(&new.name)
            .filter_map(|old| named_field(donor, old))
            .find(|old| old.is_protected());
        tagged.filter(|_| !new.is_protected()).inspect(|old| new.protect_like(old));
    }

    /// Gives the columns their ancestors' tags, and their descriptions unless the source has a comment.
    pub fn endow_columns(&self, donor: &Object, heir: &mut Object) {
        for new in &mut heir.fields {
            self.protect(donor, new);
            let described = self.ancestors(&new.name).find_map(|old| named_field(donor, old)?.description());
            if let Some(description) = described.filter(|_| new.description().is_none()) {
                new.set_description(description);
            }
        }
    }

    /// As [`Self::endow_columns`], and also what is set on the table as a whole.
    pub fn endow(&self, donor: &Object, heir: &mut Object) {
        self.endow_columns(donor, heir);
        heir.labels.extend(donor.labels.clone().into_iter().filter(|(name, _)| !is_own_label(name)));
        heir.description = heir.description.take().or_else(|| donor.description.clone());
        heir.extras.extend(donor.extras.clone());
    }

    /// For where columns are matched by name alone: a protected one, and an open new one that may be it under another
    /// name. That is so if the protected name is gone, or if it now comes after a new column of its type.
    pub fn doubt<'a>(&self, old: &'a Object, new: &'a Object) -> Option<(&'a Field, &'a Field)> {
        let is_users = |field: &&Field| !field.name.starts_with("_etl_");
        let is_gained =
            |new: &&Field| is_users(new) && !new.is_protected() && self.ancestors(&new.name).next().is_none();
        let suspect = |old: &Field| match self.heir(&old.name) {
            None => new.fields.iter().find(is_gained),
            Some(heir) => {
                let before = new.fields.iter().take_while(|new| new.name != *heir);
                before.filter(|new| new.type_name == old.type_name).find(is_gained)
            }
        };
        let mut protected = old.fields.iter().filter(is_users).filter(|old| old.is_protected());
        protected.find_map(|old| Some((old, suspect(old)?)))
    }

    /// Fails on such a doubt.
    pub fn check(&self, donor: &str, old: &Object, new: &Object) -> Result<(), Problem> {
        let Some((Field { name: lost, .. }, Field { name: gained, type_name, .. })) = self.doubt(old, new)
        else {
            return Ok(());
        };
        Err(Problem::new(
            format!(
                "the column {lost} of {donor} has a policy tag, and the new column {gained} may be that one under another name"
            ),
            format!(
                "In BigQuery, add the column {gained} {type_name} to {donor}, with the tag if it needs one."
            ),
        ))
    }

    /// The policy's predicate for the heir. `None` if it names a column that is gone, or cannot be rewritten.
    pub fn translate(&self, donor: &Object, policy: &RowPolicy) -> Option<String> {
        let (predicate, mut renamed) = (Predicate::new(&policy.predicate), Vec::new());
        for old in donor.fields.iter().filter(|old| predicate.names(&old.name)) {
            let new = self.heir(&old.name)?;
            renamed.extend((*new != old.name).then(|| (old.name.as_str(), quote_identifier(new))));
        }
        predicate.replacing(&renamed)
    }
}

/// A policy's predicate, once rows have a column in the field `new` that they had in `old`.
/// `None` if it cannot be rewritten so.
pub fn widen(table: &Object, policy: &RowPolicy, old: &str, new: &str) -> Option<String> {
    let predicate = Predicate::new(&policy.predicate);
    if predicate.names(new) {
        return Some(policy.predicate.clone());
    }
    if named_field(table, old)?.type_name != named_field(table, new)?.type_name {
        return None;
    }
    predicate.replacing(&[(old, format!("COALESCE({}, {})", quote_identifier(old), quote_identifier(new)))])
}
