//! Brings a table's objects in line with its stored state.
//!
//! Each method runs again from its start after every call that it asks for. So what it changes in the
//! state, it changes only if that is still to do.

use std::sync::Arc;

use bq_cdc_bigquery_types::{Field, Table as Object};
use bq_cdc_protocol::limits;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::schema::Schema;

use super::cache::{Objects, Step, deleted};
use super::definition::{self, History, Owner};
use super::recall::{self, Role};
use super::views::Wanted;
use super::{cautions, placement};
use crate::encode::Plan;
use crate::googlesql::archives::Archives;
use crate::googlesql::history::{Lineage, VERSIONS};
use crate::scheduler::LIMIT_OF_COLUMNS;
use crate::state::{Physical, Predecessors, Run, TableState, kept};

/// A table that was written with `keep_detached` has this field.
const PARTITION_FIELD: &str = "tableoid";

impl Objects {
    /// Looks at what BigQuery has, checks that it is ours, and mends what is missing.
    pub fn inspect(&mut self) -> Step<()> {
        if !self.is_inspected {
            self.seen_generation()?;
            self.open_epoch()?;
            self.forget_deleted()?;
            self.is_inspected = true;
        }
        self.reconcile()
    }

    /// The highest generation that BigQuery has seen. Refuses to go on behind another server.
    pub fn seen_generation(&self) -> Step<Option<u64>> {
        let name = self.table.public_table();
        let seen = self.get(&name.table)?.as_ref().and_then(definition::generation);
        let is_behind = |state: &TableState| state.generation.is_some() && state.generation < seen;
        if self.table.state(|state| is_behind(state) && !state.takes_over) {
            return Err(self.table.report_other_owner(&name).into());
        }
        Ok(seen)
    }

    fn open_epoch(&mut self) -> Step<()> {
        let table = Arc::clone(&self.table);
        let object = self.get(&table.choices.bq_name)?;
        let (epoch, is_behind) = table.state(|state| (state.epoch.clone(), state.is_behind(object.as_ref())));
        if is_behind {
            return Err(table.report_fork().into());
        }
        let is_new = table.state(|state| state.generation.is_none());
        let next = epoch.next(object.as_ref(), &table.server().standby_set, is_new);
        if next != epoch {
            table.edit(|state| state.epoch = next.clone());
        }
        next.stamp(object).map_or(Ok(()), |stamped| self.put(&table.choices.bq_name, &stamped))
    }

    /// Begins a new fencing epoch. The table's public object has just been forgotten, and `is_raised` is false at first.
    pub fn renew_epoch(&mut self, is_raised: &mut bool) -> Step<()> {
        self.open_epoch()?;
        if !std::mem::replace(is_raised, true) {
            self.table.edit(|state| state.epoch.raise());
        }
        self.open_epoch()?;
        self.note_served(&Arc::clone(&self.table).choices.bq_name);
        Ok(())
    }

    fn forget_deleted(&mut self) -> Step<()> {
        let (table, state) = (Arc::clone(&self.table), self.table.state(TableState::clone));
        if let Some(physical) = state.physical.filter(|physical| physical.created)
            && self.get(&physical.name)?.is_none()
        {
            table.edit(TableState::lose_physical);
            table.log("gap", format!("The BigQuery table {} was deleted.", physical.name));
        }
        for name in state.predecessors.archives.into_iter().map(|archive| archive.name) {
            if self.get(&name)?.is_some() {
                self.mend(&name)?;
            } else {
                table.edit(|state| state.predecessors.forget(&name));
                table.log("gap", format!("The BigQuery table {name}, which had kept rows, was deleted."));
            }
        }
        Ok(())
    }

    /// How to write rows of this schema. The table has their columns when this returns, and also
    /// those of the `upcoming` schemas, since BigQuery allows few changes to a table in a row.
    pub fn plan(&mut self, schema: &Schema, upcoming: &[Schema]) -> Step<Arc<Plan>> {
        let state = self.reconcile_physical(std::iter::once(schema).chain(upcoming).collect())?;
        if let Some(TableState { physical: Some(physical), layout, .. }) = &state {
            self.guard_vacant_fields(&physical.name, layout, schema)?;
        }
        self.end_occasions();
        // A history's queries would show NULL for a renamed column in rows that came before them.
        if let Some(state) = state.as_ref().filter(|_| self.has_grown && !self.table.is_mirror()) {
            self.want_queries(state);
        }
        let table = &self.table;
        let plan = |state: TableState| {
            let physical = table.object(&state.physical?.name);
            Plan::new(physical, table.choices.mode, &table.source, schema, &state.layout)
        };
        let reset = || Problem::new("the table was reset while rows were sent", "It starts over.");
        Ok(Arc::new(state.and_then(plan).ok_or_else(reset)?))
    }

    /// Creates or patches the physical table and the views. While a copy runs, a mirror's view
    /// stays on what it showed before, or else fails.
    pub fn reconcile(&mut self) -> Step<()> {
        if self.table.state(|state| state.sound_run().is_none()) {
            return Ok(());
        }
        let Some(state) = self.reconcile_physical(Vec::new())? else { return Ok(()) };
        self.log_ignored_options(&state);
        self.table.note_coarsening();
        if !self.table.is_mirror() {
            self.want_queries(&state);
            return Ok(());
        }
        let shown = self.reconcile_view(&state)?;
        self.delete_retired(&state, shown)?;
        self.follow_placement(&state)?;
        self.end_occasions();
        // Unlike DROP COLUMN, a new table needs no right to run jobs, and works for any column of the layout.
        if let Some(field) = state.run.as_ref().and_then(|run| state.layout.abandoned(&run.schema)) {
            self.table
                .recopy(&format!("Column \"{}\" is gone, and its values must go too.", field.source_name));
        }
        Ok(())
    }

    fn want_queries(&mut self, state: &TableState) {
        if let Some((run, history)) = state.run.as_ref().zip(History::of(&self.table, state)) {
            cautions::note_soft_deletes(&self.table, &history.model);
            self.views = Some(Wanted::Queries(Arc::new(history)));
            self.has_grown = false;
            let excess = limits::history_excess(&run.schema.columns, !run.schema.key.is_empty());
            let caution =
                excess.map(|excess| Problem::new(format!("its history has {excess}"), limits::FEWER_COLUMNS));
            self.table.caution(LIMIT_OF_COLUMNS, caution.into_iter().collect());
        }
    }

    /// A mirror's options that a patch cannot set.
    fn follow_placement(&mut self, state: &TableState) -> Step<()> {
        let (Some(physical), placed) = (&state.physical, self.table.placement()) else {
            return Ok(());
        };
        let wanted = placement::partitioning(&placed, &state.layout.fields);
        if self.get(&physical.name)?.is_some_and(|actual| actual.partitioning != wanted) {
            self.table.recopy("Its partition_by changed.");
        }
        // Queries could otherwise be served a half-copied table for that long.
        let seconds = placed.max_staleness_s.filter(|_| physical.complete);
        self.views = Some(Wanted::Staleness { physical: physical.name.clone(), seconds });
        Ok(())
    }

    fn log_ignored_options(&self, state: &TableState) {
        let (table, placed) = (&self.table, self.table.placement());
        let ignored: Vec<_> =
            state.run.iter().flat_map(|run| placement::ignored(&placed, &run.schema)).collect();
        if ignored != state.ignored_options {
            for reason in ignored.iter().filter(|reason| !state.ignored_options.contains(reason)) {
                table.log("placement", reason);
            }
            table.edit(|state| state.ignored_options = ignored);
        }
    }

    /// Another database's OIDs do not say which of its partitions have left since it last wrote.
    fn report_unknown_partitions(&self, (catalog, then): (&str, &[u32])) {
        let table = &self.table;
        let now = table.state(|state| state.run.as_ref().map(|run| run.relation_info.leaves.len()));
        if table.choices.keep_detached && catalog != table.server().catalog && now < Some(then.len()) {
            let detail = "It has fewer partitions than its original last had. The rows of the others stay in \
                          BigQuery's earlier table or generation, and are not in the views.";
            table.log("gap", detail);
        }
    }

    /// Learns what the fields of a history mean that an earlier state has written.
    fn adopt_fields(&mut self, existing: &[Field]) -> Step<()> {
        let name = self.table.object(&format!("{}{VERSIONS}", self.table.choices.bq_name));
        let view = self.get_any(&name.table)?.filter(|view| Owner::of(&self.table).owns(view));
        self.forget(&name.table);
        let lineage = Lineage::read(view.and_then(|view| view.view).as_deref());
        if let Some((kept, then)) = &lineage.kept {
            self.report_unknown_partitions((&kept.catalog, then));
        }
        let relation = recall::relation(&self.table);
        self.table.edit(|state| {
            let Some(Run { schema, relation_info, .. }) = &state.run else { return };
            if let Some(((mut kept, then), generation)) = lineage.kept.clone().zip(state.generation) {
                let exists = |name: &str| existing.iter().any(|field| field.name == name);
                kept.sealed.retain(|sealed| exists(&sealed.field));
                let attached = kept::attached((lineage.root.unwrap_or_default(), &then), relation_info);
                let now = (self.table.server().catalog.as_str(), &attached[..]);
                state.kept.adopt(
                    kept,
                    &then,
                    generation,
                    Some(PARTITION_FIELD).filter(|name| exists(name)),
                    now,
                );
            }
            // A tag or a policy must stay with its column, also if that has been renamed meanwhile.
            let seen = Role::Rows.sighting(state).filter(|seen| seen.table == self.table.choices.bq_name);
            let known = seen.and_then(|seen| seen.mapped(&relation, schema, existing));
            state.layout.take_over(
                schema,
                existing,
                known.unwrap_or_else(|| lineage.fields(schema, existing)),
            );
            state.kinds.keyed |= lineage.kinds.keyed;
            state.kinds.keyless |= lineage.kinds.keyless;
        });
        Ok(())
    }

    /// Returns the state that the table now serves.
    fn reconcile_physical(&mut self, schemas: Vec<&Schema>) -> Step<Option<TableState>> {
        let table = Arc::clone(&self.table);
        let Some(physical) = table.state(|state| state.physical.clone()) else { return Ok(None) };
        // A history's new field must be named with an eye on those that its table has, which a listing does not show.
        let gains_fields = |state: &TableState| {
            let mut all = state.run.iter().map(|run| &run.schema).chain(schemas.iter().copied());
            all.any(|schema| {
                schema
                    .columns
                    .iter()
                    .any(|column| state.layout.field(column, schema, table.choices.mode).is_none())
            })
        };
        if !table.is_mirror() && self.is_listed(&physical.name) && table.state(gains_fields) {
            self.forget(&physical.name);
        }
        let existing = match self.get(&physical.name)? {
            None if physical.created => return Err(deleted(&physical.name).into()),
            Some(history) if !table.is_mirror() => history.fields,
            _ => Vec::new(),
        };
        let fields = table.state(|state| state.layout.fields.len());
        if fields == 0 && !existing.is_empty() {
            self.adopt_fields(&existing)?;
        }
        let placed = table.placement();
        let state = table.edit(|state| {
            for schema in state.run.iter().map(|run| &run.schema).chain(schemas) {
                state.layout.extend(schema, table.choices.mode, &existing);
            }
            if !table.is_mirror() {
                let collated = existing.iter().filter(|field| field.is_collated());
                state.collated = collated.map(|field| field.name.clone()).collect();
            }
            if table.is_mirror() && !physical.created {
                let is_usable = placement::partitioning(&placed, &state.layout.fields).is_some();
                state.layout.partition = placed.partition.filter(|_| is_usable).map(|by| by.attnum);
            }
            state.clone()
        });
        self.has_grown |= state.layout.fields.len() > fields;
        let Some((run, generation)) = state.run.as_ref().zip(state.generation) else { return Ok(None) };
        let wanted = Owner::of(&table).physical(generation, run, &state.layout, &placed);
        if !physical.created {
            self.succeed(&state, &physical, || wanted.clone())?;
        }
        self.grow(&state, &physical, wanted)?;
        if !physical.created {
            if let Some(made) = self.get(&physical.name)?.filter(|_| table.is_mirror()) {
                definition::require_no_collation(&table.object(&physical.name), &made)?;
            }
            table.edit(TableState::mark_created);
        }
        Ok(Some(state))
    }

    /// Returns the physical table that the view now shows.
    fn reconcile_view(&mut self, state: &TableState) -> Step<Option<String>> {
        let (table, name) = (Arc::clone(&self.table), self.table.public_table());
        let view = self.get(&name.table)?;
        let shown = view.as_ref().and_then(|view| definition::shown_table(&name, view));
        let (Some(physical), Some(run), Some(generation)) = (&state.physical, &state.run, state.generation)
        else {
            return Ok(shown);
        };
        match shown.filter(|shown| *shown != physical.name) {
            Some(old) if !physical.complete => return Ok(Some(old)),
            // It is from before the table was added or restored.
            Some(old) if !state.predecessors.knows(&old) && self.adopted.as_ref() != Some(&old) => {
                self.adopt_predecessors(&old, view.and_then(|view| view.view), run)?;
                self.adopted = Some(old);
            }
            _ => {}
        }
        let state = table.state(TableState::clone);
        let (owner, physical) = (Owner::of(&table), Physical { created: true, ..physical.clone() });
        self.succeed(&state, &physical, || {
            owner.physical(generation, run, &state.layout, &table.placement())
        })?;
        self.put_view(
            &name.table,
            &owner.view(&name, &table.object(&physical.name), generation, run, &state),
        )?;
        if state.carrying.donor.is_some() {
            table.edit(|state| state.carrying.donor = None);
        }
        Ok(Some(physical.name.clone()))
    }

    /// Takes in the tables that the view showed under an earlier state. One is deleted only if it is certain to hold
    /// no rows of a partition that has left.
    fn adopt_predecessors(&mut self, shown: &str, query: Option<String>, run: &Run) -> Step<()> {
        let (table, archives) = (Arc::clone(&self.table), query.as_deref().and_then(Archives::read));
        let Some(archives) = archives else {
            match self
                .get(shown)?
                .is_some_and(|old| old.fields.iter().any(|field| field.name == PARTITION_FIELD))
            {
                true => {
                    table.log("kept", format!("The view no longer shows {shown}, which may hold kept rows."))
                }
                false => table.edit(|state| state.predecessors.retired.push(shown.into())),
            }
            return Ok(());
        };
        let is_unknown = |name: &str| {
            name.strip_prefix(&table.choices.bq_name).is_some_and(Physical::is_mirror_suffix)
                && !table.state(|state| {
                    state.predecessors.knows(name)
                        || state.physical.as_ref().is_some_and(|now| now.name == name)
                })
        };
        let mut found = Vec::new();
        for held in archives.tables.iter().filter(|held| is_unknown(&held.name)) {
            let adopt = |old: Object| archives.adopt(held, &old.fields, &table.server().catalog, run);
            found.extend(self.get(&held.name)?.map(adopt));
        }
        self.report_unknown_partitions(archives.partitions());
        for archive in found {
            let name = archive.name.clone();
            match (archive.leaves.is_empty(), archive.is_foreign) {
                (true, false) => table.edit(|state| state.predecessors.retired.push(name)),
                (true, true) => {
                    table.log("kept", format!("The view no longer shows {name}, which may hold kept rows."))
                }
                (false, _) => {
                    table.log("kept", format!("The view goes on showing the kept rows in {name}."));
                    table.edit(|state| state.keep_archive(archive, &table.server().catalog));
                }
            }
        }
        Ok(())
    }

    fn delete_retired(&mut self, state: &TableState, shown: Option<String>) -> Step<()> {
        let Predecessors { retired, showable, .. } = self.table.state(|state| state.predecessors.clone());
        let has_moved = state.physical.as_ref().map(|physical| &physical.name) == shown.as_ref();
        let is_spent = |old: &&String| Some(*old) != shown.as_ref() && (has_moved || !showable.contains(old));
        for old in retired.iter().filter(is_spent) {
            self.delete(old)?;
            self.table.edit(|state| state.predecessors.forget(old));
        }
        Ok(())
    }
}
