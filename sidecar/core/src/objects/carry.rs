//! Carries what users have set on a table over to the one that replaces it: policy tags, row access policies, grants,
//! labels and descriptions.
//!
//! It is done twice. The first time is before the new table has a row, and the second just before it takes the old
//! one's place, since filling it may have taken hours. Any failure leaves the old table where it is.

use bq_cdc_bigquery_types::{Grants, RowPolicy, Table as Object};
use bq_cdc_protocol::message::Problem;

use super::ancestry::{self, Ancestry};
use super::cache::{Call, Objects, Step, refused_policy};
use super::definition::{self, Owner};
use crate::failure::Pending;
use crate::googlesql::history::COMPACTED;
use crate::googlesql::mirror;
use crate::state::{Legacy, Physical, TableState};

impl Objects {
    /// What is set on a table, read afresh for each `occasion`. A mirror's `view` tells its columns' names.
    pub fn legacy(&mut self, name: &str, view: Option<&Object>, occasion: &str) -> Step<Option<Legacy>> {
        self.refresh(name, occasion);
        let Some(table) = self.get_any(name)?.filter(|table| Owner::of_object(table).is_some()) else {
            return Ok(None);
        };
        let aliases = view.and_then(|view| view.view.as_deref()).map(mirror::aliases).unwrap_or_default();
        Ok(Some(Legacy {
            name: name.into(),
            table,
            aliases,
            policies: self.policies(name)?,
            grants: self.grants(name)?,
        }))
    }

    /// Makes the table `heir` serve as `wanted`, with all that the legacy has.
    pub fn pass_on(
        &mut self,
        legacy: &Legacy,
        ancestry: &Ancestry,
        heir: &str,
        mut wanted: Object,
    ) -> Step<()> {
        ancestry.endow(&legacy.table, &mut wanted);
        self.put(heir, &wanted)?;
        if !legacy.policies.is_empty() {
            self.pass_policies_on(legacy, ancestry, heir)?;
        }
        let present = self.grants(heir)?;
        if present.bindings == legacy.grants.bindings {
            return Ok(());
        }
        let grants = Grants { etag: present.etag, bindings: legacy.grants.bindings.clone() };
        Err(Pending::Action(Call::SetGrants(self.table.object(heir), Box::new(grants))))
    }

    /// Each policy lets someone see more, so the heir is left with no others.
    fn pass_policies_on(&mut self, legacy: &Legacy, ancestry: &Ancestry, heir: &str) -> Step<()> {
        let (present, name) = (self.policies(heir)?, self.table.object(heir));
        for policy in &legacy.policies {
            let by_hand =
                || present.iter().find(|found| found.id == policy.id).map(|found| found.predicate.clone());
            let Some(predicate) = ancestry.translate(&legacy.table, policy).or_else(by_hand) else {
                return Err(refused_policy(
                    &name,
                    policy,
                    "it names a column that is gone or has been renamed",
                )
                .into());
            };
            let wanted = RowPolicy { predicate, ..policy.clone() };
            if !present.contains(&wanted) {
                return Err(Pending::Action(Call::PutPolicy(name, Box::new(wanted))));
            }
        }
        match present.into_iter().find(|found| legacy.policies.iter().all(|policy| policy.id != found.id)) {
            Some(extra) => Err(Pending::Action(Call::DeletePolicy(name, extra.id))),
            None => Ok(()),
        }
    }

    /// Gives the physical table what its predecessor has, if it has one.
    pub(super) fn succeed(&mut self, state: &TableState, physical: &Physical, wanted: &Object) -> Step<()> {
        let (public, carrying) = (self.table.public_table(), &state.carrying);
        let view = self.get(&public.table)?.filter(|_| self.table.is_mirror());
        let shown = view.as_ref().and_then(|view| definition::shown_table(&public, view));
        let donor = shown.or_else(|| Some(carrying.donor.as_ref()?.name.clone()));
        let occasion = format!("{} {}", physical.name, physical.created);
        let legacy = match donor.filter(|donor| *donor != physical.name) {
            Some(donor) => self.legacy(&donor, view.as_ref(), &occasion)?,
            None => None,
        };
        let Some(legacy) = legacy.or_else(|| carrying.bequests.get(&public.table).cloned()) else {
            return Ok(());
        };
        let old = carrying
            .donor
            .as_ref()
            .filter(|donor| donor.name == legacy.name)
            .map_or(&[][..], |donor| &donor.fields);
        let ancestry = Ancestry::between(&legacy, old, wanted, &state.layout.field_names());
        if old.is_empty() && !physical.created {
            ancestry.check(&legacy.name, legacy.table.fields.iter(), wanted.fields.iter())?;
        }
        self.pass_on(&legacy, &ancestry, &physical.name, wanted.clone())
    }

    /// Makes the physical table serve as `wanted`. A field that it gains is protected as those are that it continues.
    pub(super) fn grow(&mut self, state: &TableState, physical: &Physical, mut wanted: Object) -> Step<()> {
        let name = physical.name.as_str();
        if let Some(actual) = self.get(name)?.filter(|_| !self.is_listed(name)) {
            let ancestry = Ancestry::within(&actual, &state.layout);
            let gained: Vec<_> = definition::missing_fields(&actual, &wanted).cloned().collect();
            if !gained.is_empty() && self.refresh(name, &format!("{} fields", wanted.fields.len())) {
                return self.grow(state, physical, wanted);
            } else if !physical.created {
                let is_unknown =
                    |field: &&_| !wanted.fields.iter().any(|wanted| definition::is_same(wanted, field));
                ancestry.check(name, actual.fields.iter().filter(is_unknown), gained.iter())?;
            }
            ancestry.endow_columns(&actual, &mut wanted);
            for new in gained.iter().filter(|_| !self.table.is_mirror()) {
                let ancestors: Vec<_> = ancestry.ancestors(&new.name).cloned().collect();
                if !ancestors.is_empty() {
                    self.table.edit(|state| state.carrying.unguarded.insert(new.name.clone(), ancestors));
                }
            }
        }
        self.put(name, &wanted)?;
        self.widen_policies(name)
    }

    /// Has a history's policies look at its new fields too, before a row has a value in one.
    fn widen_policies(&mut self, name: &str) -> Step<()> {
        for (new, ancestors) in self.table.state(|state| state.carrying.unguarded.clone()) {
            let (table, reference) = (self.get(name)?.unwrap_or_default(), self.table.object(name));
            for policy in self.policies(name)? {
                let Some(predicate) = ancestry::widen(&table, &policy, &new, &ancestors) else {
                    let message = format!(
                        "the row access policy {} of {reference} names a column that new rows have in the field {new}",
                        policy.id
                    );
                    return Err(Problem::new(
                        message,
                        format!("Change the policy so that it names {new} too."),
                    )
                    .into());
                };
                if predicate != policy.predicate {
                    return Err(Pending::Action(Call::PutPolicy(
                        reference,
                        Box::new(RowPolicy { predicate, ..policy }),
                    )));
                }
            }
            self.table.edit(|state| state.carrying.unguarded.remove(&new));
        }
        Ok(())
    }

    /// Makes a view serve as `wanted`. A new query clears its columns' descriptions, so they are stored meanwhile.
    pub fn put_view(&mut self, name: &str, wanted: &Object) -> Step<()> {
        let is_changing = |actual: &Object| !self.is_listed(name) && actual.view != wanted.view;
        if let Some(actual) = self.get(name)?.filter(is_changing) {
            let users = definition::users_descriptions(&actual, wanted);
            if !users.is_empty() {
                self.table
                    .edit(|state| state.carrying.descriptions.entry(name.into()).or_default().extend(users));
            }
        }
        let Some(saved) = self.table.state(|state| state.carrying.descriptions.get(name).cloned()) else {
            return self.put(name, wanted);
        };
        self.put(name, &self.table.state(|state| definition::described(wanted, saved, &state.layout)))?;
        self.table.edit(|state| state.carrying.descriptions.remove(name));
        Ok(())
    }

    /// Stores what is set on the tables under this table's names, which are about to be deleted.
    pub fn take_bequests(&mut self) -> Step<()> {
        let public = self.table.public_table();
        let view = self.get_any(&public.table)?.filter(|object| object.view.is_some());
        let shown = view.as_ref().and_then(|view| definition::shown_table(&public, view));
        let compacted = format!("{}{COMPACTED}", public.table);
        for (known_as, name, view) in [
            (&public.table, shown.as_ref().unwrap_or(&public.table), view.as_ref()),
            (&compacted, &compacted, None),
        ] {
            if let Some(legacy) = self.legacy(name, view, "deletion")? {
                self.table.edit(|state| state.carrying.bequests.insert(known_as.clone(), legacy));
            }
        }
        self.require_stored()
    }
}
