//! What decides the rows and columns that a table sends, as `bq_cdc._options` gives it.

use std::collections::HashMap;

use bq_cdc_spec::{Bound, Spec, Treatment, WriteMode, hiding};
use serde::Deserialize;

use crate::pg::catalog::ObjectKind;
use crate::pg::cell::Printing;
use crate::pg::changes;
use crate::pg::relation::{Attribute, Relation};

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Options {
    pub table: Bound,
    pub filter: Option<Filter>,
    /// The role whose rights the table is read with.
    pub added_by: u32,
    pub salt: Option<String>,
    pub attached: Vec<Attached>,
}

/// One of [`changes::attached`].
#[derive(Clone, PartialEq, Deserialize)]
pub struct Attached {
    pub relation: u32,
    /// How often it has been attached.
    pub times: usize,
    /// What it hides or has inherited, until a call has settled what the whole table hides of that.
    pub unsettled: Vec<Relative>,
    /// It is a child that has been excluded or removed, and no call has settled that its rows are sent.
    pub is_left_out: bool,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct Relative {
    pub table: Bound,
    pub filter_by: u32,
}

/// What is sent of each column of one table.
pub struct Treatments(Option<HashMap<i16, Treatment>>);

#[derive(Clone, PartialEq, Deserialize)]
pub struct Filter {
    /// With names qualified, constants in a fixed style, and `$n` for the nth of `columns`.
    pub expression: String,
    pub columns: Vec<i16>,
    /// The role that it runs as.
    pub author: u32,
    /// Tells it from the table's other filters.
    pub id: i32,
    /// What the names in `expression` meant when it was written.
    pub objects: Vec<Object>,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct Object {
    pub kind: ObjectKind,
    pub oid: u32,
    /// As the expression has it. A label's is followed by `::` and its type's.
    pub name: String,
    /// For an enum, the table and the attnum of a column of the filter that had this type.
    pub column: Option<(u32, i16)>,
}

impl Treatments {
    /// A column that is not known is left out.
    pub fn of(&self, attribute: &Attribute) -> Treatment {
        let known =
            |known: &HashMap<_, _>| known.get(&attribute.attnum).copied().unwrap_or(Treatment::Exclude);
        self.0.as_ref().map_or(Treatment::Clear, known)
    }
}

/// Brings stored options up to date with their table.
pub fn observed(table: &Bound) -> Bound {
    table.clone().observe(&changes::sighting(table.binding.relation))
}

impl Options {
    pub fn spec(&self) -> Spec<i16> {
        self.table.by_attnum()
    }

    pub fn is_mirror(&self) -> bool {
        self.table.spec.options.mode() == WriteMode::CurrentState
    }

    /// By the catalog as it is, or was at the moment being decoded.
    pub fn treatments(&self, root: &Relation) -> Treatments {
        Treatments(self.table.spec.options.hides_columns().then(|| {
            let binding = self.table.binding.clone().observe(&changes::sighting(root.oid()));
            let treatments = hiding::treatments(&self.table.spec.options, &binding);
            binding.columns.iter().map(|column| column.attnum).zip(treatments).collect()
        }))
    }

    /// Set for a source that is not followed in the WAL, even if it has no key.
    pub fn polled_key(&self) -> Option<Vec<i16>> {
        self.table.spec.options.is_polled().then(|| self.spec().key.into_iter().flatten().collect())
    }

    pub fn polled_cursor(&self) -> Option<i16> {
        self.table.spec.options.cursor_column.as_ref().map(|cursor| self.table.attnum(cursor.0))
    }

    pub fn printing(&self) -> Printing<'_> {
        Printing { reader: self.added_by, salt: self.salt.as_deref() }
    }

    pub fn filters_by(&self, attnum: i16) -> bool {
        self.filter.as_ref().is_some_and(|filter| filter.columns.contains(&attnum))
    }
}
