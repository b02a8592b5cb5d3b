//! A view that a rule adds must not show what the tables under it hide.

use std::collections::BTreeSet;

use bq_cdc_spec::inherit::Inheritance;
use bq_cdc_spec::{Bound, Error, Spec};
use serde::Deserialize;

use super::add;
use super::schema_names::SchemaNames;
use super::session::Session;
use super::subject::Subject;
use crate::store::configuration::{self, Relatives};

/// What a view reads, through any other views.
#[derive(Deserialize)]
struct Facts {
    /// The names of all the columns of the tables under it.
    names: BTreeSet<String>,
    /// Whether each of its columns, and of the views under it, is just a column of that name.
    is_plain: bool,
    has_whole_row: bool,
    tables: Vec<Read>,
}

#[derive(Deserialize)]
struct Read {
    relation: u32,
    columns: Vec<String>,
    is_excluded: bool,
}

/// What it hides in the columns of the same names. A view that may show more is refused.
pub fn likewise(
    session: &Session,
    view: &Subject,
    names: &mut SchemaNames,
) -> Result<Vec<Inheritance>, Error> {
    let facts: Facts = configuration::read("_view_facts", &view.oid());
    let may_rename = !facts.is_plain || view.columns().iter().any(|&name| !facts.names.contains(name));
    let inheritance = |read: &Read| {
        let (table, relatives) = (Subject::open_soon(read.relation)?, Relatives::of(read.relation));
        // A table that is not replicated yet counts with all that it would inherit.
        let (mut hidden, is_filtered) = match relatives.replicated().map(|entry| table.adopt(entry)) {
            Some(own) => (own.hidden(), own.spec.filter.is_some()),
            None => {
                let likewise = [names.inheritance(&table, &[table.oid(), view.oid()])];
                let spec = add::wish(
                    session,
                    &table,
                    &relatives,
                    relatives.own.as_ref(),
                    &Spec::default(),
                    &likewise,
                )?
                .spec;
                (Bound::new(&table.sighting).with(&spec, |_, _| false).hidden(), spec.filter().is_some())
            }
        };
        let reads_hidden = facts.has_whole_row && !hidden.is_empty()
            || read.columns.iter().any(|name| hidden.contains_key(name));
        let fault = if read.is_excluded && relatives.replicated().is_none() {
            "is excluded"
        } else if table.attached().iter().any(|part| !part.unsettled.is_empty() || part.is_left_out) {
            "has a partition with options of its own"
        } else if is_filtered {
            "has a row filter"
        } else if reads_hidden && may_rename {
            "hides a column that the view may show under another name"
        } else {
            let (shown, by_name) = (view.binding(), std::mem::take(&mut hidden));
            for (_, column) in shown.present() {
                let treatment = column.names.iter().filter_map(|name| by_name.get(name)).max();
                hidden.extend(treatment.map(|&treatment| (column.name().to_owned(), treatment)));
            }
            return Ok(Inheritance {
                from: format!("table {}", table.name),
                hidden,
                ..Inheritance::default()
            });
        };
        let hint = "Exclude it from the rule. Or call add_table for it, with options that hide what must stay hidden.";
        Err(Error::new(
            Error::NOT_IN_PREREQUISITE_STATE,
            format!("It reads {}, which {fault}.", table.name),
            hint,
        ))
    };
    facts.tables.iter().map(inheritance).collect()
}
