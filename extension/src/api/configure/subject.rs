//! The table that a call is about.

use std::time::Duration;

use bq_cdc_spec::binding::Sighting;
use bq_cdc_spec::check::Shape;
use bq_cdc_spec::inherit::{self, Derivation, Inheritance, Keys};
use bq_cdc_spec::{Binding, Bound, Error, names};

use crate::pg::relation::{Lock, Relation};
use crate::pg::{changes, process};
use crate::source::refusal::Refusal;
use crate::source::rights;
use crate::store::configuration::{self, Entry, StoredRule};
use crate::store::options::{Attached, Options};

pub const LOCK_NOT_AVAILABLE: &str = "55P03";

/// It is locked, so its columns stay as they are.
pub struct Subject {
    pub relation: Relation,
    /// As SQL writes it.
    pub name: String,
    pub shape: Shape,
    pub sighting: Sighting,
    _lock: Lock,
}

impl Subject {
    pub fn open(oid: u32) -> Result<Self, Error> {
        Self::locked(oid, Lock::wait_for(oid))
    }

    /// For a rule: a table that is locked for long must keep no other waiting.
    pub fn open_soon(oid: u32) -> Result<Self, Error> {
        for _ in 0..10 {
            match Lock::attempt(oid) {
                Some(lock) => return Self::locked(oid, lock),
                None => process::sleep(Duration::from_millis(10)),
            }
        }
        Err(Error::new(
            LOCK_NOT_AVAILABLE,
            "Another transaction has it locked.",
            "It is added once that transaction ends.",
        ))
    }

    fn locked(oid: u32, _lock: Lock) -> Result<Self, Error> {
        let relation =
            Relation::open(oid).ok_or_else(|| Error::from(Refusal::dropped()).about(&oid.to_string()))?;
        let name = relation.qualified_name();
        let columns =
            relation.attributes().into_iter().map(|column| (column.name.clone(), column.column_types()));
        let shape =
            Shape { name: name.clone(), is_partitioned: relation.kind() == b'p', columns: columns.collect() };
        Ok(Self { relation, name, shape, sighting: changes::sighting(oid), _lock })
    }

    pub fn oid(&self) -> u32 {
        self.relation.oid()
    }

    pub fn columns(&self) -> Vec<&str> {
        self.shape.columns.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// Its columns, with every name that is known of them.
    pub fn binding(&self) -> Binding {
        Binding::new(&self.sighting)
    }

    pub fn usual_bq_name(&self) -> String {
        names::table_name(&self.relation.schema_name(), &self.relation.name())
    }

    /// Another table's options, or its own, as they apply to it now.
    pub fn adopt(&self, entry: &Entry) -> Bound {
        match entry.relation() == self.oid() {
            true => entry.options.table.clone().observe(&self.sighting),
            false => entry.observed().rebind(&self.sighting),
        }
    }

    pub fn inherit_from(&self, entry: &Entry, derivations: &[Derivation]) -> Inheritance {
        let from = match entry.relation() == self.oid() {
            true => "its earlier options".into(),
            false => format!("{}table {}", if entry.is_gone { "the former " } else { "" }, entry.name),
        };
        Inheritance::of_relative(from, entry.observed(), entry.filter_by, &self.sighting, derivations)
    }

    /// Refuses unless the role may read all that the table sends under these options.
    pub fn require_readable(&self, options: &Options, role: u32) -> Result<(), Error> {
        rights::check_reader(&self.relation, &Options { added_by: role, ..options.clone() }).map_err(
            |refusal| Error::from(refusal).saying(format!("permission denied for table \"{}\"", self.name)),
        )
    }

    /// Nothing is to be gained from a table that is read with the caller's own rights.
    pub fn require_changeable(&self, entry: &Entry, caller: u32) -> Result<(), Error> {
        if entry.options.added_by == caller { Ok(()) } else { self.require_readable(&entry.options, caller) }
    }

    /// The partitions that have brought options into it.
    pub fn attached(&self) -> Vec<Attached> {
        configuration::read("_attached", &self.oid())
    }

    /// Brings the names in its stored filter up to date.
    pub fn follow_filter_names(&self) {
        configuration::write::<()>("_follow_filter_names_of", &self.oid());
    }
}

/// What the rules that match a table hide in it. A rule that excludes the table does not filter it.
pub fn from_rules(rules: &[(StoredRule, bool)]) -> Result<Vec<Inheritance>, Error> {
    let inheritance = |(stored, excludes): &(StoredRule, bool)| {
        let options = stored.rule()?.options;
        let filter = options.filter().filter(|_| !excludes);
        Ok(Inheritance {
            from: format!("a rule of schema {}", stored.schema),
            filter: filter.map(|text| inherit::Filter {
                text: text.into(),
                spelled: text.into(),
                author: stored.filter_by,
                keys: if options.sends_filtered_keys() { Keys::Sent } else { Keys::Unasked },
            }),
            patterns: options.hide.unwrap_or_default(),
            ..Inheritance::default()
        })
    };
    rules.iter().map(inheritance).collect()
}
