//! Removing a table. What it hid, and where it was written, are remembered.

use bq_cdc_spec::placement::Place;
use bq_cdc_spec::{Error, Spec};
use serde::Deserialize;
use serde_json::json;

use super::old_rows;
use super::session::{Effect, Session};
use super::subject::Subject;
use crate::pg::role;
use crate::store::configuration::{self, Entry, Standing};

#[derive(Deserialize)]
pub struct Arguments {
    /// `None` if no relation has the name.
    relation: Option<u32>,
    name: Option<String>,
    /// The caller's search path.
    path: Option<Vec<String>>,
    drop_data: Option<bool>,
    force: Option<bool>,
}

pub fn not_replicated(table: &str) -> Error {
    let hint = "To list the replicated tables, run: SELECT table_name FROM bq_cdc.tables;";
    Error::new("42704", "It has not been added, or has been removed.", hint)
        .saying(format!("table \"{table}\" is not replicated by bq_cdc"))
}

/// What becomes of the changes that BigQuery does not have yet, and of what it has.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Deliver,
    GiveUp,
    DropData,
}

/// `remove_table`. A table that was removed earlier can still have its data deleted, and its last changes or that
/// deletion given up.
pub fn by_name(
    session: &mut Session,
    Arguments { relation, name, path, drop_data, force }: Arguments,
) -> Result<(), Error> {
    session.begin();
    let ending = match (drop_data, force) {
        (Some(true), _) => Ending::DropData,
        (_, Some(true)) => Ending::GiveUp,
        _ => Ending::Deliver,
    };
    let question = json!({ "relation": relation, "name": name, "path": path });
    let entries: Vec<Entry> = configuration::read("_entries_named", &question);
    let is_meant = |entry: &&Entry| {
        entry.standing == Standing::Replicated
            || ending == Ending::DropData && !entry.places.is_empty()
            || ending == Ending::GiveUp && (entry.is_departing || entry.is_deleting)
    };
    let Some(entry) = entries.iter().find(is_meant) else {
        let error = not_replicated(&format!("{:.200}", name.as_deref().unwrap_or("NULL")));
        return Err(if relation.is_none() && name.is_some() {
            Error { sqlstate: "42P01", ..error }
        } else {
            error
        });
    };
    let standing = if entry.standing == Standing::Replicated { Standing::Removed } else { entry.standing };
    remove(session, entry, standing, ending)
}

fn not_taken_over(entry: &Entry) -> Error {
    let name = |place: &Place| format!("{}.{}.{}", place.project, place.dataset, place.bq_name);
    let names: Vec<_> = entry.foreign_places.iter().map(name).collect();
    let detail = format!(
        "This database is a copy, and has not taken over what another server wrote to {}.",
        names.join(", ")
    );
    let fix = match entry.standing == Standing::Replicated && !entry.is_gone {
        true => format!("first run: {}", Spec::default().call("take_over", &entry.name)),
        false => "first add the table there, and call bq_cdc.take_over for it.".into(),
    };
    let hint = format!("Keep the data by leaving drop_data out. To delete it from here, {fix}");
    Error { detail, hint, ..old_rows::not_ours() }
}

pub fn remove(session: &mut Session, entry: &Entry, standing: Standing, ending: Ending) -> Result<(), Error> {
    let drop_data = ending == Ending::DropData;
    let is_about_data = drop_data || entry.is_deleting && entry.standing != Standing::Replicated;
    if !entry.is_gone {
        let subject = Subject::open(entry.relation())?;
        match is_about_data {
            true => subject.require_readable(&entry.options, session.caller)?,
            false => subject.require_changeable(entry, session.caller)?,
        }
    } else if is_about_data && !role::has_rights_of(session.caller, entry.options.added_by) {
        let adder = role::name(entry.options.added_by).map(|name| format!("{name}, who added it, or "));
        let detail = "It was dropped, so nothing says any more who may read its rows.";
        let error = Error::new("42501", detail, format!("Ask {}a superuser.", adder.unwrap_or_default()));
        return Err(error.saying(format!("permission denied for table \"{}\"", entry.name)));
    }
    if drop_data && session.destination.is_away {
        return Err(old_rows::not_ours());
    } else if drop_data && !entry.foreign_places.is_empty() {
        return Err(not_taken_over(entry));
    }
    configuration::write::<()>(
        "_remove",
        &json!({ "id": entry.id, "standing": standing, "drop_data": drop_data, "force": ending == Ending::GiveUp }),
    );
    session.cause(Effect::MaySendLess);
    Ok(())
}
