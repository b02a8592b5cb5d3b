//! Adding a table. It inherits what its relatives, its rules and its own earlier options hide.

use bq_cdc_spec::change::{Difference, Request};
use bq_cdc_spec::inherit::Inheritance;
use bq_cdc_spec::placement::Place;
use bq_cdc_spec::{Bound, Capture, Error, Spec, Treatment};

use super::draft::{self, Draft, Wish};
use super::session::{Effect, Notice, Outcome, Session};
use super::subject::{self, Subject};
use super::{old_rows, takers};
use crate::store::Options;
use crate::store::configuration::{self, Copy, Entry, Exposed, Relatives, Storing};

/// What a rule adds to a call.
pub struct ByRule {
    pub id: i64,
    /// What the other tables of the schema hide, and for a view those that it reads.
    pub likewise: Vec<Inheritance>,
}

/// `add_table`.
pub fn by_name(session: &mut Session, subject: &Subject, mut request: Request) -> Result<Outcome, Error> {
    let mut relatives = takers::catch_up(session, subject);
    let mut is_bare = request.given == Spec::default();
    let names_place = |entry: &mut Entry| {
        entry.place.as_ref().is_some_and(|place| request.given.bq_name.as_ref() == Some(&place.bq_name))
    };
    if let Some(vacated) = relatives.vacated.take_if(names_place) {
        // It takes back its place, from which another table's name had driven it.
        is_bare = Spec { bq_name: None, ..request.given.clone() } == Spec::default();
        relatives.predecessors.insert(0, vacated);
    } else if let Some(entry) = relatives.replicated() {
        // The call may have been meant for a table that nobody had followed yet, and must do what it would then.
        match repeat(session, subject, &relatives, entry, &request) {
            Err(_) if entry.is_unasked && is_bare => return Ok(skip(session, subject, entry)),
            Err(_) if entry.is_unasked => {}
            outcome => return outcome,
        }
    }
    relatives.replicated().map_or(Ok(()), |entry| subject.require_changeable(entry, session.caller))?;
    if is_bare && let Some(given) = succession(subject, &relatives) {
        request.given = given;
    }
    add(session, subject, &relatives, &request, None)
}

/// The options of the table whose place this one takes, but for those that it inherits anyway.
pub fn succession(subject: &Subject, relatives: &Relatives) -> Option<Spec> {
    let predecessor = relatives.predecessors.iter().find(|entry| entry.place.is_some())?;
    let mut spec = subject.adopt(predecessor).named();
    // What was revealed of the predecessor was not revealed of any other table that this one has rows of.
    let others =
        relatives.own.iter().chain(relatives.bequeathing()).filter(|entry| entry.id != predecessor.id);
    let others: Vec<_> = others.map(|entry| subject.inherit_from(entry, &relatives.derivations)).collect();
    let mut reveal = spec.reveal.take().unwrap_or_default();
    reveal.retain(|name| !others.iter().any(|other| other.hides_beyond(&spec, name)));
    spec.reveal = Some(reveal).filter(|names| !names.is_empty());
    (spec.columns, spec.exclude_columns, spec.mask, spec.hide) = (None, None, None, None);
    if spec.filter().is_some() || others.iter().any(|other| other.filter.is_some()) {
        spec.row_filter = None;
    }
    // The key may have been the predecessor's primary key, and this table may have a wider one.
    spec.key.take_if(|key| {
        let unique = draft::polling_facts(subject).unique_key;
        unique.is_some_and(|unique| !unique.iter().all(|name| key.contains(name)))
    });
    spec.keep_detached.take_if(|_| !subject.shape.is_partitioned);
    Some(spec)
}

/// The request's options with all that the table inherits. `earlier` are its own, if it inherits from those.
pub fn wish(
    session: &Session,
    subject: &Subject,
    relatives: &Relatives,
    earlier: Option<&Entry>,
    given: &Spec,
    likewise: &[Inheritance],
) -> Result<Wish, Error> {
    given.check()?;
    let entries = earlier.into_iter().chain(relatives.bequeathing());
    let restricted = entries.filter(|entry| entry.options.table.is_restricted());
    let mut inheritances: Vec<_> =
        restricted.map(|entry| subject.inherit_from(entry, &relatives.derivations)).collect();
    inheritances.extend(subject::from_rules(&relatives.rules)?);
    let mut wish = Wish::new(given.clone(), given, session.caller);
    wish.inherit(subject, given, &inheritances);
    // Last, so that it spells out nothing that a pattern covers already.
    let hidden = Bound::new(&subject.sighting).with(&wish.spec, |_, _| false).hidden();
    let mut likewise = likewise.to_vec();
    likewise.iter_mut().for_each(|other| other.hidden.retain(|name, how| hidden.get(name) < Some(how)));
    wish.inherit(subject, given, &likewise);
    inheritances
        .iter()
        .for_each(|relative| relative.hide_telltales(&mut wish.spec, given, &subject.sighting));
    Ok(wish)
}

/// For a table that has no options.
pub fn blank(session: &Session, subject: &Subject) -> Options {
    Options { table: Bound::new(&subject.sighting), added_by: session.caller, ..Options::default() }
}

pub fn add(
    session: &mut Session,
    subject: &Subject,
    relatives: &Relatives,
    request: &Request,
    rule: Option<ByRule>,
) -> Result<Outcome, Error> {
    let mut request = request.resolve(&subject.shape)?;
    let earlier: Vec<_> = relatives.own.iter().chain(&relatives.predecessors).collect();
    let mut replaced = earlier.iter().filter_map(|entry| entry.place.as_ref());
    if let Some(place) = replaced.find(|_| request.given.bq_name.is_none()) {
        request.given.bq_name = Some(place.bq_name.clone());
    }
    let likewise = rule.as_ref().map_or(&[][..], |rule| &rule.likewise);
    let mut wish = wish(session, subject, relatives, relatives.own.as_ref(), &request.given, likewise)?;
    request.end_sending_keys(wish.new_filter.as_ref(), &mut wish.spec);
    if let Some(hide) = &mut wish.spec.hide {
        hide.0.retain(|pattern, _| !request.released.contains(pattern));
    }
    if rule.is_some() && wish.spec.capture() == Capture::Poll && wish.spec.cursor_column.is_none() {
        let call = wish.spec.in_full().call("add_table", &subject.name);
        let hint = format!("Name its cursor_column in add_table, or have it read whole each time: {call}");
        return Err(Error::new(Error::INVALID_PARAMETER, "It has no column to use as the cursor.", hint));
    }
    let mut base = blank(session, subject);
    if let Some(own) = &relatives.own {
        // For the former names of its hidden columns.
        base.table = subject.adopt(own);
    }
    let mut draft =
        Draft::new(subject, &base, &wish, &request).map_err(|error| blame_inheritance(error, &wish))?;
    session.require_setup(&draft.spec);
    draft.check(subject, &earlier)?;

    let places: Vec<Place> = earlier.iter().flat_map(|entry| entry.all_places()).collect();
    let mut next = session.place(&draft.spec, &subject.name);
    let is_same_name = |place: &&Place| {
        (&place.project, &place.dataset, &place.bq_name) == (&next.project, &next.dataset, &next.bq_name)
    };
    if let Some(place) = earlier.iter().filter_map(|entry| entry.place.as_ref()).find(is_same_name)
        && place.write_mode != next.write_mode
    {
        return Err(other_mode(subject, place, &draft.spec, ""));
    }
    next.keep_label(places.iter().cloned());
    let mut difference = Difference::default();
    for entry in earlier.iter().filter(|entry| entry.all_places().next().is_some()) {
        let found = Difference::new(&subject.adopt(entry), &draft.options.table);
        difference.hides_columns |= found.hides_columns;
        difference.has_new_filter |= found.has_new_filter;
        difference.has_new_pattern |= found.has_new_pattern;
        difference.revealed.extend(found.revealed);
    }
    let is_copied_again = !places.is_empty();
    let fate = old_rows::settle(session, &subject.name, (&difference, request.old_rows), &earlier, &next)?;
    if !fate.deleted.is_empty() {
        relatives.own.iter().try_for_each(|own| subject.require_readable(&own.options, session.caller))?;
    }

    let mut events = Vec::new();
    if !wish.inherited.is_empty() {
        let detail = inherited(&draft, &wish);
        session
            .say(Notice::new(format!("table \"{}\" inherits what is hidden", subject.name)).detail(&detail));
        events.push(("hidden", detail));
    }
    if request.given.sends_filtered_keys() && !draft.spec.sends_filtered_keys() {
        events.push(("hidden", "send_filtered_keys is off, since it was not given for this filter.".into()));
    }
    session.notices.extend(draft.polling_notices.drain(..).chain(draft.warnings.drain(..)));
    draft.options.table.spec.has_inherited = !wish.inherited.is_empty();
    for relative in relatives.bequeathing() {
        let forgets = |treatment, name: &str| {
            request.forgets(treatment, name) || request.given.reveals(&name.to_owned())
        };
        draft.options.table.remember(&relative.observed(), forgets);
    }
    if let Some(predecessor) = relatives.predecessors.first().filter(|_| request.given.columns.is_none()) {
        draft.options.table.await_listed(&predecessor.observed());
    }
    session.store(&Storing {
        id: None,
        replaces: earlier.iter().map(|entry| entry.id).collect(),
        table: draft.options.table,
        added_as: next.added_as,
        added_by: session.caller,
        filter_by: draft.options.filter.as_ref().map_or(0, |filter| filter.author),
        places: fate.kept,
        deletions: fate.deleted,
        rule: rule.map(|rule| rule.id),
        exposures: Vec::new(),
        copy: Copy::Afresh,
        sends_other: false,
        settled: draft.settled,
        filtered_parts: Vec::new(),
        has_new_filter: draft.options.filter.is_some(),
        is_unasked: session.is_unasked,
        events,
    });
    difference.revealed.extend(request.given.reveal.into_iter().flatten());
    difference.revealed.sort();
    difference.revealed.dedup();
    Ok(Outcome {
        copied_again: is_copied_again,
        revealed: difference.revealed,
        ..Outcome::new(&subject.name, "added")
    })
}

/// The fault may lie in an option that the user never gave.
fn blame_inheritance(mut error: Error, wish: &Wish) -> Error {
    if !wish.inherited.is_empty() {
        error.detail += &format!(" It inherits what is hidden from {}.", wish.inherited.join(" and "));
        error.hint += " To send a column that it would inherit as hidden, name it in reveal. \
                       In place of an inherited filter, give it one of its own, or row_filter => 'true'.";
    }
    error
}

pub fn inherited(draft: &Draft, wish: &Wish) -> String {
    let describe = |(name, treatment): (String, Treatment)| format!("\"{name}\" ({})", treatment.name());
    let hidden = draft.options.table.hidden().into_iter().map(describe);
    let all: Vec<_> = hidden
        .chain(draft.options.filter.as_ref().map(|_| "the rows that its filter does not pass".into()))
        .collect();
    let now = if all.is_empty() { "no column that it has now".into() } else { all.join(", ") };
    format!("Because of {}, it hides {now}.", wish.inherited.join(" and "))
}

/// `first` is what must run before the table can be added.
pub fn other_mode(subject: &Subject, place: &Place, wanted: &Spec, first: &str) -> Error {
    let name = wanted.bq_name.clone().filter(|name| *name != place.bq_name);
    let bq_name = Some(name.unwrap_or_else(|| format!("{}_{}", place.bq_name, wanted.mode().name())));
    Error::new(
        Error::NOT_IN_PREREQUISITE_STATE,
        format!(
            "It is replicated as {} to \"{}\", and each mode has its own kind of BigQuery table.",
            place.write_mode.name(),
            place.bq_name
        ),
        format!("Run: {first}{}", Spec { bq_name, ..wanted.clone() }.call("add_table", &subject.name)),
    )
    .saying(format!("cannot change the write mode of table \"{}\" in place", subject.name))
}

/// The statement that removes the table, for a hint that then adds it again.
pub fn removal(subject: &Subject) -> String {
    Spec::default().call("remove_table", &subject.name) + " "
}

/// Notes that a call has named the table. An excluded one that a rule has added then goes on.
pub fn confirm(session: &mut Session, entry: &Entry) {
    if (entry.rule.is_some() || entry.is_unasked) && configuration::write("_name_table", &entry.id) {
        session.cause(Effect::Changes);
    }
}

/// `add_table` for a table that is replicated already.
fn repeat(
    session: &mut Session,
    subject: &Subject,
    relatives: &Relatives,
    entry: &Entry,
    request: &Request,
) -> Result<Outcome, Error> {
    let (mut request, before) = (request.resolve(&subject.shape)?, subject.adopt(entry));
    let was = before.named();
    request.given.bq_name = request.given.bq_name.take().or_else(|| was.bq_name.clone());
    if entry.exposures.iter().any(|exposure| exposure.subject == Exposed::Keys) {
        // The upgrade has set it, and no call.
        request.given.send_filtered_keys.get_or_insert(true);
    }
    let whole = wish(session, subject, relatives, Some(entry), &request.given, &[])?;
    if let Some(place) = entry.place.as_ref().filter(|place| place.write_mode != request.given.mode()) {
        return Err(other_mode(subject, place, &whole.spec, &removal(subject)));
    }
    let plain = Wish::new(request.given.clone(), &request.given, session.caller);
    let base = Options { table: before.clone(), added_by: session.caller, ..Options::default() };
    let after =
        Draft::new(subject, &base, if before.spec.has_inherited { &whole } else { &plain }, &request)?
            .options
            .table;
    let meaning = |table: &Bound| {
        (session.portable(Spec { row_filter: None, ..table.named() }), table.spelled_filter())
    };
    if meaning(&before) != meaning(&after) {
        let hint = match was.keep_detached == after.spec.options.keep_detached {
            true => format!(
                "Give the options that are to change to bq_cdc.alter_table. It has these: {}",
                was.call("add_table", &subject.name)
            ),
            false => format!("Run: {}{}", removal(subject), whole.spec.call("add_table", &subject.name)),
        };
        let error = Error::new(
            Error::NOT_IN_PREREQUISITE_STATE,
            "add_table does not change a table that has been added.",
            hint,
        );
        return Err(
            error.saying(format!("table \"{}\" is already replicated with other options", subject.name))
        );
    }
    Ok(skip(session, subject, entry))
}

fn skip(session: &mut Session, subject: &Subject, entry: &Entry) -> Outcome {
    confirm(session, entry);
    session.say(Notice::new(format!("table \"{}\" is already replicated, skipping", subject.name)));
    Outcome::new(&subject.name, "unchanged")
}
