//! `add_schema`, and adding the tables that the rules match.

use std::time::{Duration, Instant};

use bq_cdc_spec::change::Request;
use bq_cdc_spec::rule::{self, NamedColumns, Rule};
use bq_cdc_spec::value::Column;
use bq_cdc_spec::{Capture, Error, OldRows, Spec, WriteMode};
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use super::add::{self, ByRule};
use super::alter::{self, Manner};
use super::schema_names::SchemaNames;
use super::session::{Effect, Failure, Notice, Outcome, Session};
use super::subject::Subject;
use super::{draft, remove, takers, views};
use crate::store::configuration::{self, Entry, Relatives, Standing, StoredRule, seconds};

/// The recorder has other things to do too.
pub const ROUND: Duration = Duration::from_millis(300);

/// A schema that the caller may follow.
#[derive(Deserialize)]
pub struct Schema {
    pub oid: u32,
    /// As SQL writes it.
    pub name: String,
}

/// A pattern that matches no table of the schema.
#[derive(Deserialize)]
struct Unmatched {
    argument: String,
    pattern: String,
    /// The table that it would match as a pattern of `exclude`, which minds no letter case, quotes or schema.
    loosely: Option<String>,
}

/// A row of `bq_cdc._candidates`.
#[derive(Deserialize)]
pub struct Candidate {
    relation: u32,
    name: String,
    rule: StoredRule,
    write_mode: WriteMode,
    fingerprint: String,
    is_new: bool,
    /// Whether the rule's role may still call `add_table`. `None` if it has been dropped.
    is_permitted: Option<bool>,
}

pub fn schema(namespace: &Json) -> Schema {
    configuration::write("_followable", namespace)
}

pub fn add_schema(session: &mut Session, arguments: &mut Map<String, Json>) -> Result<Json, Error> {
    let schema = schema(&arguments.remove("schema").unwrap_or(Json::Null));
    let (rule, named) = Rule::take(arguments, &seconds)?;
    let mut rule = rule.within(&schema.name);
    let old_rows = Request::take(arguments, &seconds)?.old_rows;
    session.begin();
    let rules: Vec<StoredRule> = configuration::read("_stored_rules", &());
    let mut earlier = None;
    for stored in rules.iter().filter(|stored| stored.namespace == schema.oid) {
        earlier =
            earlier.or(Some((stored.id, stored.rule()?)).filter(|(_, other)| other.include == rule.include));
    }
    let keeps_filter = rule.options.row_filter.is_none();
    if let Some((_, earlier)) = &earlier {
        rule.keep_hiding(earlier);
    }
    check_named_columns(&schema, &rule, &named, earlier.as_ref().map(|(_, rule)| rule), &[])?;
    let id = store(session, &schema, &rule, earlier.as_ref().map(|(id, _)| *id), keeps_filter)?;
    let mut outcomes = stop_excluded(session, &schema, &[])?;
    outcomes.extend(tighten(session, (id, &rule), earlier.as_ref().map(|(_, rule)| rule), old_rows, &[])?);
    let taken =
        take(session, configuration::read("_candidates_of", &json!({ "rule": id })), old_rows, None).0;

    let added = taken.iter().filter(|outcome| outcome.action == "added").count();
    let refused = taken.len() - added;
    session.say(Notice::new(format!(
        "schema {}: {added} added, {refused} refused; new tables will follow",
        schema.name
    )));
    outcomes.extend(taken);
    Ok(json!({ "rule": id, "outcomes": outcomes }))
}

/// Checks the rule, and stores it under the id of the one that it replaces, if any.
/// A filter that it keeps stays its author's, or it would gain the caller's rights.
pub fn store(
    session: &mut Session,
    schema: &Schema,
    rule: &Rule,
    id: Option<i64>,
    keeps_filter: bool,
) -> Result<i64, Error> {
    rule.check()?;
    session.require_setup(&rule.options);
    let row = json!({
        "id": id, "schema": schema.oid, "include": rule.include, "exclude": rule.exclude, "modes": rule.modes,
        "options": rule.options.to_json(), "added_by": session.caller, "keeps_filter": keeps_filter,
    });
    for Unmatched { argument, pattern, loosely } in configuration::read::<Vec<_>>("_unmatched", &row) {
        if let Some(table) = loosely {
            let detail =
                format!("It matches no table, though it looks like \"{table}\". Letter case matters here.");
            let hint =
                "Give the table's own name as Postgres stores it, without its schema and without quotes.";
            return Err(Error::invalid(&format!("{argument} \"{pattern}\""), detail, hint));
        }
        rule::check_unmatched(&argument, &pattern, &schema.name)?;
        if !pattern.contains('%') {
            session.say(Notice::new(format!(
                "{argument} \"{pattern}\" matches no table of schema {} yet",
                schema.name
            )));
        }
    }
    session.cause(Effect::Changes);
    Ok(configuration::write("_store_rule", &row))
}

/// A misspelt name would leave the column that was meant in clear. `listed` are about to be added by name.
pub fn check_named_columns(
    schema: &Schema,
    rule: &Rule,
    named: &NamedColumns,
    earlier: Option<&Rule>,
    listed: &[u32],
) -> Result<(), Error> {
    if named.is_empty() {
        return Ok(());
    }
    let question = json!({ "schema": schema.oid, "include": rule.include, "exclude": rule.exclude, "is_polled": rule.options.is_polled(), "listed": listed });
    let columns: Vec<String> = configuration::read("_included_columns", &question);
    let Some(name) = named.unknown(&columns, earlier) else { return Ok(()) };
    let detail = "It is in mask or exclude_columns, and no table that the rule applies to has it.";
    let hint = "Correct the name. To hide a column that is yet to come, name it in hide.";
    Err(Error::new(Error::UNDEFINED_COLUMN, detail, hint)
        .saying(format!("column \"{name:.100}\" does not exist")))
}

/// Removes the tables that a rule added and that are now excluded, except these relations.
pub fn stop_excluded(session: &mut Session, schema: &Schema, named: &[u32]) -> Result<Vec<Outcome>, Error> {
    let excluded: Vec<Entry> = configuration::read("_now_excluded", &schema.oid);
    let mut stop = |entry: &Entry| {
        remove::remove(session, entry, Standing::Excluded, remove::Ending::GiveUp)?;
        let detail = "It is excluded now. What it has sent stays in BigQuery, until remove_table deletes that with drop_data.";
        Ok(Outcome { detail: Some(detail.into()), ..Outcome::new(&entry.name, "removed") })
    };
    excluded.iter().filter(|entry| !named.contains(&entry.relation())).map(&mut stop).collect()
}

/// Has the replicated tables that the rule matches hide what it hides, except these relations.
pub fn tighten(
    session: &mut Session,
    (id, rule): (i64, &Rule),
    earlier: Option<&Rule>,
    old_rows: Option<OldRows>,
    named: &[u32],
) -> Result<Vec<Outcome>, Error> {
    let earlier_filter = earlier.and_then(|earlier| earlier.options.filter());
    let new_filter = rule.options.filter().filter(|&text| Some(text) != earlier_filter);
    let sends_keys = rule.options.sends_filtered_keys();
    let ends_keys = !sends_keys && earlier.is_some_and(|earlier| earlier.options.sends_filtered_keys());
    let mut outcomes = Vec::new();
    if rule.options.hide.is_none() && new_filter.is_none() && !ends_keys {
        return Ok(outcomes);
    }
    for relation in configuration::read::<Vec<u32>>("_replicated_under", &id)
        .into_iter()
        .filter(|oid| !named.contains(oid))
    {
        let subject = Subject::open(relation)?;
        let relatives = takers::catch_up(session, &subject);
        let Some(entry) = relatives.replicated() else { continue };
        let is_excluded = relatives.rules.iter().any(|(stored, excludes)| stored.id == id && *excludes);
        // A filter that was given to the table itself stays.
        let own = subject.adopt(entry).named();
        let takes_filter =
            !is_excluded && own.row_filter.as_deref().is_none_or(|text| Some(text) == earlier_filter);
        let row_filter = new_filter.filter(|_| takes_filter).map(String::from);
        let settles_keys = row_filter.is_some() || ends_keys && (takes_filter || entry.rule == Some(id));
        let asks_for_keys = settles_keys && sends_keys && own.sends_filtered_keys();
        let given =
            Spec { row_filter, send_filtered_keys: settles_keys.then_some(asks_for_keys), ..Spec::default() };
        let request = Request { given, old_rows, asks_for_keys, ..Request::default() };
        let outcome = alter::alter(session, &subject, &relatives, &request, Manner::IfNeeded);
        outcomes.push(outcome.map_err(|error| error.about(&subject.name))?);
    }
    outcomes.retain(|outcome| outcome.action != "unchanged");
    Ok(outcomes)
}

#[derive(Deserialize)]
pub struct Round {
    /// Whether to try the refused tables again although they look the same.
    retry: bool,
}

/// The recorder's turn. True if new tables are still waiting.
pub fn follow(session: &mut Session, Round { retry }: Round) -> bool {
    session.may_delete = false;
    let candidates = configuration::read("_candidates_of", &json!({ "only_new": !retry, "shuffled": true }));
    let has_more = take(session, candidates, None, Some(Instant::now() + ROUND)).1;
    session.notices.clear();
    has_more
}

/// Adds each candidate, or notes why it cannot. With a deadline, each is added as its rule's role, and
/// the second answer is whether new ones were left.
pub fn take(
    session: &mut Session,
    candidates: Vec<Candidate>,
    old_rows: Option<OldRows>,
    deadline: Option<Instant>,
) -> (Vec<Outcome>, bool) {
    let (mut outcomes, mut names) = (Vec::new(), SchemaNames::default());
    for candidate in &candidates {
        if deadline.is_some_and(|deadline| Instant::now() > deadline) {
            return (outcomes, candidate.is_new);
        }
        if deadline.is_some() {
            session.caller = candidate.rule.added_by;
        }
        let work =
            |session: &mut Session| take_one(session, candidate, &mut names, old_rows, deadline.is_some());
        let failure = match session.attempt(work) {
            Ok(outcome) => {
                outcomes.push(outcome);
                continue;
            }
            Err(failure) => failure,
        };
        let fingerprint = failure.fingerprint(&candidate.fingerprint);
        let Failure { reason, hint, .. } = failure;
        let refusal = json!({ "relation": candidate.relation, "fingerprint": fingerprint, "reason": reason, "hint": hint });
        configuration::write::<()>("_refuse", &refusal);
        outcomes.push(Outcome { detail: Some(reason), ..Outcome::new(&candidate.name, "refused") });
    }
    (outcomes, false)
}

fn take_one(
    session: &mut Session,
    candidate: &Candidate,
    names: &mut SchemaNames,
    old_rows: Option<OldRows>,
    is_recorder: bool,
) -> Result<Outcome, Error> {
    let refuse = |detail| Err(Error::new("42501", detail, "Call bq_cdc.add_schema again as another role."));
    match candidate.is_permitted.filter(|_| is_recorder) {
        Some(false) => {
            return refuse(
                "Permission denied: the role that called add_schema is no longer an administrator.",
            );
        }
        None if is_recorder => {
            return refuse("The role that called add_schema has been dropped or was not restored.");
        }
        _ => {}
    }
    let (subject, relatives) = (Subject::open_soon(candidate.relation)?, Relatives::of(candidate.relation));
    let (given, mut likewise) = match add::succession(&subject, &relatives) {
        // It goes on as its predecessor did.
        Some(given) => (given, Vec::new()),
        None => (
            options(&subject, &candidate.rule.rule()?, candidate.write_mode),
            vec![names.inheritance(&subject, &[subject.oid()])],
        ),
    };
    if matches!(subject.relation.kind(), b'v' | b'm') {
        likewise.extend(views::likewise(session, &subject, names)?);
    }
    let request = Request { given, old_rows, ..Request::default() };
    let outcome =
        add::add(session, &subject, &relatives, &request, Some(ByRule { id: candidate.rule.id, likewise }))?;
    if is_recorder {
        configuration::write::<()>("_log_added", &candidate.relation);
    }
    Ok(outcome)
}

fn options(subject: &Subject, rule: &Rule, mode: WriteMode) -> Spec {
    let mut spec = rule.options_for(mode, &subject.shape);
    if spec.capture() == Capture::Poll && rule.options.cursor_column.is_none() {
        spec.cursor_column = draft::polling_facts(subject).suggested.map(Column);
    }
    spec
}
