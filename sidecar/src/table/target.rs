//! Brings a table's objects in BigQuery in line with its stored state.
//!
//! The state is always stored first and the objects derived from it, so every step here can be
//! repeated after a crash.

use std::collections::HashMap;
use std::sync::Arc;

use bq_cdc_bigquery::{Client, ErrorKind, Table as Object, TableRef};
use bq_cdc_protocol::message::{Destination, Problem, WriteMode};
use bq_cdc_protocol::schema::Schema;
use tokio::sync::{Mutex, OnceCell};

use super::{Table, TableState, definition};
use crate::encode::Plan;
use crate::failure::{Failure, persist};

/// The dataset that a session's tables go to.
pub struct Dataset {
    pub destination: Destination,
    located: OnceCell<()>,
    creating: Mutex<()>,
}

impl Dataset {
    pub fn new(destination: Destination) -> Self {
        Self { destination, located: OnceCell::new(), creating: Mutex::default() }
    }

    pub fn table(&self, name: &str) -> TableRef {
        TableRef {
            project: self.destination.project.clone(),
            dataset: self.destination.dataset.clone(),
            table: name.into(),
        }
    }

    /// A user who names a location relies on the data staying there.
    async fn check_location(&self, client: &Client) -> Result<(), Failure> {
        let Destination { project, dataset, location: Some(wanted) } = &self.destination else {
            return Ok(());
        };
        let check = async || match persist(|| client.get_dataset(project, dataset)).await? {
            Some(found) if !found.location.eq_ignore_ascii_case(wanted) => Err(Failure::from(Problem::new(
                format!("the dataset {project}.{dataset} is in {}, not in {wanted}", found.location),
                "Call bq_cdc.set_destination with that location, or with another dataset.",
            ))),
            _ => Ok(()),
        };
        self.located.get_or_try_init(check).await.copied()
    }

    async fn create(&self, client: &Client) -> Result<(), Failure> {
        let (_alone, Destination { project, dataset, location }) =
            (self.creating.lock().await, &self.destination);
        if persist(|| client.get_dataset(project, dataset)).await?.is_some() {
            return Ok(());
        }
        match persist(|| client.insert_dataset(project, dataset, location.as_deref())).await {
            Err(error) if error.kind != ErrorKind::AlreadyExists => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// One attempt's knowledge of the objects, by name. `None` is one that does not exist.
type Known = HashMap<String, Option<Object>>;

pub struct Target {
    table: Arc<Table>,
    known: Mutex<Known>,
}

impl Target {
    /// Looks at what BigQuery has, checks that it is ours, and mends what is missing.
    pub async fn survey(table: &Arc<Table>) -> Result<Self, Failure> {
        table.dataset.check_location(&table.services().client).await?;
        let target = Self { table: Arc::clone(table), known: Mutex::default() };
        target.seen_generation().await?;
        let physical =
            table.journal.state(|state| state.physical.clone()).filter(|physical| physical.created);
        if let Some(physical) = physical
            && target.fetch(&mut *target.known.lock().await, &physical.name).await?.is_none()
        {
            table.journal.edit(|state| (state.run, state.physical) = (None, None));
            table.journal.log("gap", format!("The BigQuery table {} was deleted.", physical.name));
        }
        for archive in table.journal.state(|state| state.predecessors.archives.clone()) {
            if target.fetch(&mut *target.known.lock().await, &archive.name).await?.is_none() {
                table
                    .journal
                    .edit(|state| state.predecessors.archives.retain(|kept| kept.name != archive.name));
                table.journal.log(
                    "gap",
                    format!(
                        "The BigQuery table {}, with rows of detached partitions, was deleted.",
                        archive.name
                    ),
                );
            }
        }
        target.align().await?;
        Ok(target)
    }

    /// The highest generation that BigQuery has seen. Refuses to go on behind another server.
    pub async fn seen_generation(&self) -> Result<Option<u64>, Failure> {
        let mut known = self.known.lock().await;
        known.remove(&self.table.choices.bq_name);
        let seen = self
            .fetch(&mut known, &self.table.choices.bq_name)
            .await?
            .as_ref()
            .and_then(definition::generation);
        if self
            .table
            .journal
            .state(|state| state.generation.is_some() && state.generation < seen && !state.takes_over)
        {
            let message =
                format!("another server has taken over the BigQuery table {}", self.table.public_table());
            return Err(Problem::new(
                message,
                "Remove the table here, or call bq_cdc.resync to take it back.",
            )
            .into());
        }
        Ok(seen)
    }

    /// How to write rows of this schema. The table has their columns when this returns, and also
    /// those of the `upcoming` schemas, since BigQuery allows few changes to a table in a row.
    pub async fn plan(&self, schema: &Schema, upcoming: &[Schema]) -> Result<Arc<Plan>, Failure> {
        let (table, schemas) = (&self.table, std::iter::once(schema).chain(upcoming).collect());
        let state = self.align_physical(&mut *self.known.lock().await, schemas).await?;
        let physical =
            state.and_then(|state| Some((table.dataset.table(&state.physical?.name), state.layout)));
        let plan = physical
            .and_then(|(name, layout)| Plan::new(name, table.choices.mode, &table.source, schema, &layout));
        Ok(Arc::new(plan.ok_or_else(|| {
            Problem::new("the table was reset while rows were on their way", "It starts over.")
        })?))
    }

    /// Creates or patches the physical table and a mirror's view. While a copy runs, the view
    /// stays on what it showed before, if anything.
    pub async fn align(&self) -> Result<(), Failure> {
        let mut known = self.known.lock().await;
        if self.table.journal.state(|state| state.sound_run().is_none()) {
            return Ok(());
        }
        let state = self.align_physical(&mut known, Vec::new()).await?;
        match state.filter(|_| self.table.choices.mode == WriteMode::CurrentState) {
            Some(state) => self.align_view(&mut known, &state).await,
            None => Ok(()),
        }
    }

    /// Returns the state that the table now serves.
    async fn align_physical(
        &self,
        known: &mut Known,
        schemas: Vec<&Schema>,
    ) -> Result<Option<TableState>, Failure> {
        let (table, journal) = (&self.table, &self.table.journal);
        let Some(physical) = journal.state(|state| state.physical.clone()) else { return Ok(None) };
        let actual = self.fetch(known, &physical.name).await?;
        let existing = actual
            .as_ref()
            .filter(|_| table.choices.mode == WriteMode::AppendOnly)
            .map_or(&[][..], |actual| &actual.fields);
        let state = journal.edit(|state| {
            for schema in state.run.iter().map(|run| &run.schema).chain(schemas) {
                state.layout.extend(schema, table.choices.mode, existing);
            }
            state.clone()
        });
        let Some((run, generation)) = state.run.as_ref().zip(state.generation) else { return Ok(None) };
        if actual.is_none() && physical.created {
            let message = format!("the BigQuery table {} was deleted", physical.name);
            return Err(Problem::new(message, "It is made and copied again.").into());
        }
        let wanted = table.owner().physical(generation, run, &state.layout);
        self.put(known, &physical.name, &wanted).await?;
        if !physical.created {
            journal.edit(|state| state.physical.iter_mut().for_each(|physical| physical.created = true));
            journal.flush().await;
        }
        Ok(Some(state))
    }

    async fn align_view(&self, known: &mut Known, state: &TableState) -> Result<(), Failure> {
        let (Some(physical), Some(generation), Some(run)) = (&state.physical, state.generation, &state.run)
        else {
            return Ok(());
        };
        let (table, name) = (&self.table, self.table.public_table());
        let view = self.fetch(known, &name.table).await?;
        let mut shown = view.and_then(|view| definition::shown_table(&name, &view));
        if physical.complete || shown.as_ref().is_none_or(|shown| *shown == physical.name) {
            // It may be from before the table was added or restored, and so unknown to the state.
            match shown
                .replace(physical.name.clone())
                .filter(|old| *old != physical.name && !state.predecessors.knows(old))
            {
                Some(old) if table.choices.keep_detached => {
                    table.journal.log(
                        "kept",
                        format!(
                            "The view no longer shows {old}, which may hold rows of detached partitions."
                        ),
                    );
                }
                Some(old) => table.journal.edit(|state| state.predecessors.retired.push(old)),
                None => {}
            }
            let wanted =
                table.owner().view(&name, &table.dataset.table(&physical.name), generation, run, state);
            self.put(known, &name.table, &wanted).await?;
        }
        for old in table
            .journal
            .state(|state| state.predecessors.retired.clone())
            .iter()
            .filter(|&old| Some(old) != shown.as_ref())
        {
            let name = table.dataset.table(old);
            persist(|| table.services().client.delete_table(&name)).await?;
            table.journal.edit(|state| state.predecessors.retired.retain(|retired| retired != old));
            known.remove(old);
        }
        Ok(())
    }

    async fn fetch(&self, known: &mut Known, name: &str) -> Result<Option<Object>, Failure> {
        if let Some(object) = known.get(name) {
            return Ok(object.clone());
        }
        let (client, reference) = (&self.table.services().client, self.table.dataset.table(name));
        let object = persist(|| client.get_table(&reference)).await?;
        object.iter().try_for_each(|object| self.table.owner().check(&reference, object))?;
        Ok(known.entry(name.into()).or_insert(object).clone())
    }

    /// Makes the object serve as `wanted`. After each write it is read again, which also settles
    /// a write whose answer was lost and one that raced with someone else's.
    async fn put(&self, known: &mut Known, name: &str, wanted: &Object) -> Result<(), Failure> {
        const MAX_WRITES: usize = 6;
        let (table, reference) = (&self.table, self.table.dataset.table(name));
        let (services, client) = (table.services(), &table.services().client);
        for _ in 0..MAX_WRITES {
            let patch = match self.fetch(known, name).await? {
                Some(actual) if definition::generation(&actual) > definition::generation(wanted) => break,
                Some(actual) => match definition::patch(&reference, &actual, wanted)? {
                    None => return Ok(()),
                    patch => patch,
                },
                None => None,
            };
            table.journal.flush().await;
            table.updates(name).admit().await;
            known.remove(name);
            let outcome = match &patch {
                Some(patch) => persist(|| client.patch_table(&reference, patch)).await,
                None => {
                    services.table_creations.admit().await;
                    persist(|| client.insert_table(&reference, wanted)).await
                }
            };
            match outcome {
                Err(error) if error.kind == ErrorKind::NotFound && patch.is_none() => {
                    table.dataset.create(client).await?
                }
                Err(error) if !matches!(error.kind, ErrorKind::AlreadyExists | ErrorKind::Stale) => {
                    return Err(error.into());
                }
                _ => {}
            }
        }
        let message = format!("someone else keeps changing the BigQuery table {reference}");
        Err(Problem::new(message, "Check that no other server replicates to it.").into())
    }
}
