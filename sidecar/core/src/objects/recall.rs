//! Remembers what protects a table, and gives that to a new one which finds nothing in BigQuery to take it from.

use std::collections::BTreeMap;

use bq_cdc_bigquery_types::{Grants, RowPolicy, Table as Object};
use bq_cdc_protocol::message::Problem;

use super::ancestry::{Ancestry, Legacy};
use super::cache::{Call, Objects, Step};
use super::definition::base_table;
use crate::failure::Pending;
use crate::googlesql::history::Screen;
use crate::layout::Mapped;
use crate::scheduler::Table;
use crate::state::TableState;
use crate::state::compaction::Event;
use crate::state::protections::{Relation, Seen, Sighting};

/// The subject of the caution about a history's views.
const SCREEN: &str = "policy: views";

/// Which of a source's tables is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Rows,
    Compacted,
}

impl Role {
    pub(super) fn sighting(self, state: &TableState) -> Option<&Sighting> {
        let protections = state.protections.as_ref()?;
        match self {
            Self::Rows => protections.rows.as_ref(),
            Self::Compacted => protections.compacted.as_ref(),
        }
    }

    fn remember(self, table: &Table, sighting: Sighting) {
        table.edit(|state| {
            let next = sighting.after(self.sighting(state));
            if next.as_ref() != self.sighting(state) {
                let protections = state.protections.get_or_insert_default();
                match self {
                    Self::Rows => protections.rows = next,
                    Self::Compacted => protections.compacted = next,
                }
            }
        });
    }

    /// The fields of a table that has today's columns.
    fn seen(self, state: &TableState, object: &Object) -> Vec<Seen> {
        let layout = &state.layout;
        let columns = if self == Self::Rows { &layout.fields } else { &layout.shown };
        Seen::all(object, |name| {
            let field = columns.iter().find(|field| field.name == name);
            let today = |field: &Mapped| {
                let shown = layout.shown.iter().find(|shown| shown.attnum == field.attnum);
                shown.unwrap_or(field).source_name.clone()
            };
            (field.map(|field| field.attnum), field.map(today))
        })
    }
}

pub(super) fn relation(table: &Table) -> Relation {
    table.state(|state| state.relation(&table.server().catalog))
}

fn place(table: &Table) -> String {
    table.public_table().to_string()
}

/// A table that readers have, and on which users may set something at any time.
#[derive(PartialEq)]
pub struct Watched {
    pub role: Role,
    pub name: String,
}

impl Watched {
    /// Those whose columns are known, and which are not about to be replaced.
    pub fn all(table: &Table) -> Vec<Self> {
        table.state(|state| {
            let is_settled = state.sound_run().is_some() && state.carrying.donor.is_none();
            let physical = state.physical.as_ref().filter(|physical| is_settled && physical.created);
            let rows = physical.filter(|physical| physical.complete || !table.is_mirror());
            let rows = rows.map(|physical| Self { role: Role::Rows, name: physical.name.clone() });
            let has_base = state.compaction.last.is_some() && !state.compaction.is_unfinished();
            let name = base_table(table).table;
            rows.into_iter().chain(has_base.then_some(Self { role: Role::Compacted, name })).collect()
        })
    }

    /// Takes in a look at it. `policies` is `None` if it has some that the sidecar may not read.
    pub fn note(&self, table: &Table, object: &Object, policies: Option<Vec<RowPolicy>>) {
        if !Self::all(table).contains(self) {
            return;
        }
        let fields = table.state(|state| match self.role {
            Role::Rows => self.role.seen(state, object),
            Role::Compacted => Seen::all(object, |name| (attnum_of(&state.compaction.names, name), None)),
        });
        let (relation, name) = (relation(table), self.name.clone());
        self.role.remember(
            table,
            Sighting { relation, place: place(table), table: name, fields, absent: Vec::new(), policies },
        );
        if !table.is_mirror() {
            follow_screen(table);
        } else if let Some(field) = object.fields.iter().find(|field| field.is_collated()) {
            table.recopy(&format!("Its column {} has its dataset's collation.", field.name));
        }
    }

    /// It was looked for when this job was next, and is gone or no longer this table's.
    pub fn note_missing(&self, table: &Table, next_job: u64) {
        super::cautions::note(table, &self.name, None);
        if self.role == Role::Compacted {
            table.edit(|TableState { compaction, .. }| {
                if compaction.next_job == next_job && !compaction.is_unfinished() {
                    compaction.handle(Event::Lost);
                }
            });
        }
    }

    /// The policies that it had when it was last seen.
    pub fn last_policies(&self, table: &Table) -> Option<Vec<RowPolicy>> {
        table.state(|state| self.role.sighting(state).map_or(Some(Vec::new()), |seen| seen.policies.clone()))
    }
}

fn follow_screen(table: &Table) {
    let (screen, lacks_marker) = table.state(|state| {
        (
            Screen::of(state),
            state.unmarked_generation.is_some() && state.unmarked_generation == state.generation,
        )
    });
    if screen == Screen::Checked && lacks_marker {
        table.recopy("It has a policy, and its views need a marker to tell who sees all its changes.");
    }
    let caution = match screen {
        Screen::Closed(Problem { message, hint }) => {
            vec![Problem::new(format!("its views fail, since {message}"), hint)]
        }
        Screen::Open | Screen::Checked => Vec::new(),
    };
    table.caution(SCREEN, caution);
}

fn attnum_of(names: &[(i16, String)], name: &str) -> Option<i16> {
    names.iter().find(|known| known.1 == name).map(|known| known.0)
}

impl Objects {
    /// Remembers the table that is being replaced. `attnums` are its fields', as far as they are known.
    pub fn remember(&self, role: Role, legacy: &Legacy, attnums: &[(i16, String)]) {
        let fields =
            Seen::all(&legacy.table, |name| (attnum_of(attnums, name), legacy.aliases.get(name).cloned()));
        let (relation, policies) = (relation(&self.table), Some(legacy.policies.clone()));
        let sighting = Sighting {
            relation,
            place: place(&self.table),
            table: legacy.name.clone(),
            fields,
            absent: Vec::new(),
            policies,
        };
        role.remember(&self.table, sighting);
    }

    /// Whether what is remembered was seen under another name or in another dataset.
    pub(super) fn has_moved(&self, role: Role) -> bool {
        self.table.state(|state| role.sighting(state).is_some_and(|seen| seen.place != place(&self.table)))
    }

    /// The attnums of a table's fields, if it was seen under an earlier state of the same source.
    pub fn recall_attnums(&self, role: Role, name: &str) -> Vec<(i16, String)> {
        let relation = relation(&self.table);
        self.table.state(|state| {
            role.sighting(state)
                .filter(|seen| seen.table == name)
                .map_or(Vec::new(), |seen| seen.attnums(&relation))
        })
    }

    /// Gives the fields that `is_new` picks the tags that their columns last had.
    pub fn recall_tags(&self, role: Role, wanted: &mut Object, is_new: impl Fn(&str) -> bool) {
        let relation = relation(&self.table);
        self.table.state(|state| {
            let Some(sighting) = role.sighting(state) else { return };
            let all = role.seen(state, wanted);
            for (field, seen) in wanted.fields.iter_mut().zip(&all).filter(|(field, _)| is_new(&field.name)) {
                sighting
                    .tag_of(&relation, seen, &all)
                    .filter(|_| !field.is_protected())
                    .inspect(|old| field.protect_like(old));
            }
        });
    }

    /// A column that a new copy brings may be one that was hidden, so it is as closed as one that cannot be traced.
    pub(super) fn close_doubtful(&self, wanted: &mut Object, is_new: impl Fn(&str) -> bool) {
        let relation = relation(&self.table);
        self.table.state(|state| {
            let all = Role::Rows.seen(state, wanted);
            let Some(old) = Role::Rows.sighting(state).and_then(|seen| seen.untraceable(&relation, &all))
            else {
                return;
            };
            for (field, seen) in wanted.fields.iter_mut().zip(&all) {
                if seen.attnum > Some(0) && !field.is_protected() && is_new(&field.name) {
                    field.protect_like(old);
                }
            }
        });
    }

    /// Makes the empty table `heir` serve as `wanted`, with the tags and the policies that were last seen. It keeps
    /// what it has, since no other table is left on which a user could mend them. False if there are no policies.
    pub fn restore(&mut self, role: Role, heir: &str, mut wanted: Object) -> Step<bool> {
        let Some(sighting) = self.table.state(|state| role.sighting(state).cloned()) else {
            return Ok(false);
        };
        let (reference, old) = (self.table.object(heir), sighting.attnums(&relation(&self.table)));
        let legacy = Legacy {
            name: sighting.table,
            table: Object {
                fields: sighting.fields.iter().map(|seen| seen.field.clone()).collect(),
                ..Object::default()
            },
            aliases: BTreeMap::from_iter(
                sighting.fields.iter().map(|seen| (seen.field.name.clone(), seen.name())),
            ),
            policies: Vec::new(),
            grants: Grants::default(),
        };
        let new = self.table.state(|state| role.seen(state, &wanted));
        let new: Vec<_> = new.into_iter().filter_map(|seen| Some((seen.attnum?, seen.field.name))).collect();
        let ancestry = Ancestry::between(&legacy, &old, &wanted, &new);
        self.recall_tags(role, &mut wanted, |_| true);
        if old.is_empty() {
            // Nothing says which column was which, so a new one is as closed as the one that it may be.
            while let Some((tagged, gained)) = ancestry.doubt(&legacy.table, &wanted) {
                let (tagged, gained) = (tagged.clone(), gained.name.clone());
                wanted
                    .fields
                    .iter_mut()
                    .filter(|it| it.name == gained)
                    .for_each(|it| it.protect_like(&tagged));
            }
        }
        self.put(heir, &wanted)?;
        let lacks = |what: String| {
            let message = format!("{} had {what}", legacy.name);
            Problem::new(
                message,
                format!("Create it on {reference}, which stays empty until then. No change is lost."),
            )
        };
        let policies = match sighting.policies {
            Some(policies) if policies.is_empty() => return Ok(false),
            None if self.policies(heir)?.is_empty() => {
                return Err(lacks("a row access policy that the sidecar could not read".into()).into());
            }
            policies => policies.unwrap_or_default(),
        };
        let present = self.policies(heir)?;
        let Some(policy) = policies.into_iter().find(|old| present.iter().all(|found| found.id != old.id))
        else {
            return Ok(true);
        };
        let predicate = ancestry.translate(&legacy.table, &policy);
        let predicate = predicate.ok_or_else(|| {
            lacks(format!("the row access policy {}, which names a column that is gone", policy.id))
        })?;
        Err(Pending::Action(Call::PutPolicy(reference, Box::new(RowPolicy { predicate, ..policy }))))
    }
}
