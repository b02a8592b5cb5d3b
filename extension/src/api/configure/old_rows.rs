//! What becomes of the rows that BigQuery has when a table hides more than before.

use bq_cdc_spec::change::Difference;
use bq_cdc_spec::placement::Place;
use bq_cdc_spec::{Error, OldRows};

use super::session::{Notice, Session};
use crate::store::configuration::Entry;

pub fn not_ours() -> Error {
    let detail = "The database was restored, cloned or promoted, and the original may still be writing.";
    let hint = "Keep the data, or have this server take over: SELECT bq_cdc.take_over();";
    Error::new(Error::NOT_IN_PREREQUISITE_STATE, detail, hint)
        .saying("cannot delete data in BigQuery from this server")
}

/// The places that a table has had, apart from the one that it is to have.
#[derive(Default)]
pub struct Fate {
    pub kept: Vec<Place>,
    pub deleted: Vec<Place>,
}

/// `entries` are all that the table has been replicated under, and `next` is where it is to be written.
pub fn settle(
    session: &mut Session,
    table: &str,
    (difference, choice): (&Difference, Option<OldRows>),
    entries: &[&Entry],
    next: &Place,
) -> Result<Fate, Error> {
    let mut places: Vec<_> = entries.iter().flat_map(|entry| entry.all_places()).collect();
    let is_away = session.destination.is_away;
    let is_foreign =
        |place: &Place| is_away || entries.iter().any(|entry| entry.foreign_places.contains(place));
    // A clone must never come to delete what its original wrote, so a table that leaves the original's place forgets them all.
    let stays = places.iter().any(|place| is_foreign(place) && place.has_same_objects(next));
    let is_remembered = |place: &Place| stays || !is_foreign(place);
    places.retain(|place| {
        is_remembered(place) || entries.iter().any(|entry| entry.place.as_ref() == Some(place))
    });
    let hides_more = difference.hides_more() || difference.has_new_pattern && choice == Some(OldRows::Delete);
    // The new copy of a mirror replaces all that is in its place.
    let is_exposed = |place: &Place| hides_more && (place.keeps_rows || !place.has_same_objects(next));
    let exposed: Vec<_> = places.iter().filter(|place| is_exposed(place)).collect();
    let names = exposed
        .iter()
        .map(|place| format!("{}.{}", place.dataset, place.bq_name))
        .collect::<Vec<_>>()
        .join(", ");
    let is_ours = !exposed.iter().any(|place| is_foreign(place));
    let may_delete_unasked = difference.hides_columns && session.may_delete && is_ours;
    let deletes = match choice {
        _ if exposed.is_empty() => false,
        Some(OldRows::Keep) => false,
        Some(OldRows::Delete) if is_ours => true,
        Some(OldRows::Delete) => return Err(not_ours()),
        // What a mirror has left behind is only an outdated copy.
        None if may_delete_unasked && exposed.iter().all(|place| !place.keeps_rows) => true,
        None => {
            let hint = match session.may_delete {
                true => {
                    "Add old_rows => 'keep' to leave them there, or old_rows => 'delete' to delete all that and start from a new copy."
                }
                false => {
                    "Give the table or its rule old_rows \"keep\" to leave them there. To delete all that and start \
                          from a new copy, make the change with add_table or alter_table, and old_rows => 'delete'."
                }
            };
            let detail =
                format!("What BigQuery has in {names} is never rewritten, so it shows what is to be hidden.");
            let error = Error::new(Error::NOT_IN_PREREQUISITE_STATE, detail, hint);
            return Err(error.saying(format!("hiding more of table \"{table}\" needs old_rows")));
        }
    };
    if deletes {
        session.say(Notice::new(format!("the old rows of table \"{table}\" will be deleted in {names}")));
    } else if !exposed.is_empty() {
        let notice = Notice::new(format!("the old rows of table \"{table}\" stay as they are in {names}"));
        session.say(notice.hint(
            "To delete those, call bq_cdc.remove_table with drop_data => true, and add the table again.",
        ));
    } else if choice == Some(OldRows::Delete) && !hides_more {
        session.say(Notice::new(format!("table \"{table}\" hides nothing more, so nothing is deleted")));
    }
    let deleted = places.extract_if(.., |place| deletes && is_exposed(place)).collect();
    places.retain(|place| !place.has_same_objects(next) || place.keeps_rows && !next.keeps_rows);
    let mut kept: Vec<Place> = Vec::new();
    for place in places {
        if !kept.contains(&place) && is_remembered(&place) {
            kept.push(place);
        }
    }
    Ok(Fate { kept, deleted })
}
