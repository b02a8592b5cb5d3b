//! What is known of a table's objects, and the calls that read and write one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bq_cdc_bigquery_types::{Error, ErrorKind, Table as Object, TableRef};
use bq_cdc_protocol::message::Problem;

use super::definition::{self, Owner};
use super::views::Wanted;
use crate::failure::{Failure, Pending};
use crate::scheduler::{Table, Ticket};

/// The dataset, the object, its descriptions, and room for a race or two.
const MAX_WRITES: usize = 6;

pub enum Call {
    /// Wait until Postgres has stored this.
    Store(Ticket),
    /// Then [`Objects::handle_read`].
    Get(TableRef),
    /// Then [`Objects::handle_written`], as for the next.
    Insert(TableRef, Box<Object>),
    Patch(TableRef, Box<Object>),
    /// Then [`Objects::handle_read`], with nothing.
    Delete(TableRef),
    CreateDataset,
}

pub type Step<T> = Result<T, Pending<Call>>;

/// What one attempt knows.
pub struct Objects {
    pub(super) table: Arc<Table>,
    /// By name. `None` is one that does not exist.
    known: BTreeMap<String, Option<Object>>,
    /// Those that are known only from a listing of the dataset.
    listed: BTreeSet<String>,
    /// By name, how often in a row an object has been written without coming to serve.
    writes: BTreeMap<String, usize>,
    lacks_dataset: bool,
    /// The public object was there when it was last read. It stays watched while a new read is outstanding.
    is_public: bool,
    /// It has been checked that the objects are this server's to write.
    pub(super) is_inspected: bool,
    /// What the view showed under an earlier state, once that has been dealt with.
    pub(super) adopted: Option<String>,
    /// A history has gained a field that its queries may not know.
    pub(super) has_grown: bool,
    pub(super) views: Option<Wanted>,
}

impl Objects {
    /// `listed` has what [`definition::listed`] keeps of some of the table's objects.
    pub fn new(table: &Arc<Table>, listed: Vec<(String, Object)>) -> Self {
        Self {
            table: Arc::clone(table),
            is_public: listed.iter().any(|(name, _)| *name == table.choices.bq_name),
            listed: listed.iter().map(|(name, _)| name.clone()).collect(),
            known: listed.into_iter().map(|(name, object)| (name, Some(object))).collect(),
            writes: BTreeMap::new(),
            lacks_dataset: false,
            is_inspected: false,
            adopted: None,
            has_grown: false,
            views: None,
        }
    }

    /// What the table's views should now be, if that may have changed since the last call.
    pub fn take_views(&mut self) -> Option<Wanted> {
        self.views.take()
    }

    pub fn existing(&self) -> Vec<String> {
        let known = self.known.iter().filter(|(_, object)| object.is_some()).map(|(name, _)| name);
        known.chain(self.unread()).cloned().collect()
    }

    fn unread(&self) -> Option<&String> {
        Some(&self.table.choices.bq_name).filter(|&name| self.is_public && !self.known.contains_key(name))
    }

    pub fn forget(&mut self, name: &str) {
        self.known.remove(name);
        self.listed.remove(name);
    }

    pub fn handle_read(&mut self, name: TableRef, object: Option<Object>) {
        if name.table == self.table.choices.bq_name {
            self.is_public = object.is_some();
        }
        self.known.insert(name.table, object);
    }

    /// The outcome of `call`, which was an insert or a patch.
    pub fn handle_written(&mut self, call: &Call, outcome: Result<(), Error>) -> Result<(), Failure> {
        let Err(error) = outcome else { return Ok(()) };
        match (&error.kind, call) {
            (ErrorKind::NotFound, Call::Insert(..)) => self.lacks_dataset = true,
            (ErrorKind::AlreadyExists | ErrorKind::Stale, _) => {}
            _ => return Err(error.into()),
        }
        Ok(())
    }

    /// Takes in a periodic look at an object. No write would show that someone has deleted a view, or a
    /// table that is idle, or has changed one that was only listed, or that another server has taken over.
    pub fn handle_watched(&mut self, name: &str, actual: Option<Object>) -> Result<(), Failure> {
        if !matches!(self.known.get(name), Some(Some(_))) && self.unread().is_none_or(|unread| unread != name)
        {
            return Ok(());
        }
        let Some(actual) = actual else { return Err(deleted(name)) };
        definition::check(&self.table, &self.table.object(name), &actual)?;
        if self.table.state(|state| state.is_behind(Some(&actual))) {
            return Err(self.table.report_fork());
        }
        let (true, Some(Some(assumed))) = (self.listed.remove(name), self.known.get_mut(name)) else {
            return Ok(());
        };
        let patch = definition::patch(&self.table.object(name), &actual, assumed);
        *assumed = actual;
        let message = format!("the BigQuery table {name} is not as it was written");
        if matches!(patch, Ok(None)) {
            Ok(())
        } else {
            Err(Problem::new(message, "It is checked again.").into())
        }
    }

    /// The object of this name, whoever has made it.
    pub(super) fn get_any(&self, name: &str) -> Step<Option<Object>> {
        self.known.get(name).cloned().ok_or_else(|| Pending::Action(Call::Get(self.table.object(name))))
    }

    /// Fails on an object that is not this table's.
    pub fn get(&self, name: &str) -> Step<Option<Object>> {
        let object = self.get_any(name)?;
        if let Some(object) = &object {
            definition::check(&self.table, &self.table.object(name), object)?;
        }
        Ok(object)
    }

    /// Every call that changes BigQuery comes after this.
    fn require_stored(&self) -> Step<()> {
        self.table.unstored().map_or(Ok(()), |ticket| Err(Pending::Action(Call::Store(ticket))))
    }

    /// Leaves an object that is not this table's.
    pub fn delete(&mut self, name: &str) -> Step<()> {
        if self.get_any(name)?.is_none_or(|object| !Owner::of(&self.table).owns(&object)) {
            self.forget(name);
            return Ok(());
        }
        self.require_stored()?;
        Err(Pending::Action(Call::Delete(self.table.object(name))))
    }

    /// Makes the object serve as `wanted`.
    pub fn put(&mut self, name: &str, wanted: &Object) -> Step<()> {
        if self.listed.contains(name) {
            if let Some(Some(listed)) = self.known.get_mut(name)
                && definition::is_listing_of(listed, wanted)
            {
                *listed = Object { labels: std::mem::take(&mut listed.labels), ..wanted.clone() };
                return Ok(());
            }
            self.forget(name);
        }
        if std::mem::take(&mut self.lacks_dataset) {
            return Err(Pending::Action(Call::CreateDataset));
        }
        let reference = self.table.object(name);
        let contested = || {
            let message = format!("someone else keeps changing the BigQuery table {reference}");
            Problem::new(message, "Check that no other server replicates to it.")
        };
        let call = match self.get(name)? {
            Some(actual) if definition::generation(&actual) > definition::generation(wanted) => {
                return Err(contested().into());
            }
            Some(actual) => match definition::patch(&reference, &actual, wanted)? {
                Some(patch) => Call::Patch(reference.clone(), Box::new(patch)),
                None => {
                    self.writes.remove(name);
                    return Ok(());
                }
            },
            None => Call::Insert(reference.clone(), Box::new(wanted.clone())),
        };
        if self.writes.get(name) == Some(&MAX_WRITES) {
            return Err(contested().into());
        }
        self.require_stored()?;
        *self.writes.entry(name.into()).or_default() += 1;
        self.forget(name);
        Err(Pending::Action(call))
    }
}

pub(super) fn deleted(name: &str) -> Failure {
    Problem::new(format!("the BigQuery table {name} was deleted"), "It is made again.").into()
}
