//! Carries what users have set on a table over to the one that replaces it: policy tags, row access policies, grants,
//! labels and descriptions.
//!
//! It is done twice. The first time is before the new table has a row, and the second just before it takes the old
//! one's place, since filling it may have taken hours. Any failure leaves the old table where it is.

use std::collections::HashSet;

use bq_cdc_bigquery_types::{Grants, RowPolicy, Table as Object};
use bq_cdc_protocol::message::Problem;

use super::ancestry::{Ancestry, Legacy};
use super::cache::{Call, Objects, Step, refused_policy};
use super::definition::{self, Owner};
use super::recall::Role;
use crate::failure::Pending;
use crate::googlesql::{gate, mirror};
use crate::state::{Physical, TableState};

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

    fn pass_policies_on(&mut self, legacy: &Legacy, ancestry: &Ancestry, heir: &str) -> Step<()> {
        let present = self.policies(heir)?;
        let translated = |policy: &RowPolicy| {
            let by_hand =
                || present.iter().find(|found| found.id == policy.id).map(|found| found.predicate.clone());
            let predicate = ancestry.translate(&legacy.table, policy).or_else(by_hand).ok_or_else(|| {
                let why = format!("in {} it names a column that is gone or has been renamed", legacy.name);
                refused_policy(&self.table.object(heir), policy, &why)
            })?;
            Ok(RowPolicy { predicate, ..policy.clone() })
        };
        self.set_policies(heir, legacy.policies.iter().map(translated).collect::<Result<_, Problem>>()?)
    }

    /// Each policy lets someone see more, so a table that is to have any is left with no others but the sidecar's own.
    fn set_policies(&self, table: &str, wanted: Vec<RowPolicy>) -> Step<()> {
        let (present, name) = (self.policies(table)?, self.table.object(table));
        if let Some(missing) = wanted.iter().find(|policy| !present.contains(policy)) {
            return Err(Pending::Action(Call::PutPolicy(name, Box::new(missing.clone()))));
        }
        let is_kept = |id: &str| id == RowPolicy::SIDECARS || wanted.iter().any(|policy| policy.id == id);
        match present.into_iter().find(|found| !wanted.is_empty() && !is_kept(&found.id)) {
            Some(extra) => Err(Pending::Action(Call::DeletePolicy(name, extra.id))),
            None => Ok(()),
        }
    }

    /// Gives the physical table what its predecessor has, if it has one.
    pub(super) fn succeed(
        &mut self,
        state: &TableState,
        physical: &Physical,
        wanted: impl FnOnce() -> Object,
    ) -> Step<()> {
        let (public, carrying) = (self.table.public_table(), &state.carrying);
        let view = self.get(&public.table)?.filter(|_| self.table.is_mirror());
        let shown = view.as_ref().and_then(|view| definition::shown_table(&public, view));
        let donor = shown.or_else(|| Some(carrying.donor.as_ref()?.name.clone()));
        let occasion = format!("{} {}", physical.name, physical.created);
        let legacy = match donor.filter(|donor| *donor != physical.name) {
            Some(donor) => self.legacy(&donor, view.as_ref(), &occasion)?,
            None => None,
        };
        let is_bequest = legacy.is_none() && !physical.created;
        // What it finds under a name that it had earlier may lack what has been set since.
        let has_moved = self.has_moved(Role::Rows);
        let Some(mut legacy) = (if is_bequest { self.bequest(&public.table, &occasion)? } else { legacy })
        else {
            if !physical.created
                && (has_moved || self.get(&physical.name)?.is_none_or(|found| !found.expiry.has_rows))
            {
                self.restore(Role::Rows, &physical.name, wanted())?;
            }
            return Ok(());
        };
        let known = carrying.donor.as_ref().filter(|donor| donor.name == legacy.name);
        let old =
            known.map_or_else(|| self.recall_attnums(Role::Rows, &legacy.name), |donor| donor.fields.clone());
        let mut wanted = wanted();
        let ancestry = Ancestry::between(&legacy, &old, &wanted, &state.layout.field_names());
        let is_new = |name: &str| ancestry.ancestors(name).next().is_none();
        self.recall_tags(Role::Rows, &mut wanted, |name| has_moved || is_new(name));
        if !physical.created {
            self.close_doubtful(&mut wanted, is_new);
        }
        if known.is_none() && !physical.created {
            ancestry.check(&legacy.name, &legacy.table, &wanted)?;
        }
        if has_moved && self.restore(Role::Rows, &physical.name, wanted.clone())? {
            legacy.policies.clear();
        }
        self.pass_on(&legacy, &ancestry, &physical.name, wanted)?;
        if is_bequest {
            return self.delete_bequest(&public.table);
        }
        if !has_moved {
            self.remember(Role::Rows, &legacy, &old);
        }
        Ok(())
    }

    /// Gives a mirror's archives, which its view reads too, the tags and the policies of its present table. A policy that
    /// names a column which one lacks admits none of its rows.
    pub fn protect_archives(&mut self) -> Step<()> {
        let state = self.table.state(TableState::clone);
        let is_due = !state.predecessors.archives.is_empty() && Role::Rows.sighting(&state).is_some();
        let Some(physical) = state.physical.as_ref().filter(|_| is_due) else { return Ok(()) };
        let Some(present) = self.get(&physical.name)? else { return Ok(()) };
        for archive in &state.predecessors.archives {
            let Some(mut wanted) = self.get(&archive.name)? else { continue };
            let ancestry = Ancestry::of_columns(&state.layout.field_names(), &archive.layout.field_names());
            wanted.fields.iter_mut().for_each(|field| ancestry.protect(&present, field));
            self.put(&archive.name, &wanted)?;
            let translated = |policy: RowPolicy| RowPolicy {
                predicate: ancestry.translate(&present, &policy).unwrap_or_else(|| "FALSE".into()),
                ..policy
            };
            let policies = self.policies(&physical.name)?.into_iter().map(translated).collect();
            self.set_policies(&archive.name, policies)?;
        }
        Ok(())
    }

    /// Has a mirror's view fail while its archives are exposed, and only then. One that is about to move is left to its delivery.
    pub fn guard_archives(&mut self, are_exposed: bool) -> Step<()> {
        if self.table.state(|state| state.predecessors.are_exposed != are_exposed) {
            self.table.edit(|state| state.predecessors.are_exposed = are_exposed);
        }
        let name = self.table.public_table();
        let Some(actual) = self.get(&name.table)? else { return Ok(()) };
        let state = self.table.state(TableState::clone);
        let (Some(physical), Some(run), Some(generation)) = (&state.physical, &state.run, state.generation)
        else {
            return Ok(());
        };
        let fails = actual.view.as_ref().is_some_and(|query| query.contains(gate::EXPOSED));
        if fails == are_exposed || definition::shown_table(&name, &actual).as_ref() != Some(&physical.name) {
            return Ok(());
        }
        let shown = self.table.object(&physical.name);
        self.put_view(&name.table, &Owner::of(&self.table).view(&name, &shown, generation, run, &state))
    }

    /// Makes the physical table serve as `wanted`. A field that it gains is protected as those are that it continues.
    pub(super) fn grow(&mut self, state: &TableState, physical: &Physical, mut wanted: Object) -> Step<()> {
        let name = physical.name.as_str();
        if let Some(actual) = self.get(name)?.filter(|_| !self.is_listed(name)) {
            let gained: HashSet<_> =
                definition::missing_fields(&actual, &wanted).map(|field| &field.name).collect();
            if !gained.is_empty() && self.refresh(name, &format!("{} fields", wanted.fields.len())) {
                return self.grow(state, physical, wanted);
            }
            let gained: Vec<_> =
                state.layout.fields.iter().filter(|field| gained.contains(&field.name)).collect();
            let ancestry = Ancestry::within(&actual, &state.layout, &gained);
            self.recall_tags(Role::Rows, &mut wanted, |name| {
                gained.iter().any(|field| field.name == name) && ancestry.ancestors(name).next().is_none()
            });
            if !physical.created && !gained.is_empty() {
                ancestry.clone().and_namesakes(&actual, &wanted).check(name, &actual, &wanted)?;
            }
            ancestry.endow_columns(&actual, &mut wanted);
        }
        self.put(name, &wanted)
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
}
