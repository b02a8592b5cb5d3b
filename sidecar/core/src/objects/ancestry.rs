//! Which column of a table continues which earlier one, and what it therefore takes over.

use bq_cdc_bigquery_types::{Field, RowPolicy, Table as Object, quote_identifier};
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::names;
use bq_cdc_protocol::naming::candidates;

use super::definition::is_own_label;
use crate::googlesql::predicate::Predicate;
use crate::layout::{Layout, Mapped, folded};
use crate::state::Legacy;

/// Pairs of an old field and a new one. Those that are known to be one column come before mere namesakes.
pub struct Ancestry(Vec<(String, String)>);

fn field<'a>(table: &'a Object, name: &str) -> Option<&'a Field> {
    let exact = table.fields.iter().find(|field| field.name == name);
    exact.or_else(|| table.fields.iter().find(|field| folded(&field.name) == folded(name)))
}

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
        let Self(mut pairs) = Self::of_columns(old, new);
        for old in &legacy.table.fields {
            if pairs.iter().all(|pair| pair.0 != old.name) {
                let namesake = field(heir, legacy.aliases.get(&old.name).unwrap_or(&old.name));
                pairs.extend(namesake.map(|new| (old.name.clone(), new.name.clone())));
            }
        }
        Self(pairs)
    }

    /// For the fields that a table is about to gain, as a history does for a column that is renamed or retyped.
    pub fn within(actual: &Object, layout: &Layout) -> Self {
        let present: std::collections::HashSet<_> = actual.fields.iter().map(|field| &field.name).collect();
        let mut pairs = Vec::new();
        for new in layout
            .fields
            .iter()
            .filter(|new| !present.contains(&new.name) && field(actual, &new.name).is_none())
        {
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
            let unknown = candidates(&base).map_while(|name| Some(&field(actual, &name)?.name));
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

    fn heir(&self, old: &str) -> Option<&String> {
        self.0.iter().find(|pair| pair.0 == old).map(|pair| &pair.1)
    }

    /// Gives a column the policy tag of its ancestors.
    pub fn protect(&self, donor: &Object, new: &mut Field) {
        let tagged =
            self.ancestors(&new.name).filter_map(|old| field(donor, old)).find(|old| old.is_protected());
        tagged.inspect(|old| new.protect_like(old));
    }

    /// Gives the columns their ancestors' tags, and their descriptions unless the source has a comment.
    pub fn endow_columns(&self, donor: &Object, heir: &mut Object) {
        for new in &mut heir.fields {
            self.protect(donor, new);
            let described = self.ancestors(&new.name).find_map(|old| field(donor, old)?.description());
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

    /// For where columns are matched by name alone: a new one may be a protected one under another name.
    /// `old` are the donor's fields that nothing else accounts for, and `new` the heir's.
    pub fn check<'a>(
        &self,
        donor: &str,
        mut old: impl Iterator<Item = &'a Field>,
        mut new: impl Iterator<Item = &'a Field>,
    ) -> Result<(), Problem> {
        let lost = old.find(|old| old.is_protected() && self.heir(&old.name).is_none());
        let gained =
            new.find(|new| !new.name.starts_with("_etl_") && self.ancestors(&new.name).next().is_none());
        let Some((Field { name: lost, .. }, Field { name: gained, type_name, .. })) = lost.zip(gained) else {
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

/// The predicate of a history's policy, once rows have a column in the field `new` that they had in `ancestors`.
/// `None` if it cannot be rewritten so.
pub fn widen(table: &Object, policy: &RowPolicy, new: &str, ancestors: &[String]) -> Option<String> {
    let predicate = Predicate::new(&policy.predicate);
    let Some(old) = ancestors.iter().find(|old| predicate.names(old)).filter(|_| !predicate.names(new))
    else {
        return Some(policy.predicate.clone());
    };
    if field(table, old)?.type_name != field(table, new)?.type_name {
        return None;
    }
    predicate.replacing(&[(old, format!("COALESCE({}, {})", quote_identifier(old), quote_identifier(new)))])
}
