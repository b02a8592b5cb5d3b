//! Stores a table's options anew once other columns have the names that they list. See [`bq_cdc_spec::takers`].

use bq_cdc_spec::change;
use bq_cdc_spec::takers::{self, Verdict};
use serde::Deserialize;

use super::session::Session;
use super::subject::Subject;
use crate::source::describe;
use crate::store::Options;
use crate::store::configuration::{Copy, Entry, Relatives, Storing};

#[derive(Deserialize)]
pub struct Arguments {
    relation: u32,
}

/// A table that is locked or gone is left for the next round.
pub fn follow_soon(session: &mut Session, Arguments { relation }: Arguments) {
    if let Ok(subject) = Subject::open_soon(relation) {
        catch_up(session, &subject);
    }
}

/// For a call: all that bears on the table, once its options are as the recorder would have them.
pub fn catch_up(session: &mut Session, subject: &Subject) -> Relatives {
    subject.follow_filter_names();
    let relatives = Relatives::of(subject.oid());
    match relatives.replicated().is_some_and(|entry| follow(session, subject, entry)) {
        true => Relatives::of(subject.oid()),
        false => relatives,
    }
}

/// True if it has stored anything. It refuses nothing: the workers check the rights and the key, and pass
/// over a layout or a type that does not suit.
fn follow(session: &mut Session, subject: &Subject, entry: &Entry) -> bool {
    let Verdict::Follow(table, names) = takers::judge(&entry.options.table, &subject.sighting) else {
        return false;
    };
    let (old, new) = (&entry.options, Options { table: *table, ..entry.options.clone() });
    let sends_other = describe::columns(&subject.relation, old) != describe::columns(&subject.relation, &new);
    let is_copied = change::reason_to_copy(&old.spec(), &new.spec(), sends_other).is_some();
    let event =
        |name| ("column_replaced", format!("Another column has taken the name \"{name}\", and its options."));
    session.store(&Storing {
        id: Some(entry.id),
        replaces: Vec::new(),
        table: new.table,
        added_as: entry.added_as.clone(),
        added_by: old.added_by,
        filter_by: entry.filter_by,
        places: entry.places.clone(),
        deletions: Vec::new(),
        rule: entry.rule,
        exposures: entry.exposures.clone(),
        copy: if is_copied { Copy::NextGeneration } else { Copy::No },
        sends_other,
        settled: Vec::new(),
        filtered_parts: Vec::new(),
        has_new_filter: false,
        is_unasked: true,
        events: names.into_iter().map(event).collect(),
    });
    true
}
