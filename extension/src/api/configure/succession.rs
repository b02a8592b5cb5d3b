//! Has the table that takes a replicated table's name go on in its place. `sql/32_successions.sql` finds those.

use std::time::Instant;

use bq_cdc_protocol::TableId;
use bq_cdc_spec::change::Request;
use bq_cdc_spec::{Error, OldRows, Spec};
use serde::Deserialize;
use serde_json::json;

use super::add::{self, ByRule};
use super::schema_names::SchemaNames;
use super::session::Session;
use super::subject::Subject;
use super::{rules, views};
use crate::pg::role;
use crate::store::configuration::{self, Relatives};

#[derive(Deserialize)]
pub struct Round {
    successions: Vec<Succession>,
}

#[derive(Deserialize)]
struct Succession {
    /// The entry that has no table.
    id: TableId,
    successor: u32,
    fingerprint: String,
    /// The owners of the foreign tables that a query on it reads.
    foreign_owners: Vec<u32>,
}

/// Follows each, or notes why it cannot. True if there was no time for all.
pub fn follow(session: &mut Session, Round { successions }: Round) -> bool {
    (session.may_delete, session.is_unasked) = (false, true);
    let (deadline, mut names) = (Instant::now() + rules::ROUND, SchemaNames::default());
    for succession in &successions {
        if Instant::now() > deadline {
            return true;
        }
        let outcome = session.attempt(|session| follow_one(session, succession, &mut names));
        session.notices.clear();
        if let Err(failure) = outcome {
            configuration::write::<()>(
                "_fail_succession",
                &json!({
                    "table_id": succession.id, "successor": succession.successor, "reason": failure.reason,
                    "hint": failure.hint, "fingerprint": failure.fingerprint(&succession.fingerprint),
                }),
            );
        }
    }
    false
}

fn follow_one(session: &mut Session, succession: &Succession, names: &mut SchemaNames) -> Result<(), Error> {
    let (subject, mut relatives) =
        (Subject::open_soon(succession.successor)?, Relatives::of(succession.successor));
    relatives.predecessors.sort_by_key(|entry| entry.id != succession.id);
    // The table may have been renamed again before it was locked.
    let Some((entry, given)) = relatives
        .predecessors
        .first()
        .filter(|entry| entry.id == succession.id && relatives.replicated().is_none())
        .zip(add::succession(&subject, &relatives))
    else {
        return Ok(());
    };
    if configuration::read("_is_excluded_now", &subject.oid()) {
        return Err(Error::new(
            Error::NOT_IN_PREREQUISITE_STATE,
            "A rule excludes it or has excluded it, or the table that it comes from.",
            "To send it, name it in bq_cdc.add_table. If tables are built under an excluded name and then \
             swapped in, take that name out of the rule's exclude.",
        ));
    }
    session.caller = entry.options.added_by;
    // Anyone who may create a table could otherwise point the reader's user mapping at whatever it can reach.
    // A view's tables are read with its owner's mapping, and a rule has invited the tables of its schema.
    let is_trusted = |&owner: &u32| role::has_rights_of(owner, session.caller);
    if entry.rule.is_none()
        && !b"vm".contains(&subject.relation.kind())
        && !succession.foreign_owners.iter().all(is_trusted)
    {
        return Err(Error::new(
            "42501",
            "It would be read with the user mapping of the role that added the other, whose rights its owner lacks.",
            format!("To allow that, run: {}", Spec::default().call("alter_table", &subject.name)),
        ));
    }
    let likewise = match subject.relation.kind() {
        b'v' | b'm' if entry.rule.is_some() => views::likewise(session, &subject, names)?,
        _ => Vec::new(),
    };
    let rule = entry.rule.map(|id| ByRule { id, likewise });
    // Nobody has asked for anything to be deleted.
    let request = Request { given, old_rows: Some(OldRows::Keep), ..Request::default() };
    add::add(session, &subject, &relatives, &request, rule).map(drop)
}
