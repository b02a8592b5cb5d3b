//! Brings a table's objects in line with its stored state.
//!
//! Each method runs again from its start after every call that it asks for. So what it changes in the
//! state, it changes only if that is still to do.

use std::sync::Arc;

use bq_cdc_bigquery_types::Field;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::schema::Schema;

use super::cache::{Objects, Step, deleted};
use super::definition::{self, Owner};
use super::placement;
use super::views::Wanted;
use crate::encode::Plan;
use crate::googlesql::history::{Lineage, Model, VERSIONS};
use crate::state::{Run, TableState};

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
            let hint = "Remove the table here, or call bq_cdc.resync to take it back.";
            return Err(Problem::new(format!("another server has taken over {name}"), hint).into());
        }
        Ok(seen)
    }

    fn open_epoch(&mut self) -> Step<()> {
        let table = Arc::clone(&self.table);
        let object = self.get(&table.choices.bq_name)?;
        let (epoch, goes_on) =
            table.state(|state| (state.epoch.clone(), state.generation.is_some() && !state.takes_over));
        if goes_on && epoch.is_behind(object.as_ref()) {
            return Err(table.report_fork().into());
        }
        let next = epoch.next(object.as_ref(), &table.server().standby_set);
        if next != epoch {
            table.edit(|state| state.epoch = next.clone());
        }
        next.stamp(object).map_or(Ok(()), |stamped| self.put(&table.choices.bq_name, &stamped))
    }

    fn forget_deleted(&self) -> Step<()> {
        let (table, state) = (&self.table, self.table.state(TableState::clone));
        if let Some(physical) = state.physical.filter(|physical| physical.created)
            && self.get(&physical.name)?.is_none()
        {
            table.edit(TableState::lose_physical);
            table.log("gap", format!("The BigQuery table {} was deleted.", physical.name));
        }
        for name in state.predecessors.archives.into_iter().map(|archive| archive.name) {
            if self.get(&name)?.is_none() {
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
    /// stays on what it showed before, if anything.
    pub fn reconcile(&mut self) -> Step<()> {
        if self.table.state(|state| state.sound_run().is_none()) {
            return Ok(());
        }
        let Some(state) = self.reconcile_physical(Vec::new())? else { return Ok(()) };
        self.log_ignored_options(&state);
        if !self.table.is_mirror() {
            self.want_queries(&state);
            return Ok(());
        }
        let shown = self.reconcile_view(&state)?;
        self.delete_retired(shown)?;
        self.follow_placement(&state)?;
        // Unlike DROP COLUMN, a new table needs no right to run jobs, and works for any column of the layout.
        if let Some(field) = state.run.as_ref().and_then(|run| state.layout.abandoned(&run.schema)) {
            self.table
                .recopy(&format!("Column \"{}\" is gone, and its values must go too.", field.source_name));
        }
        Ok(())
    }

    fn want_queries(&mut self, state: &TableState) {
        let name = self.table.public_table();
        if let Some((run, model)) = state.run.as_ref().zip(Model::new(name.clone(), state)) {
            self.views = Some(Wanted::Queries(Arc::new(Owner::of(&self.table).queries(&name, run, &model))));
            self.has_grown = false;
        }
    }

    /// A mirror's options that a patch cannot set.
    fn follow_placement(&mut self, state: &TableState) -> Step<()> {
        let (Some(physical), placed) = (&state.physical, self.table.intent().placement) else {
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
        let (table, placed) = (&self.table, self.table.intent().placement);
        let ignored: Vec<_> =
            state.run.iter().flat_map(|run| placement::ignored(&placed, &run.schema)).collect();
        if ignored != state.ignored_options {
            for reason in ignored.iter().filter(|reason| !state.ignored_options.contains(reason)) {
                table.log("placement", reason);
            }
            table.edit(|state| state.ignored_options = ignored);
        }
    }

    /// Learns what the fields of a history mean that an earlier state has written.
    fn adopt_fields(&mut self, existing: &[Field]) -> Step<()> {
        let name = self.table.object(&format!("{}{VERSIONS}", self.table.choices.bq_name));
        let view =
            self.get_any(&name.table)?.filter(|view| Owner::of(&self.table).check(&name, view).is_ok());
        self.forget(&name.table);
        let lineage = Lineage::read(view.and_then(|view| view.view).as_deref());
        self.table.edit(|state| {
            let Some(Run { schema, .. }) = &state.run else { return };
            state.layout.take_over(schema, existing, lineage.fields(schema, existing));
            state.kinds.keyed |= lineage.kinds.keyed;
            state.kinds.keyless |= lineage.kinds.keyless;
        });
        Ok(())
    }

    /// Returns the state that the table now serves.
    fn reconcile_physical(&mut self, schemas: Vec<&Schema>) -> Step<Option<TableState>> {
        let table = Arc::clone(&self.table);
        let Some(physical) = table.state(|state| state.physical.clone()) else { return Ok(None) };
        let existing = match self.get(&physical.name)? {
            None if physical.created => return Err(deleted(&physical.name).into()),
            Some(history) if !table.is_mirror() => history.fields,
            _ => Vec::new(),
        };
        let fields = table.state(|state| state.layout.fields.len());
        if fields == 0 && !existing.is_empty() {
            self.adopt_fields(&existing)?;
        }
        let placed = table.intent().placement;
        let state = table.edit(|state| {
            for schema in state.run.iter().map(|run| &run.schema).chain(schemas) {
                state.layout.extend(schema, table.choices.mode, &existing);
            }
            if table.is_mirror() && !physical.created {
                let is_usable = placement::partitioning(&placed, &state.layout.fields).is_some();
                state.layout.partition = placed.partition.filter(|_| is_usable).map(|by| by.attnum);
            }
            state.clone()
        });
        self.has_grown |= state.layout.fields.len() > fields;
        let Some((run, generation)) = state.run.as_ref().zip(state.generation) else { return Ok(None) };
        self.put(&physical.name, &Owner::of(&table).physical(generation, run, &state.layout, &placed))?;
        if !physical.created {
            table.edit(TableState::mark_created);
        }
        Ok(Some(state))
    }

    /// Returns the physical table that the view now shows.
    fn reconcile_view(&mut self, state: &TableState) -> Step<Option<String>> {
        let (table, name) = (Arc::clone(&self.table), self.table.public_table());
        let shown = self.get(&name.table)?.and_then(|view| definition::shown_table(&name, &view));
        let (Some(physical), Some(run), Some(generation)) = (&state.physical, &state.run, state.generation)
        else {
            return Ok(shown);
        };
        match shown.filter(|shown| *shown != physical.name) {
            Some(old) if !physical.complete => return Ok(Some(old)),
            // It is from before the table was added or restored.
            Some(old) if !state.predecessors.knows(&old) => self.disown(old),
            _ => {}
        }
        let wanted = Owner::of(&table).view(&name, &table.object(&physical.name), generation, run, state);
        self.put(&name.table, &wanted)?;
        Ok(Some(physical.name.clone()))
    }

    fn disown(&mut self, old: String) {
        if !self.table.choices.keep_detached {
            self.table.edit(|state| state.predecessors.retired.push(old));
        } else if self.disowned.replace(old.clone()).as_ref() != Some(&old) {
            self.table.log("kept", format!("The view no longer shows {old}, which may hold kept rows."));
        }
    }

    fn delete_retired(&mut self, shown: Option<String>) -> Step<()> {
        let retired = self.table.state(|state| state.predecessors.retired.clone());
        for old in retired.iter().filter(|&old| Some(old) != shown.as_ref()) {
            self.delete(old)?;
            self.table.edit(|state| state.predecessors.forget(old));
        }
        Ok(())
    }
}
