//! Changing the options of a replicated table.

use bq_cdc_spec::change::{self, Difference, Request};
use bq_cdc_spec::inherit::Inheritance;
use bq_cdc_spec::options::ALL_ROWS;
use bq_cdc_spec::{Bound, Error, Spec};

use super::draft::{self, Draft, Wish};
use super::session::{Notice, Outcome, Session};
use super::subject::{self, Subject};
use super::{add, old_rows, remove, takers};
use crate::pg::{filter, role};
use crate::source::{describe, filter_names, guard};
use crate::store::configuration::{Copy, Entry, Exposed, Exposure, Relatives, Storing};
use crate::store::options::{Attached, Options};

const KEYS_SENT: &str = "It now sends the keys of its filtered rows.";

/// How a request is to be read.
#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    /// It is a call of `alter_table`, and has the options that are to change.
    Call,
    /// The same, but it does nothing if the table has them.
    IfNeeded,
    /// It has all the options that the table is to have.
    Whole,
}

/// `alter_table`. A table that has taken another's name first takes its place.
pub fn by_name(session: &mut Session, subject: &Subject, request: Request) -> Result<Outcome, Error> {
    let mut relatives = takers::catch_up(session, subject);
    if relatives.replicated().is_none() {
        let given =
            add::succession(subject, &relatives).ok_or_else(|| remove::not_replicated(&subject.name))?;
        // The predecessor's options may not suit this table. What it hides and where it goes change in the second step.
        let (bq_name, dataset, reveal) = (given.bq_name.clone(), given.dataset.clone(), given.reveal.clone());
        let mut given = Spec { bq_name, dataset, reveal, ..request.applied_to(given) };
        (given.columns, given.exclude_columns, given.mask, given.hide) = (None, None, None, None);
        add::add(
            session,
            subject,
            &relatives,
            &Request { given, old_rows: request.old_rows, ..Request::default() },
            None,
        )?;
        session.say(Notice::new(format!(
            "table \"{}\" takes the place of the table that had its name",
            subject.name
        )));
        if request.given == Spec::default() && request.reset.is_empty() {
            return Ok(Outcome::new(&subject.name, "added"));
        }
        relatives = Relatives::of(subject.oid());
    }
    alter(session, subject, &relatives, &request, Manner::Call)
}

fn wish(
    session: &Session,
    subject: &Subject,
    (relatives, entry): (&Relatives, &Entry),
    request: &Request,
    manner: Manner,
) -> Result<Wish, Error> {
    let before = subject.adopt(entry);
    let (was, given) = (before.named(), &request.given);
    let spec = match manner {
        Manner::Whole => {
            Spec { bq_name: was.bq_name.clone().filter(|_| given.bq_name.is_none()), ..Spec::default() }
                .or(given.clone())
        }
        _ => request.applied_to(was.clone()),
    };
    spec.check()?;
    let mut wish = Wish::new(spec, given, session.caller);
    let mut inheritances = subject::from_rules(&relatives.rules)?;
    let parts: Vec<_> =
        subject.attached().iter().flat_map(|part| guard::inheritances(part, &subject.relation)).collect();
    let has_other_filter = parts.iter().any(|part| part.filters_otherwise(&before));
    let own = before.with(&request.lifted(was.clone()), |treatment, name| request.forgets(treatment, name));
    let mut own =
        Inheritance::of_relative("its earlier options".into(), own, entry.filter_by, &subject.sighting, &[]);
    if request.resets("row_filter") && inheritances.iter().any(|rule| rule.filter.is_some()) {
        // It would otherwise inherit the rule's again.
        wish.spec.row_filter = Some(ALL_ROWS.into());
    } else if manner != Manner::Whole && given.row_filter.is_none() && has_other_filter {
        // A partition's filter is joined to the table's own.
        wish.spec.row_filter = None;
        inheritances.insert(
            0,
            Inheritance { from: own.from.clone(), filter: own.filter.take(), ..Inheritance::default() },
        );
    }
    if manner == Manner::Whole && before.spec.has_inherited {
        inheritances.insert(0, own);
    }
    inheritances.extend(parts);
    wish.inherit(subject, given, &inheritances);
    if was.sends_filtered_keys() && (has_other_filter || !is_same_filter(subject, entry, &wish)) {
        request.end_sending_keys(wish.new_filter.as_ref(), &mut wish.spec);
    }
    if manner != Manner::Call && wish.spec.row_filter == was.row_filter {
        wish.new_filter = None;
    }
    request.end_reveals(&before, &mut wish.spec);
    Ok(wish)
}

/// Whether the wish sets the filter that the table has, in any spelling. [`Draft::new`] reports one that is invalid.
fn is_same_filter(subject: &Subject, entry: &Entry, wish: &Wish) -> bool {
    wish.new_filter.as_ref().zip(entry.options.filter.as_ref()).is_some_and(|(new, old)| {
        filter::normalize(&new.spelled, &subject.relation, new.author).is_ok_and(|(text, columns)| {
            Some(text) == filter_names::current_text(old) && columns == old.columns
        })
    })
}

pub fn alter(
    session: &mut Session,
    subject: &Subject,
    relatives: &Relatives,
    request: &Request,
    manner: Manner,
) -> Result<Outcome, Error> {
    let entry = relatives.replicated().ok_or_else(|| remove::not_replicated(&subject.name))?;
    let (request, before) = (request.resolve(&subject.shape)?, subject.adopt(entry));
    if manner == Manner::Call {
        request.check_released(&before, &subject.shape)?;
    }
    let wish = wish(session, subject, (relatives, entry), &request, manner)?;
    if manner != Manner::Call && is_as_wished(session, subject, entry, &wish, &request) {
        return Ok(Outcome::new(&subject.name, "unchanged"));
    }
    subject.require_changeable(entry, session.caller)?;
    let old = Options { table: before.clone(), ..entry.options.clone() };
    let mut draft =
        Draft::new(subject, &Options { added_by: session.caller, ..old.clone() }, &wish, &request)?;
    request.check_reveals(&before, &draft.options.table, &subject.name)?;
    draft.check(subject, &[entry])?;
    let (was, is) = (before.by_attnum(), draft.options.spec());
    if was.is_polled() && !is.is_polled() {
        session.require_setup(&draft.spec);
    }

    let (place, next) =
        (session.place(&before.named(), &entry.added_as), session.place(&draft.spec, &entry.added_as));
    let difference = Difference::new(&before, &draft.options.table);
    let fate = old_rows::settle(session, &subject.name, (&difference, request.old_rows), &[entry], &next)?;
    if !fate.deleted.is_empty() {
        subject.require_readable(&old, session.caller)?;
    }
    let filter = |options: &Options| {
        options
            .filter
            .as_ref()
            .map(|filter| (filter_names::current_text(filter), filter.columns.clone(), filter.author))
    };
    let sends_other =
        draft.columns != describe::columns(&subject.relation, &old) || filter(&draft.options) != filter(&old);
    let (moves, starts_over) =
        (!place.has_same_objects(&next), fate.deleted.iter().any(|deleted| deleted.has_same_objects(&place)));
    let why = match (moves, starts_over) {
        (true, false) => Some(format!(
            "It has a new place in BigQuery. What is in {}.{} stays there.",
            place.dataset, place.bq_name
        )),
        (_, true) => Some("Its old rows are deleted.".into()),
        _ => change::reason_to_copy(&was, &is, sends_other).map(String::from),
    };

    let reader = reader(session, subject, &old, &draft.options, why.is_some());
    if reader != old.added_by {
        let role = role::name(reader).unwrap_or_default();
        session.say(Notice::new(format!("table \"{}\" is now read with the rights of {role}", subject.name)));
    }
    if (was.polling(), &was.key, &was.cursor_column) != (is.polling(), &is.key, &is.cursor_column)
        || !before.named().has_late_deletes() && draft.spec.has_late_deletes()
    {
        session.notices.append(&mut draft.polling_notices);
    }
    if was.partition_by != is.partition_by || sends_other {
        session.notices.append(&mut draft.warnings);
    }
    if manner != Manner::Whole {
        session.say(match &why {
            Some(why) => Notice::new(format!("table \"{}\" will be copied again", subject.name)).detail(why),
            None => Notice::new(format!("table \"{}\" needs no new copy", subject.name)),
        });
    }
    let mut events = vec![(
        "altered",
        format!("By {}: {}.", role::name(session.caller).unwrap_or_default(), changed(&before, &draft)),
    )];
    events.extend(
        (!difference.revealed.is_empty())
            .then(|| ("revealed", format!("{}.", difference.revealed.join(", ")))),
    );
    let reveals_keys =
        is.sends_filtered_keys() && draft.spec.filter().is_some() && !was.sends_filtered_keys();
    events.extend(reveals_keys.then(|| ("revealed", "The keys of its filtered rows.".into())));
    events.extend(
        (difference.hides_more() && !wish.inherited.is_empty())
            .then(|| ("hidden", add::inherited(&draft, &wish))),
    );
    let is_filtered = |part: &Attached| {
        guard::inheritances(part, &subject.relation).iter().any(|other| other.filters_otherwise(&before))
    };
    let filtered_parts =
        subject.attached().into_iter().filter(is_filtered).map(|part| part.relation).collect();
    draft.options.table.spec.has_inherited |= !wish.inherited.is_empty();
    session.store(&Storing {
        id: Some(entry.id),
        replaces: Vec::new(),
        added_as: entry.added_as.clone(),
        added_by: reader,
        filter_by: draft.options.filter.as_ref().map_or(0, |filter| filter.author),
        places: fate.kept,
        deletions: fate.deleted,
        rule: entry.rule,
        exposures: exposures(entry, &request, &draft),
        copy: match &why {
            _ if moves || starts_over || was.is_polled() != is.is_polled() => Copy::Afresh,
            Some(_) => Copy::NextGeneration,
            None => Copy::No,
        },
        sends_other,
        settled: draft.settled,
        filtered_parts,
        has_new_filter: wish.new_filter.is_some(),
        is_unasked: false,
        events,
        table: draft.options.table,
    });
    Ok(Outcome {
        copied_again: why.is_some(),
        revealed: difference.revealed,
        detail: match reveals_keys {
            true => Some(why.map_or(KEYS_SENT.into(), |why| format!("{KEYS_SENT} {why}"))),
            false => why,
        },
        ..Outcome::new(&subject.name, "altered")
    })
}

/// Whether the table has these options already. That needs no right to it.
fn is_as_wished(session: &Session, subject: &Subject, entry: &Entry, wish: &Wish, request: &Request) -> bool {
    let before = subject.adopt(entry);
    let (was, mut spec) = (before.named(), wish.spec.clone().with_defaults());
    if spec.is_polled() && spec.key.is_none() && draft::polling_facts(subject).complete(&mut spec).is_err() {
        return false;
    }
    let after = before.with(&spec, |treatment, name| request.forgets(treatment, name));
    // The columns that are gone show only by id.
    let by_id = |table: &Bound| table.with(&was, |_, _| false).spec.options;
    before.unresolved().is_none()
        && wish.new_filter.is_none()
        && session.portable(after.named()) == session.portable(was.clone())
        && by_id(&after) == by_id(&before)
}

/// Nobody may have more read with rights that are another's, now or when the table gains a column.
fn reader(session: &Session, subject: &Subject, old: &Options, new: &Options, is_copied: bool) -> u32 {
    let hiding = |options: &Options| {
        let Spec { columns, exclude_columns, mask, hide, reveal, .. } = options.table.named();
        (columns, exclude_columns, mask, hide, reveal)
    };
    let stays = subject.require_readable(new, old.added_by).is_ok()
        && (role::has_rights_of(session.caller, old.added_by) || !is_copied && hiding(old) == hiding(new));
    if stays { old.added_by } else { session.caller }
}

/// The names of the options that differ.
fn changed(before: &Bound, draft: &Draft) -> String {
    let (was, is) = (before.named().to_json(), draft.options.table.named().to_json());
    let mut names: Vec<_> =
        was.keys().chain(is.keys()).filter(|name| was.get(*name) != is.get(*name)).cloned().collect();
    names.sort();
    names.dedup();
    if names.is_empty() { "no option".into() } else { names.join(", ") }
}

/// Those that the request has neither hidden nor confirmed.
fn exposures(entry: &Entry, request: &Request, draft: &Draft) -> Vec<Exposure> {
    let (table, hidden) = (&draft.options.table, draft.options.table.hidden());
    let lasts = |exposure: &&Exposure| match exposure.subject {
        Exposed::Column(id) => {
            table.binding.present().find(|(present, _)| *present == id).is_some_and(|(_, column)| {
                !hidden.contains_key(column.name()) && !request.given.reveals(&column.name().to_owned())
            })
        }
        Exposed::Rows => draft.spec.row_filter.is_none(),
        Exposed::Keys => draft.spec.sends_filtered_keys() && request.given.send_filtered_keys.is_none(),
        Exposed::Table => true,
    };
    entry.exposures.iter().filter(lasts).cloned().collect()
}
