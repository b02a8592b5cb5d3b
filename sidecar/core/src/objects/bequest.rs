//! Keeps what users have set on a table that is deleted before its successor is made, as for `old_rows => 'delete'`.
//!
//! The *bequest* is an empty table with all those settings. It is in BigQuery and not in the successor's state, so
//! that it outlasts that state, and so that a user can mend a policy there that does not suit the successor.

use std::collections::BTreeMap;

use bq_cdc_bigquery_types::{Field, Table as Object};

use super::ancestry::{Ancestry, Legacy};
use super::cache::{Call, Objects, Step};
use super::definition::{self, BEQUEST, Owner, is_own_label};
use crate::failure::Pending;
use crate::googlesql::history::{COMPACTED, Lineage, VERSIONS};
use crate::layout::folded;

/// The label of one that has all its policies and grants.
const WHOLE: &str = "bq_cdc_bequest";
const OCCASION: &str = "bequest";

impl Legacy {
    fn is_empty(&self) -> bool {
        let Object { labels, fields, description, extras, .. } = &self.table;
        (self.policies.is_empty() && self.grants.bindings.is_empty())
            && (description.is_none() && extras.is_empty() && labels.keys().all(|name| is_own_label(name)))
            && fields.iter().all(|field| !field.is_protected() && field.description().is_none())
    }

    /// A field for each column, with the name and the type that it last had.
    fn columns(&self) -> Vec<Field> {
        let (mut columns, mut places) = (Vec::new(), BTreeMap::new());
        for old in &self.table.fields {
            let column =
                Field::new(self.aliases.get(&old.name).unwrap_or(&old.name), &old.type_name, old.mode);
            let place = *places.entry(folded(&column.name)).or_insert(columns.len());
            match columns.get_mut(place) {
                Some(earlier) => *earlier = column,
                None => columns.push(column),
            }
        }
        columns
    }
}

impl Objects {
    /// Makes the bequests of the tables under this table's names, which are about to be deleted.
    pub fn make_bequests(&mut self) -> Step<()> {
        let public = self.table.public_table();
        let view = self.get_any(&public.table)?.filter(|object| object.view.is_some());
        let shown = view.as_ref().and_then(|view| definition::shown_table(&public, view));
        let name = shown.as_ref().unwrap_or(&public.table);
        if let Some(mut legacy) = self.legacy(name, view.as_ref(), OCCASION)? {
            if view.is_none() {
                let versions = self.get_any(&format!("{name}{VERSIONS}"))?.and_then(|versions| versions.view);
                legacy.aliases = Lineage::read(versions.as_deref()).aliases();
            }
            self.bequeath(&legacy, &public.table)?;
        }
        let compacted = format!("{}{COMPACTED}", public.table);
        self.legacy(&compacted, None, OCCASION)?.map_or(Ok(()), |legacy| self.bequeath(&legacy, &compacted))
    }

    fn bequeath(&mut self, legacy: &Legacy, known_as: &str) -> Step<()> {
        let name = format!("{known_as}{BEQUEST}");
        // An earlier one is still there only if the table has yet to get all of it.
        if legacy.is_empty() || self.get_any(&name)?.is_some_and(|found| found.labels.contains_key(WHOLE)) {
            return Ok(());
        }
        let labels = Owner::of(&self.table).labels(None);
        let mut wanted = Object { labels, fields: legacy.columns(), ..Object::default() };
        self.pass_on(legacy, &Ancestry::between(legacy, &[], &wanted, &[]), &name, wanted.clone())?;
        wanted.labels.insert(WHOLE.into(), "whole".into());
        self.put(&name, &wanted)
    }

    /// What was set on the deleted table that users knew by this name.
    pub fn bequest(&mut self, known_as: &str, occasion: &str) -> Step<Option<Legacy>> {
        let legacy = self.legacy(&format!("{known_as}{BEQUEST}"), None, occasion)?;
        Ok(legacy.filter(|legacy| legacy.table.labels.contains_key(WHOLE)))
    }

    /// The table of this name has all of it. It may have been made for an earlier write mode.
    pub fn delete_bequest(&mut self, known_as: &str) -> Step<()> {
        let name = format!("{known_as}{BEQUEST}");
        match self.get_any(&name)?.as_ref().and_then(Owner::of_object) {
            Some(_) => Err(Pending::Action(Call::Delete(self.table.object(&name)))),
            None => Ok(()),
        }
    }
}
