//! `export_config` and `apply_config`.

use std::collections::{BTreeMap, BTreeSet};

use bq_cdc_spec::Error;
use bq_cdc_spec::change::Request;
use bq_cdc_spec::document::{self, Document, LEFT_OUT, RuleEntry, SCHEMAS, TABLES};
use bq_cdc_spec::expression::literal;
use bq_cdc_spec::rule::Rule;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::alter::{self, Manner};
use super::rules::{self, Schema};
use super::session::{Effect, Notice, Outcome, Session};
use super::subject::Subject;
use super::{add, remove, takers};
use crate::pg::{catalog, transaction};
use crate::store::configuration::{self, Entry, Relatives, Standing, StoredRule, seconds};

pub fn export(session: &Session) -> Result<Json, Error> {
    let mut tables = BTreeMap::new();
    for entry in configuration::read::<Vec<Entry>>("_replicated", &()).iter().filter(|entry| !entry.is_gone) {
        let mut fields = session.portable(entry.observed().named()).to_json();
        fields.insert("table".into(), json!(entry.name));
        tables.insert(entry.name.clone(), fields);
    }
    let mut schemas = BTreeMap::new();
    for stored in configuration::read::<Vec<StoredRule>>("_stored_rules", &()) {
        let rule = portable(session, stored.rule()?);
        let mut fields = rule.to_json();
        fields.insert("schema".into(), json!(stored.schema));
        schemas.insert((stored.schema, rule.include), fields);
    }
    let left_out: BTreeSet<String> = configuration::read("_left_out_names", &());
    Ok(
        json!({ TABLES: Vec::from_iter(tables.values()), SCHEMAS: Vec::from_iter(schemas.values()), LEFT_OUT: left_out }),
    )
}

fn portable(session: &Session, rule: Rule) -> Rule {
    Rule { options: session.portable(rule.options), ..rule }
}

#[derive(Deserialize)]
pub struct Arguments {
    config: Json,
    dry_run: Option<bool>,
}

pub fn apply(session: &mut Session, Arguments { config, dry_run }: Arguments) -> Result<Json, Error> {
    let document = Document::read(config, &seconds)?;
    session.may_delete = false;
    let work = |session: &mut Session| {
        session.begin();
        make_match(session, &document)
    };
    // A dry run that is a real one, undone, cannot differ from it.
    let mut outcomes = match dry_run == Some(false) {
        true => work(session),
        false => transaction::undone(|| work(session)).inspect(|_| session.effect = Effect::Nothing),
    }?;
    if dry_run != Some(false) {
        session.say(Notice::new("this was a dry run, so nothing has changed".into()));
    }
    outcomes.sort_by(|one, other| one.table_name.cmp(&other.table_name));
    Ok(json!(outcomes))
}

/// A rule of the document, as it has been stored.
struct Applied<'a> {
    id: i64,
    schema: Schema,
    rule: Rule,
    earlier: Option<Rule>,
    request: &'a Request,
}

fn make_match(session: &mut Session, document: &Document) -> Result<Vec<Outcome>, Error> {
    let names = document.tables.iter().map(|(name, _)| name).chain(&document.left_out);
    let mut named = Vec::new();
    for name in names {
        let found: Option<u32> = configuration::read("_find_table", name);
        let fault = match found {
            Some(relation) if !named.contains(&relation) => {
                named.push(relation);
                continue;
            }
            Some(_) => {
                Error::new(Error::DUPLICATE_OBJECT, "The document has it twice.", "Give each table once.")
            }
            None => Error::new(
                "42P01",
                "It does not exist.",
                "Write its name as in SQL, with its schema unless that is public.",
            ),
        };
        return Err(fault.about(&format!("{name:.200}")));
    }
    let (listed, left_out) = named.split_at(document.tables.len());
    let applied = apply_rules(session, document, listed)?;

    // Removals come first, since they free names in BigQuery.
    let mut outcomes = Vec::new();
    for rule in &applied {
        outcomes.extend(rules::stop_excluded(session, &rule.schema, listed)?);
    }
    let covered: BTreeSet<i64> =
        configuration::read("_covered", &json!({ "listed": listed, "left_out": left_out }));
    for entry in configuration::read::<Vec<Entry>>("_replicated", &())
        .iter()
        .filter(|entry| !covered.contains(&entry.id))
    {
        remove::remove(session, entry, Standing::Removed, remove::Ending::Deliver)?;
        outcomes.push(Outcome {
            detail: Some("Its data in BigQuery stays.".into()),
            ..Outcome::new(&entry.name, "removed")
        });
    }
    if configuration::write("_leave_out", &left_out) {
        session.cause(Effect::Changes);
    }
    // A table inherits from those before it, so the order of the entries must not decide.
    let mut tables: Vec<_> = listed.iter().zip(&document.tables).collect();
    tables.sort_by_cached_key(|(relation, (name, Request { given, .. }))| {
        (!given.hides_columns() && given.filter().is_none(), catalog::lineage(**relation).len(), name)
    });
    for (&relation, (name, request)) in tables {
        let subject = Subject::open(relation)?;
        let outcome = apply_table(session, &subject, request);
        let within = |error| document::within(&format!("table {}", literal(name)), error);
        outcomes.push(outcome.map_err(|error| {
            match error.message.as_ref().is_some_and(|text| text.contains(&subject.name)) {
                true => error,
                false => within(error).about(&subject.name),
            }
        })?);
    }
    for Applied { id, rule, earlier, request, .. } in &applied {
        outcomes.extend(rules::tighten(session, (*id, rule), earlier.as_ref(), request.old_rows, listed)?);
        let candidates = configuration::read("_candidates_of", &json!({ "rule": id }));
        outcomes.extend(rules::take(session, candidates, request.old_rows, None).0);
    }
    let reported: BTreeSet<_> = outcomes.iter().map(|outcome| outcome.table_name.clone()).collect();
    let rest =
        configuration::read::<Vec<Entry>>("_replicated", &()).into_iter().filter(|entry| !entry.is_gone);
    outcomes.extend(
        rest.filter(|entry| !reported.contains(&entry.name))
            .map(|entry| Outcome::new(&entry.name, "unchanged")),
    );
    Ok(outcomes)
}

fn apply_rules<'a>(
    session: &mut Session,
    document: &'a Document,
    listed: &[u32],
) -> Result<Vec<Applied<'a>>, Error> {
    let mut rest = Vec::new();
    for stored in configuration::read::<Vec<StoredRule>>("_stored_rules", &()) {
        rest.push((stored.rule()?, stored));
    }
    let mut applied: Vec<Applied> = Vec::new();
    for (name, RuleEntry { rule, named, request }) in &document.schemas {
        let within = |error| document::within(&format!("schema {}", literal(name)), error);
        let schema = rules::schema(&json!(name));
        let rule = rule.clone().within(&schema.name);
        if applied.iter().any(|other| other.schema.oid == schema.oid && other.rule.include == rule.include) {
            let error =
                Error::invalid("document", "It has two rules with the same include.", "Give each rule once.");
            return Err(within(error));
        }
        let is_same = |(other, stored): &mut (Rule, StoredRule)| {
            stored.namespace == schema.oid && other.include == rule.include
        };
        let (earlier, stored) = rest.extract_if(.., is_same).next().unzip();
        earlier
            .iter()
            .try_for_each(|earlier| rule.check_reveals(earlier, &request.released))
            .map_err(within)?;
        rules::check_named_columns(&schema, &rule, named, earlier.as_ref(), listed).map_err(within)?;
        let keeps_filter =
            earlier.as_ref().is_some_and(|earlier| earlier.options.row_filter == rule.options.row_filter);
        let id = match (&earlier, stored.map(|stored| stored.id)) {
            (Some(earlier), Some(id))
                if portable(session, earlier.clone()) == portable(session, rule.clone()) =>
            {
                id
            }
            (_, id) => {
                let done = if id.is_some() { "changed" } else { "added" };
                session.say(Notice::new(format!(
                    "the rule for {} of schema {} is {done}",
                    rule.include.join(", "),
                    schema.name
                )));
                rules::store(session, &schema, &rule, id, keeps_filter).map_err(within)?
            }
        };
        applied.push(Applied { id, schema, rule, earlier, request });
    }
    for (rule, stored) in rest {
        // Its tables fall to the other rules of its schema.
        for other in applied.iter().filter(|other| other.schema.oid == stored.namespace) {
            let within = |error| document::within(&format!("schema {}", literal(&stored.schema)), error);
            other.rule.check_reveals(&rule, &other.request.released).map_err(within)?;
        }
        session.say(Notice::new(format!(
            "the rule for {} of schema {} is removed",
            rule.include.join(", "),
            stored.schema
        )));
        configuration::write::<()>("_drop_rule", &stored.id);
        session.cause(Effect::Changes);
    }
    Ok(applied)
}

fn apply_table(session: &mut Session, subject: &Subject, request: &Request) -> Result<Outcome, Error> {
    let relatives = takers::catch_up(session, subject);
    let Some((entry, place)) = relatives.replicated().and_then(|entry| Some((entry, entry.place.as_ref()?)))
    else {
        return add::add(session, subject, &relatives, request, None);
    };
    let (was, given) = (&entry.options.table.spec.options, &request.given);
    if (was.mode(), was.keeps_detached()) == (given.mode(), given.keeps_detached()) {
        add::confirm(session, entry);
        return alter::alter(session, subject, &Relatives::of(subject.oid()), request, Manner::Whole);
    }
    let next = session.place(given, &entry.added_as);
    if (&next.dataset, given.bq_name.as_ref().unwrap_or(&place.bq_name)) == (&place.dataset, &place.bq_name) {
        let detail = "Its write_mode or keep_detached differs, and those decide what kind of table it has in BigQuery.";
        return Err(Error::new(
            Error::NOT_IN_PREREQUISITE_STATE,
            detail,
            "Give it another bq_name or dataset too.",
        ));
    }
    remove::remove(session, entry, Standing::Removed, remove::Ending::Deliver)?;
    let outcome = add::add(session, subject, &Relatives::of(subject.oid()), request, None)?;
    let detail = format!(
        "It has a new place in BigQuery. What is in {}.{} stays there.",
        place.dataset, place.bq_name
    );
    Ok(Outcome { action: "altered", detail: Some(detail), ..outcome })
}
