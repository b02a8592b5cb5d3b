//! The rows that the public functions read and write. The SQL is in `sql/51_configuration.sql`.
//!
//! Each read is of the latest commits, whatever the isolation level.

use std::collections::BTreeMap;

use bq_cdc_protocol::TableId;
use bq_cdc_spec::binding::ColumnId;
use bq_cdc_spec::inherit::Derivation;
use bq_cdc_spec::placement::Place;
use bq_cdc_spec::rule::Rule;
use bq_cdc_spec::takers::{self, Verdict};
use bq_cdc_spec::{Bound, Error, Spec, WriteMode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use super::options::Options;
use crate::pg::changes;
use crate::pg::spi::{self, Access};

pub fn read<T: DeserializeOwned>(function: &'static str, argument: &impl Serialize) -> T {
    spi::call(function, Access::Read, argument)
}

pub fn write<T: DeserializeOwned>(function: &'static str, argument: &impl Serialize) -> T {
    spi::call(function, Access::Write, argument)
}

/// Reads an interval as Postgres does.
pub fn seconds(text: &str) -> Option<f64> {
    read("_seconds", &text)
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Replicated,
    /// No rule adds it again.
    Removed,
    /// No rule adds it, nor a table that takes its name, nor its partitions and children.
    Excluded,
    /// A rule may add it.
    Released,
}

/// A row of `bq_cdc.sources` or of `bq_cdc.left_out`.
#[derive(Clone, Deserialize)]
pub struct Entry {
    pub id: TableId,
    pub standing: Standing,
    /// As SQL writes it.
    pub name: String,
    pub is_gone: bool,
    /// It has been removed, and its last changes are on their way.
    pub is_departing: bool,
    /// Some of its data in BigQuery is yet to be deleted.
    pub is_deleting: bool,
    pub added_as: String,
    pub options: Options,
    /// The author of its row filter.
    pub filter_by: u32,
    /// Where it is written now, if it is replicated.
    pub place: Option<Place>,
    /// Where it was written before.
    pub places: Vec<Place>,
    /// Those of all its places that are the original's, of which this database is a copy.
    pub foreign_places: Vec<Place>,
    /// The rule that added it.
    pub rule: Option<i64>,
    /// It took the place of another by its name, and no call has named it since.
    pub is_unasked: bool,
    pub exposures: Vec<Exposure>,
}

impl Entry {
    pub fn relation(&self) -> u32 {
        self.options.table.binding.relation
    }

    pub fn observed(&self) -> Bound {
        let (table, sighting) = (&self.options.table, changes::sighting(self.relation()));
        // Nobody stores the options of a dropped table anew.
        match self.is_gone.then(|| takers::judge(table, &sighting)) {
            Some(Verdict::Follow(followed, _)) => *followed,
            _ => table.clone().observe(&sighting),
        }
    }

    pub fn all_places(&self) -> impl Iterator<Item = Place> {
        self.places.iter().chain(&self.place).cloned()
    }
}

/// Something that a table has sent since release 0.1.0, and that would now be held back.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Exposure {
    pub subject: Exposed,
    pub problem: String,
    pub hint: String,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Exposed {
    Column(ColumnId),
    Rows,
    /// Those of a polled table's filtered rows.
    Keys,
    Table,
}

/// A row of `bq_cdc.watched_schemas`.
#[derive(Deserialize)]
pub struct StoredRule {
    pub id: i64,
    pub namespace: u32,
    /// As SQL writes it.
    pub schema: String,
    pub added_by: u32,
    /// The author of its row filter.
    pub filter_by: u32,
    include: Vec<String>,
    exclude: Vec<String>,
    modes: BTreeMap<String, WriteMode>,
    /// As users write them.
    options: Map<String, Json>,
}

impl StoredRule {
    pub fn rule(&self) -> Result<Rule, Error> {
        let options = Spec::take(&mut self.options.clone(), &seconds)?.tidy();
        Ok(Rule {
            include: self.include.clone(),
            exclude: self.exclude.clone(),
            modes: self.modes.clone(),
            options,
        })
    }
}

/// All that bears on the options of one relation.
#[derive(Deserialize)]
pub struct Relatives {
    pub own: Option<Entry>,
    /// The entries without a table whose place it takes, the newest first.
    pub predecessors: Vec<Entry>,
    /// Those that hide something among its parents and children, present or former, and the tables that have had its name.
    pub others: Vec<Entry>,
    /// The entry that has let go of it, and that no other table has taken yet.
    pub vacated: Option<Entry>,
    /// Those of `predecessors` and `others` that have passed their options on to a later predecessor, where calls
    /// may have changed them since.
    outdated: Vec<TableId>,
    /// Of the tables without options among those that it may have rows of, oldest first.
    pub derivations: Vec<Derivation>,
    /// The rules whose `include` matches it, each with whether its `exclude` does too.
    pub rules: Vec<(StoredRule, bool)>,
}

impl Relatives {
    pub fn of(relation: u32) -> Self {
        read("_relatives", &relation)
    }

    /// Those that it inherits from.
    pub fn bequeathing(&self) -> impl Iterator<Item = &Entry> {
        self.predecessors.iter().chain(&self.others).filter(|entry| !self.outdated.contains(&entry.id))
    }

    pub fn replicated(&self) -> Option<&Entry> {
        self.own.as_ref().filter(|own| own.standing == Standing::Replicated)
    }
}

/// What `bq_cdc._store_table` is to do.
#[derive(Serialize)]
pub struct Storing {
    /// `None` for a table that is not replicated yet.
    pub id: Option<TableId>,
    /// The rows whose place it takes.
    pub replaces: Vec<TableId>,
    pub table: Bound,
    pub added_as: String,
    pub added_by: u32,
    pub filter_by: u32,
    pub places: Vec<Place>,
    /// Their objects in BigQuery are deleted.
    pub deletions: Vec<Place>,
    pub rule: Option<i64>,
    pub exposures: Vec<Exposure>,
    pub copy: Copy,
    /// Whether commits from now on give other rows or values.
    pub sends_other: bool,
    /// The partitions whose options this settles, each with how often it has been attached.
    pub settled: Vec<(u32, usize)>,
    /// The partitions with a filter of their own that it has waited at.
    pub filtered_parts: Vec<u32>,
    /// Whether its filter has just been read, and so means what its names mean now.
    pub has_new_filter: bool,
    /// Whether this follows a name, and no call has asked for it.
    pub is_unasked: bool,
    /// Each with its detail.
    pub events: Vec<(&'static str, String)>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Copy {
    No,
    NextGeneration,
    /// Under a new id, and so with no state.
    Afresh,
}
