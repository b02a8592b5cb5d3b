//! Reads and writes a table's objects in BigQuery, within its rate limits, and remembers them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bq_cdc_bigquery::{ErrorKind, Table as Object};
use bq_cdc_protocol::message::Problem;

use super::{Table, definition};
use crate::failure::{Failure, persist};

/// The dataset, the object, its descriptions, and room for a race or two.
const MAX_WRITES: usize = 6;

/// What one attempt knows.
pub struct Objects {
    table: Arc<Table>,
    /// By name. `None` is one that does not exist.
    known: HashMap<String, Option<Object>>,
    /// Those that are known only from the [`super::listing`].
    unread: HashSet<String>,
}

impl Objects {
    pub fn new(table: &Arc<Table>) -> Self {
        Self::from_outlines(table, Vec::new())
    }

    pub fn from_outlines(table: &Arc<Table>, outlines: Vec<(String, Object)>) -> Self {
        let unread = outlines.iter().map(|(name, _)| name.clone()).collect();
        let known = outlines.into_iter().map(|(name, outline)| (name, Some(outline))).collect();
        Self { table: Arc::clone(table), known, unread }
    }

    /// Takes note of an object that has been read. False if it is not what its outline promised.
    pub fn confirm(&mut self, name: &str, actual: Object) -> bool {
        let Some(Some(assumed)) = self.unread.take(name).and_then(|name| self.known.get_mut(&name)) else {
            return true;
        };
        let patch = definition::patch(&self.table.dataset.table(name), &actual, assumed);
        *assumed = actual;
        matches!(patch, Ok(None))
    }

    pub fn existing(&self) -> Vec<String> {
        self.known.iter().filter(|(_, object)| object.is_some()).map(|(name, _)| name.clone()).collect()
    }

    pub fn forget(&mut self, name: &str) {
        self.known.remove(name);
        self.unread.remove(name);
    }

    /// Fails on an object that is not this table's.
    pub async fn get(&mut self, name: &str) -> Result<Option<Object>, Failure> {
        if let Some(object) = self.known.get(name) {
            return Ok(object.clone());
        }
        let (client, reference) = (&self.table.services().client, self.table.dataset.table(name));
        let object = persist(|| client.get_table(&reference)).await?;
        object.iter().try_for_each(|object| self.table.owner().check(&reference, object))?;
        Ok(self.known.entry(name.into()).or_insert(object).clone())
    }

    pub async fn delete(&mut self, name: &str) -> Result<(), Failure> {
        self.forget(name);
        let (client, reference) = (&self.table.services().client, self.table.dataset.table(name));
        Ok(persist(|| client.delete_table(&reference)).await?)
    }

    /// Makes the object serve as `wanted`. After each write it is read again, which also settles
    /// a write whose answer was lost and one that raced with someone else's.
    pub async fn put(&mut self, name: &str, wanted: &Object) -> Result<(), Failure> {
        if self.unread.contains(name) {
            if let Some(Some(outline)) = self.known.get_mut(name)
                && definition::is_outline_of(outline, wanted)
            {
                *outline = Object { labels: std::mem::take(&mut outline.labels), ..wanted.clone() };
                return Ok(());
            }
            self.forget(name);
        }
        let reference = self.table.dataset.table(name);
        for _ in 0..MAX_WRITES {
            let patch = match self.get(name).await? {
                Some(actual) if definition::generation(&actual) > definition::generation(wanted) => break,
                Some(actual) => match definition::patch(&reference, &actual, wanted)? {
                    None => return Ok(()),
                    patch => patch,
                },
                None => None,
            };
            self.forget(name);
            self.write(name, wanted, patch.as_ref()).await?;
        }
        let message = format!("someone else keeps changing the BigQuery table {reference}");
        Err(Problem::new(message, "Check that no other server replicates to it.").into())
    }

    /// Sends the patch, or creates the object if there is none.
    async fn write(&self, name: &str, wanted: &Object, patch: Option<&Object>) -> Result<(), Failure> {
        let (table, reference) = (&self.table, self.table.dataset.table(name));
        let client = &table.services().client;
        table.journal.flush().await;
        table.updates(name).admit().await;
        let outcome = match patch {
            Some(patch) => persist(|| client.patch_table(&reference, patch)).await,
            None => persist(|| client.insert_table(&reference, wanted)).await,
        };
        let Err(error) = outcome else { return Ok(()) };
        match error.kind {
            ErrorKind::NotFound if patch.is_none() => table.dataset.create(client).await,
            ErrorKind::AlreadyExists | ErrorKind::Stale => Ok(()),
            _ => Err(error.into()),
        }
    }
}
