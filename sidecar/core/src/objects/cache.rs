//! What is known of a table's objects, and the calls that read and write one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bq_cdc_bigquery_types::{
    Dataset, Error, ErrorKind, Expiry, Grants, RowPolicy, Table as Object, TableRef,
};
use bq_cdc_protocol::message::Problem;

use super::definition::{self, Owner};
use super::views::Wanted;
use super::{cautions, expiry, repeats};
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
    /// Then [`Objects::handle_dataset`].
    GetDataset,
    /// Then [`Objects::handle_policies`].
    GetPolicies(TableRef),
    /// Then [`Objects::handle_grants`].
    GetGrants(TableRef),
    /// Then [`Objects::handle_written`], as for the next two.
    PutPolicy(TableRef, Box<RowPolicy>),
    DeletePolicy(TableRef, String),
    SetGrants(TableRef, Box<Grants>),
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
    /// Those in which the last periodic look missed a tag.
    untagged: BTreeSet<String>,
    /// Those that have just been made, and have yet to serve.
    made: BTreeSet<String>,
    /// Read only for an object that has an expiry.
    dataset: Option<Dataset>,
    /// What users set is read again for each occasion on which it is carried over. With the objects that have been.
    occasions: BTreeMap<String, BTreeSet<String>>,
    policies: BTreeMap<String, Vec<RowPolicy>>,
    grants: BTreeMap<String, Grants>,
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
            untagged: BTreeSet::new(),
            made: BTreeSet::new(),
            dataset: None,
            occasions: BTreeMap::new(),
            policies: BTreeMap::new(),
            grants: BTreeMap::new(),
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

    /// Forgets an object, unless it has been read for this occasion. True if it has forgotten it.
    pub(super) fn refresh(&mut self, name: &str, occasion: &str) -> bool {
        if !self.occasions.contains_key(occasion) {
            self.policies.clear();
            self.grants.clear();
        }
        let is_due = self.occasions.entry(occasion.into()).or_default().insert(name.into());
        if is_due {
            self.forget(name);
        }
        is_due
    }

    /// A step is done, so the next one reads everything again that it carries over.
    pub(super) fn end_occasions(&mut self) {
        self.occasions.clear();
    }

    pub(super) fn is_listed(&self, name: &str) -> bool {
        self.listed.contains(name)
    }

    /// A job has made the object, so whatever expiry it has is its dataset's.
    pub fn note_made(&mut self, name: &str) {
        self.forget(name);
        self.made.insert(name.into());
    }

    /// The object serves, so the writes that it took were no race.
    pub(super) fn note_served(&mut self, name: &str) {
        self.writes.remove(name);
    }

    pub fn handle_dataset(&mut self, dataset: Option<Dataset>) {
        self.dataset = Some(dataset.unwrap_or_default());
    }

    pub fn handle_policies(&mut self, name: &TableRef, policies: Vec<RowPolicy>) {
        self.policies.insert(name.table.clone(), policies);
    }

    pub fn handle_grants(&mut self, name: &TableRef, grants: Grants) {
        self.grants.insert(name.table.clone(), grants);
    }

    pub(super) fn policies(&self, name: &str) -> Step<Vec<RowPolicy>> {
        self.policies
            .get(name)
            .cloned()
            .ok_or_else(|| Pending::Action(Call::GetPolicies(self.table.object(name))))
    }

    pub(super) fn grants(&self, name: &str) -> Step<Grants> {
        self.grants
            .get(name)
            .cloned()
            .ok_or_else(|| Pending::Action(Call::GetGrants(self.table.object(name))))
    }

    pub fn handle_read(&mut self, name: TableRef, object: Option<Object>) {
        if object.is_none() {
            cautions::note(&self.table, &name.table, None);
            self.policies.remove(&name.table);
            self.grants.remove(&name.table);
        }
        if name.table == self.table.choices.bq_name {
            self.is_public = object.is_some();
        }
        self.known.insert(name.table, object);
    }

    /// The outcome of `call`, which was a write other than the deletion of an object.
    pub fn handle_written(&mut self, call: &Call, outcome: Result<(), Error>) -> Result<(), Failure> {
        match (call, outcome) {
            (Call::PutPolicy(name, policy), Err(error)) if error.kind == ErrorKind::Invalid => {
                return Err(refused_policy(name, policy, &error.message).into());
            }
            (Call::PutPolicy(name, new), Ok(())) => {
                let policies = self.policies.entry(name.table.clone()).or_default();
                policies.retain(|policy| policy.id != new.id);
                policies.push(RowPolicy::clone(new));
            }
            (Call::DeletePolicy(name, id), Ok(())) => {
                self.policies.entry(name.table.clone()).or_default().retain(|policy| policy.id != *id);
            }
            (Call::SetGrants(name, grants), Ok(())) => self.handle_grants(name, Grants::clone(grants)),
            (Call::Insert(name, _), Ok(())) => self.note_made(&name.table),
            (_, Ok(())) => {}
            (Call::Insert(..), Err(error)) if error.kind == ErrorKind::NotFound => self.lacks_dataset = true,
            (Call::Insert(..) | Call::Patch(..), Err(error))
                if matches!(error.kind, ErrorKind::AlreadyExists | ErrorKind::Stale) => {}
            (_, Err(error)) => return Err(error.into()),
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
        cautions::note(&self.table, name, Some(&actual));
        repeats::check(&self.table, &self.table.object(name), &actual)?;
        // By a second look, the review has had its turn to give the tag.
        match repeats::to_tag(&self.table, name, &actual).first() {
            Some(own) if !self.untagged.insert(name.into()) => {
                let message = format!("{} of {name} repeats a tagged column, and has no tag", own.name);
                return Err(Problem::new(message, "It is given one.").into());
            }
            Some(_) => {}
            None => drop(self.untagged.remove(name)),
        }
        let (true, Some(Some(assumed))) = (self.listed.remove(name), self.known.get_mut(name)) else {
            return Ok(());
        };
        let patch = definition::patch(&self.table.object(name), &actual, assumed, Expiry::default());
        *assumed = actual;
        let message = format!("the BigQuery table {name} is not as it was written");
        if matches!(patch, Ok(None)) {
            Ok(())
        } else {
            Err(Problem::new(message, "It is checked again.").into())
        }
    }

    /// The object of this name, whoever has made it.
    pub fn get_any(&self, name: &str) -> Step<Option<Object>> {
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
            Some(actual) => {
                let Some(patch) = self.patch(name, &actual, wanted)? else {
                    self.note_served(name);
                    self.made.remove(name);
                    cautions::note(&self.table, name, Some(&actual));
                    return Ok(repeats::check(&self.table, &reference, &actual)?);
                };
                Call::Patch(reference.clone(), Box::new(patch))
            }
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

    fn patch(&self, name: &str, actual: &Object, wanted: &Object) -> Step<Option<Object>> {
        let (expiry, mut wanted) = (self.inherited_expiry(name, actual)?, wanted.clone());
        wanted.fields.splice(..0, repeats::to_tag(&self.table, name, actual));
        let is_first_try = !self.writes.contains_key(name) && self.table.unstored().is_none();
        if expiry != Expiry::default() && actual.expiry.has_rows && !self.made.contains(name) && is_first_try
        {
            self.table.log("placement", format!("The expiry that {name} had from its dataset is removed."));
        }
        Ok(definition::patch(&self.table.object(name), actual, &wanted, expiry)?)
    }

    /// Removes an expiry that an object has from its dataset, and tags the columns that repeat tagged ones.
    /// Leaves an object that is not this table's.
    pub fn mend(&mut self, name: &str) -> Step<()> {
        let actual = self.get_any(name)?.filter(|actual| Owner::of(&self.table).owns(actual));
        actual.map_or(Ok(()), |actual| self.put(name, &actual))
    }

    fn inherited_expiry(&self, name: &str, actual: &Object) -> Step<Expiry> {
        match &self.dataset {
            _ if self.made.contains(name) || !actual.expiry.is_set() => Ok(expiry::all(actual)),
            Some(dataset) => Ok(expiry::inherited(actual, dataset)),
            None => Err(Pending::Action(Call::GetDataset)),
        }
    }
}

pub(super) fn refused_policy(heir: &TableRef, policy: &RowPolicy, why: &str) -> Problem {
    Problem::new(
        format!("the row access policy {} cannot be given to {heir}: {why}", policy.id),
        format!(
            "Change or drop the policy on the table that has it. If that is deleted or has another bq_name, create one \
             of that name on {heir}. No change is lost meanwhile."
        ),
    )
}

pub(super) fn deleted(name: &str) -> Failure {
    Problem::new(format!("the BigQuery table {name} was deleted"), "It is made again.").into()
}
