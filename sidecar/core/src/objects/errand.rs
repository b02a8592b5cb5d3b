//! What an errand does to each object under its name: a deletion for `drop_data`, or a claim for `take_over`.
//!
//! The table's state may be gone, so its objects are found by their names and told by their labels.
//! Postgres keeps the errand until it is reported done, and every step can be repeated.

use bq_cdc_bigquery_types::{Routine, Table as Object, TableRef};
use bq_cdc_protocol::intent::{Errand, ErrandKind, WriteMode};

use super::definition::{BEQUEST, Owner};
use crate::googlesql::history::{self, COMPACTED, Function};
use crate::state::Physical;

pub enum Treatment<T> {
    Delete,
    /// Write this, which makes it ours. [`crate::scheduler::Scheduler::end_departures`] comes first.
    Relabel(T),
    /// It is ours already.
    Nothing,
    /// It is someone else's.
    Spare,
}

pub struct Sweep<'a> {
    pub errand: &'a Errand,
    /// See [`bq_cdc_protocol::message::Start::owner`].
    pub server: &'a str,
    /// A table waits for the deletion, and is to get what users have set.
    pub has_heir: bool,
}

impl Sweep<'_> {
    pub fn object(&self, name: &str) -> TableRef {
        let Errand { project, dataset, .. } = self.errand;
        TableRef { project: project.clone(), dataset: dataset.clone(), table: name.into() }
    }

    pub fn functions(&self) -> Vec<(Function, TableRef)> {
        let all = Function::ALL.into_iter().filter(|_| self.errand.write_mode == WriteMode::AppendOnly);
        all.map(|function| (function, self.object(&function.name(&self.errand.bq_name)))).collect()
    }

    /// The names that the objects may have, views before what they read. `listed` are all in the dataset.
    pub fn names<'a>(&self, listed: impl Iterator<Item = &'a str>) -> Vec<TableRef> {
        let bq_name = self.errand.bq_name.as_str();
        let (suffixes, is_numbered): (&[&str], fn(&str) -> bool) = match self.errand.write_mode {
            WriteMode::CurrentState => (&[""], Physical::is_mirror_suffix),
            WriteMode::AppendOnly => (&history::SUFFIXES, |suffix| {
                suffix.strip_prefix(COMPACTED).is_some_and(|rest| rest.starts_with("__"))
            }),
        };
        let is_ours = |suffix: &str| match suffix.strip_suffix(BEQUEST) {
            Some(rest) => !self.has_heir && ["", COMPACTED].contains(&rest),
            None => is_numbered(suffix),
        };
        let numbered = listed.filter(|name| name.strip_prefix(bq_name).is_some_and(is_ours));
        let fixed = suffixes.iter().map(|suffix| self.object(&format!("{bq_name}{suffix}")));
        fixed.chain(numbered.map(|name| self.object(name))).collect()
    }

    fn owner(&self) -> Owner<'_> {
        Owner { server: self.server, source: &self.errand.source, mode: self.errand.write_mode }
    }

    fn judge<T>(&self, found: Option<Owner>, relabelled: impl FnOnce() -> T) -> Treatment<T> {
        let own = self.owner();
        match (self.errand.kind, found.filter(|found| found.mode == own.mode)) {
            (ErrandKind::Delete, Some(found)) if found == own => Treatment::Delete,
            (_, Some(found)) if found == own => Treatment::Nothing,
            (ErrandKind::Claim, Some(found)) if found.source == own.source => {
                Treatment::Relabel(relabelled())
            }
            (ErrandKind::Adopt, Some(found)) if found.server != own.server => {
                Treatment::Relabel(relabelled())
            }
            _ => Treatment::Spare,
        }
    }

    pub fn judge_object(&self, object: &Object) -> Treatment<Object> {
        self.judge(Owner::of_object(object), || {
            let mut labels = object.labels.clone();
            labels.extend(self.owner().labels(None));
            Object { etag: object.etag.clone(), labels, ..Object::default() }
        })
    }

    pub fn judge_function(&self, function: Function, routine: &Routine) -> Treatment<Routine> {
        self.judge(Owner::of_routine(routine), || Routine {
            etag: routine.etag.clone(),
            ..self.owner().function(function, &self.errand.bq_name, routine.definition_body.clone())
        })
    }
}
