//! Brings a table's objects in BigQuery in line with its stored state.
//!
//! The state is always stored first and the objects derived from it, so every step here can be
//! repeated after a crash.

use std::sync::Arc;

use bq_cdc_bigquery::{Field, Table as Object};
use bq_cdc_protocol::message::{Problem, WriteMode};
use bq_cdc_protocol::schema::Schema;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::objects::Objects;
use super::state::Run;
use super::upkeep::{self, Wanted};
use super::{Table, TableState, definition, placement};
use crate::encode::Plan;
use crate::failure::{Failure, persist};
use crate::history::{Lineage, Model, VERSIONS};

pub struct Target {
    table: Arc<Table>,
    /// The table's task and its copy jobs take turns.
    objects: Mutex<Objects>,
}

fn deleted(name: &str) -> Failure {
    Problem::new(format!("the BigQuery table {name} was deleted"), "It is made again.").into()
}

impl Target {
    /// Looks at what BigQuery has, checks that it is ours, and mends what is missing.
    pub async fn survey(table: &Arc<Table>, outlines: Vec<(String, Object)>) -> Result<Self, Failure> {
        table.dataset.check_location(&table.services().client).await?;
        let objects = Mutex::new(Objects::from_outlines(table, outlines));
        let target = Self { table: Arc::clone(table), objects };
        target.check_generation(&mut *target.objects.lock().await).await?;
        target.open_term().await?;
        target.forget_deleted().await?;
        target.align_objects().await?;
        Ok(target)
    }

    async fn open_term(&self) -> Result<(), Failure> {
        let (mut objects, table) = (self.objects.lock().await, &self.table);
        let object = objects.get(&table.choices.bq_name).await?;
        let (term, goes_on) = table
            .journal
            .state(|state| (state.term.clone(), state.generation.is_some() && !state.takes_over));
        if goes_on && term.is_behind(object.as_ref()) {
            return Err(table.report_fork());
        }
        let next = term.next(object.as_ref(), &table.session.regime);
        if next != term {
            table.journal.edit(|state| state.term = next.clone());
        }
        match next.stamp(object) {
            Some(stamped) => objects.put(&table.choices.bq_name, &stamped).await,
            None => Ok(()),
        }
    }

    async fn forget_deleted(&self) -> Result<(), Failure> {
        let (mut objects, journal) = (self.objects.lock().await, &self.table.journal);
        let state = journal.state(TableState::clone);
        if let Some(physical) = state.physical.filter(|physical| physical.created)
            && objects.get(&physical.name).await?.is_none()
        {
            journal.edit(|state| (state.run, state.physical) = (None, None));
            journal.log("gap", format!("The BigQuery table {} was deleted.", physical.name));
        }
        for name in state.predecessors.archives.into_iter().map(|archive| archive.name) {
            if objects.get(&name).await?.is_none() {
                journal.edit(|state| state.predecessors.archives.retain(|kept| kept.name != name));
                journal.log("gap", format!("The BigQuery table {name}, which had kept rows, was deleted."));
            }
        }
        Ok(())
    }

    /// The highest generation that BigQuery has seen. Refuses to go on behind another server.
    pub async fn seen_generation(&self) -> Result<Option<u64>, Failure> {
        let mut objects = self.objects.lock().await;
        objects.forget(&self.table.choices.bq_name);
        self.check_generation(&mut objects).await
    }

    async fn check_generation(&self, objects: &mut Objects) -> Result<Option<u64>, Failure> {
        let name = self.table.public_table();
        let seen = objects.get(&name.table).await?.as_ref().and_then(definition::generation);
        let is_behind = |state: &TableState| state.generation.is_some() && state.generation < seen;
        if self.table.journal.state(|state| is_behind(state) && !state.takes_over) {
            let hint = "Remove the table here, or call bq_cdc.resync to take it back.";
            return Err(Problem::new(format!("another server has taken over {name}"), hint).into());
        }
        Ok(seen)
    }

    /// Ends when someone has deleted one of the objects, or has changed one that was only listed.
    /// No write would show that of a view, or of a table that is idle.
    pub async fn await_interference(&self) -> Failure {
        // The lock is never waited for: this future is not polled while its task writes.
        let existing = || self.objects.try_lock().map(|objects| objects.existing()).unwrap_or_default();
        loop {
            sleep(self.table.watch_period(1)).await;
            for name in existing() {
                let found = self.table.services().client.get_table(&self.table.dataset.table(&name)).await;
                if matches!(found, Ok(None)) && existing().contains(&name) {
                    return deleted(&name);
                } else if let (Ok(Some(actual)), Ok(mut objects)) = (found, self.objects.try_lock())
                    && !objects.confirm(&name, actual)
                {
                    let message = format!("the BigQuery table {name} is not as it was written");
                    return Problem::new(message, "It is checked again.").into();
                }
            }
        }
    }

    /// How to write rows of this schema. The table has their columns when this returns, and also
    /// those of the `upcoming` schemas, since BigQuery allows few changes to a table in a row.
    pub async fn plan(&self, schema: &Schema, upcoming: &[Schema]) -> Result<Arc<Plan>, Failure> {
        let (table, schemas) = (&self.table, std::iter::once(schema).chain(upcoming).collect());
        let plan = |state: TableState| {
            let physical = table.dataset.table(&state.physical?.name);
            Plan::new(physical, table.choices.mode, &table.source, schema, &state.layout)
        };
        let mut objects = self.objects.lock().await;
        let fields = table.journal.state(|state| state.layout.fields.len());
        let state = self.align_physical(&mut objects, schemas).await?;
        // A history's queries would show NULL for a renamed column in rows that came before them.
        let grown = state.as_ref().filter(|state| state.layout.fields.len() > fields);
        let must_settle = grown.is_some_and(|state| self.want_queries(state));
        drop(objects);
        if must_settle {
            upkeep::settle(table).await;
        }
        match state.and_then(plan) {
            Some(plan) => Ok(Arc::new(plan)),
            None => Err(Problem::new("the table was reset while rows were sent", "It starts over.").into()),
        }
    }

    /// Creates or patches the physical table and the views. While a copy runs, a mirror's view
    /// stays on what it showed before, if anything.
    pub async fn align(&self) -> Result<(), Failure> {
        self.align_objects().await?;
        if self.table.choices.mode == WriteMode::AppendOnly {
            upkeep::settle(&self.table).await;
        }
        Ok(())
    }

    async fn align_objects(&self) -> Result<(), Failure> {
        let mut objects = self.objects.lock().await;
        if self.table.journal.state(|state| state.sound_run().is_none()) {
            return Ok(());
        }
        let Some(state) = self.align_physical(&mut objects, Vec::new()).await? else { return Ok(()) };
        self.log_lapses(&state);
        if !self.want_queries(&state) {
            let shown = self.align_view(&mut objects, &state).await?;
            self.delete_retired(&mut objects, shown).await?;
            self.follow_placement(&mut objects, &state).await?;
            // Unlike DROP COLUMN, a new table needs no right to run jobs, and works for any column of the layout.
            if let Some(field) = state.run.as_ref().and_then(|run| state.layout.abandoned(&run.schema)) {
                self.table.recopy(&format!(
                    "Column \"{}\" is gone, and its values must go too.",
                    field.source_name
                ));
            }
        }
        Ok(())
    }

    /// False if the table is no history.
    fn want_queries(&self, state: &TableState) -> bool {
        let (table, name) = (&self.table, self.table.public_table());
        let is_history = table.choices.mode == WriteMode::AppendOnly;
        if is_history && let Some((run, model)) = state.run.as_ref().zip(Model::new(name.clone(), state)) {
            table.upkeep.want(Wanted::Queries(Arc::new(table.owner().queries(&name, run, &model))));
        }
        is_history
    }

    /// A mirror's options that a patch cannot set.
    async fn follow_placement(&self, objects: &mut Objects, state: &TableState) -> Result<(), Failure> {
        let (Some(physical), placed) = (&state.physical, self.table.intent().placement) else {
            return Ok(());
        };
        let wanted = placement::partitioning(&placed, &state.layout.fields);
        if objects.get(&physical.name).await?.is_some_and(|actual| actual.partitioning != wanted) {
            self.table.recopy("Its partition_by changed.");
        }
        // Queries could otherwise be served a half-copied table for that long.
        let seconds = placed.max_staleness_s.filter(|_| physical.complete);
        self.table.upkeep.want(Wanted::Staleness { physical: physical.name.clone(), seconds });
        Ok(())
    }

    fn log_lapses(&self, state: &TableState) {
        let (journal, placed) = (&self.table.journal, self.table.intent().placement);
        let lapses: Vec<_> =
            state.run.iter().flat_map(|run| placement::lapses(&placed, &run.schema)).collect();
        if lapses != state.lapses {
            let new = lapses.iter().filter(|lapse| !state.lapses.contains(lapse));
            new.for_each(|lapse| journal.log("placement", lapse));
            journal.edit(|state| state.lapses = lapses);
        }
    }

    /// Learns what the fields of a history mean that an earlier state has written.
    async fn take_over(&self, existing: &[Field]) -> Result<(), Failure> {
        let table = &self.table;
        let name = table.dataset.table(&format!("{}{VERSIONS}", table.choices.bq_name));
        let view = persist(|| table.services().client.get_table(&name)).await?;
        let query = view.filter(|view| table.owner().check(&name, view).is_ok()).and_then(|view| view.view);
        let lineage = Lineage::read(query.as_deref());
        table.journal.edit(|state| {
            let Some(Run { schema, .. }) = &state.run else { return };
            state.layout.take_over(schema, existing, lineage.fields(schema, existing));
            state.kinds.keyed |= lineage.kinds.keyed;
            state.kinds.keyless |= lineage.kinds.keyless;
        });
        Ok(())
    }

    /// Returns the state that the table now serves.
    async fn align_physical(
        &self,
        objects: &mut Objects,
        schemas: Vec<&Schema>,
    ) -> Result<Option<TableState>, Failure> {
        let (journal, mode) = (&self.table.journal, self.table.choices.mode);
        let Some(physical) = journal.state(|state| state.physical.clone()) else { return Ok(None) };
        let existing = match objects.get(&physical.name).await? {
            None if physical.created => return Err(deleted(&physical.name)),
            Some(history) if mode == WriteMode::AppendOnly => history.fields,
            _ => Vec::new(),
        };
        if !existing.is_empty() && journal.state(|state| state.layout.fields.is_empty()) {
            self.take_over(&existing).await?;
        }
        let placed = self.table.intent().placement;
        let state = journal.edit(|state| {
            for schema in state.run.iter().map(|run| &run.schema).chain(schemas) {
                state.layout.extend(schema, mode, &existing);
            }
            if mode == WriteMode::CurrentState && !physical.created {
                let is_usable = placement::partitioning(&placed, &state.layout.fields).is_some();
                state.layout.partition = placed.partition.filter(|_| is_usable).map(|by| by.attnum);
            }
            state.clone()
        });
        let Some((run, generation)) = state.run.as_ref().zip(state.generation) else { return Ok(None) };
        let wanted = self.table.owner().physical(generation, run, &state.layout, &placed);
        objects.put(&physical.name, &wanted).await?;
        if !physical.created {
            journal.edit(|state| state.physical.iter_mut().for_each(|physical| physical.created = true));
            journal.flush().await;
        }
        Ok(Some(state))
    }

    /// Returns the physical table that the view now shows.
    async fn align_view(&self, objects: &mut Objects, state: &TableState) -> Result<Option<String>, Failure> {
        let (table, name) = (&self.table, self.table.public_table());
        let shown = objects.get(&name.table).await?.and_then(|view| definition::shown_table(&name, &view));
        let Some(((physical, run), generation)) =
            state.physical.as_ref().zip(state.run.as_ref()).zip(state.generation)
        else {
            return Ok(shown);
        };
        match shown.filter(|shown| *shown != physical.name) {
            Some(old) if !physical.complete => return Ok(Some(old)),
            // It is from before the table was added or restored.
            Some(old) if !state.predecessors.knows(&old) => self.disown(old),
            _ => {}
        }
        let wanted = table.owner().view(&name, &table.dataset.table(&physical.name), generation, run, state);
        objects.put(&name.table, &wanted).await?;
        Ok(Some(physical.name.clone()))
    }

    fn disown(&self, old: String) {
        let journal = &self.table.journal;
        match self.table.choices.keep_detached {
            true => journal.log("kept", format!("The view no longer shows {old}, which may hold kept rows.")),
            false => journal.edit(|state| state.predecessors.retired.push(old)),
        }
    }

    async fn delete_retired(&self, objects: &mut Objects, shown: Option<String>) -> Result<(), Failure> {
        let journal = &self.table.journal;
        let retired = journal.state(|state| state.predecessors.retired.clone());
        for old in retired.iter().filter(|&old| Some(old) != shown.as_ref()) {
            objects.delete(old).await?;
            journal.edit(|state| state.predecessors.retired.retain(|retired| retired != old));
        }
        Ok(())
    }
}
