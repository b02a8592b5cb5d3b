//! `bq_cdc.erase`: checks the keys, and gives them in the forms that BigQuery may have. SQL stores the request.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use bq_cdc_protocol::erasure::{Form, KeyColumn, MAX_KEYS, MAX_VALUE_BYTES};
use bq_cdc_protocol::schema::{Column, HASHED, Kind, NULLED};
use bq_cdc_spec::placement::Place;
use bq_cdc_spec::{Error, Treatment, WriteMode};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::session::Session;
use super::subject::Subject;
use crate::pg::display::Display;
use crate::pg::query::{self, Event};
use crate::pg::relation::Attribute;
use crate::pg::{row, text};
use crate::source::describe::{self, Table};
use crate::source::selection;
use crate::store::Options;
use crate::store::configuration::{self, Relatives};

const EXAMPLE: &str = r#"For example: key => '{"id": 3}', or key => '[{"id": 3}, {"id": 4}]'"#;

/// As `bq_cdc._erasure_facts` gives them.
#[derive(Deserialize)]
struct Facts {
    options: Options,
    /// Of the columns whose type can be read without running a user's code.
    types: Vec<Typed>,
    /// The attnums of each.
    foreign_keys: Vec<BTreeSet<i16>>,
}

#[derive(Deserialize)]
struct Typed {
    attnum: i16,
    name: String,
    equals: String,
}

/// One column of the keys.
struct Given<'a> {
    attribute: Attribute,
    sent: Column,
    typed: &'a Typed,
    texts: Vec<String>,
}

fn invalid(detail: impl Into<String>) -> Error {
    Error::invalid("key", detail, EXAMPLE)
}

/// `keys` is an array in which SQL has made text of every number, so that none is rounded.
pub fn request(session: &Session, subject: &Subject, keys: &Json) -> Result<Json, Error> {
    let relatives = Relatives::of(subject.oid());
    let refuse = |detail: &str, hint: &str| {
        Error::new(Error::NOT_IN_PREREQUISITE_STATE, detail, hint)
            .saying(format!("cannot erase from table \"{}\"", subject.name))
    };
    let entry = relatives.replicated().ok_or_else(|| {
        let hint = "For a partition or a child, name the table that was added. A history that was removed must be added again first.";
        refuse("It is not replicated.", hint)
    })?;
    subject.require_changeable(entry, session.caller)?;
    if entry.options.is_mirror() {
        return Err(match entry.all_places().find(|place| place.write_mode == WriteMode::AppendOnly) {
            Some(Place { dataset, bq_name, .. }) => refuse(
                &format!("It is a mirror now, and has left the history {dataset}.{bq_name} behind."),
                "Add it as a history again, or delete all its data with bq_cdc.remove_table and drop_data => true.",
            ),
            None => refuse(
                "It is a mirror, which keeps no old versions, and in which BigQuery allows no DELETE.",
                "Delete the row in Postgres.",
            ),
        });
    }
    let facts: Facts = configuration::read("_erasure_facts", &entry.id);
    let key = Table::open(subject.oid())?.keys().key(&facts.options).unwrap_or_default();
    let given = read(subject, &facts, keys)?;
    check_shape(subject, &facts, &key, &given)?;
    if let Some(number) = find_in_source(session, subject, &given)? {
        let detail = format!("Postgres still has a row that matches entry {number} of key.");
        return Err(refuse(&detail, "Delete the row first. That can be in the same transaction."));
    }
    let columns =
        given.iter().map(|column| forms(subject, &facts.options, column)).collect::<Result<Vec<_>, _>>()?;
    Ok(json!({ "table": entry.id, "columns": columns }))
}

fn read<'a>(subject: &Subject, facts: &'a Facts, keys: &Json) -> Result<Vec<Given<'a>>, Error> {
    let keys = keys.as_array().filter(|keys| (1..=MAX_KEYS).contains(&keys.len()));
    let keys = keys.ok_or_else(|| invalid(format!("A call takes from 1 to {MAX_KEYS} keys.")))?;
    let mut given = Vec::<Given>::new();
    for (earlier, key) in keys.iter().enumerate() {
        let number = earlier + 1;
        let fields = key.as_object().filter(|fields| !fields.is_empty());
        for (typed, value) in
            fields.ok_or_else(|| invalid(format!("Key number {number} is no object with a column.")))?
        {
            let name = subject.shape.find(typed).ok_or_else(|| subject.shape.lacks("key", typed))?;
            if given.iter().all(|column| column.attribute.name != name) {
                given.push(column(subject, facts, name)?);
            }
            let text = value.as_str().filter(|text| text.len() <= MAX_VALUE_BYTES).ok_or_else(|| {
                invalid(format!(
                    "In entry {number} of key, \"{name}\" must be a number, a boolean or a string of up to {MAX_VALUE_BYTES} bytes."
                ))
            })?;
            given
                .iter_mut()
                .filter(|column| column.attribute.name == name)
                .for_each(|column| column.texts.push(text.into()));
        }
        if given.iter().any(|column| column.texts.len() != number) {
            return Err(invalid(format!(
                "Key number {number} must name the same columns as the first, each once."
            )));
        }
    }
    Ok(given)
}

fn column<'a>(subject: &Subject, facts: &'a Facts, name: &str) -> Result<Given<'a>, Error> {
    let attribute = subject.relation.attributes().into_iter().find(|attribute| attribute.name == name);
    let attribute = attribute.ok_or_else(|| subject.shape.lacks("key", name))?;
    let sent = describe::columns(&subject.relation, &facts.options)
        .into_iter()
        .find(|sent| sent.attnum == attribute.attnum);
    let sent = sent.filter(|sent| sent.kind != NULLED).ok_or_else(|| {
        invalid(format!(
            "The values of column \"{name}\" are not sent, so BigQuery cannot find rows by them."
        ))
    })?;
    let is_comparable = !matches!(sent.kind, Kind::Json | Kind::Array { .. } | Kind::Native(_));
    let typed = facts.types.iter().find(|typed| typed.attnum == attribute.attnum && is_comparable);
    let typed = typed.ok_or_else(|| {
        invalid(format!("BigQuery cannot find rows by a column of the type of \"{name}\"."))
    })?;
    Ok(Given { attribute, sent, typed, texts: Vec::new() })
}

/// A part of the table's key would pick more rows than were meant, unless it is the key of a parent.
fn check_shape(subject: &Subject, facts: &Facts, key: &[i16], given: &[Given]) -> Result<(), Error> {
    let key = BTreeSet::from_iter(key.iter().copied().filter(|&attnum| attnum > 0));
    let named = BTreeSet::from_iter(given.iter().map(|column| column.attribute.attnum));
    if named == key || named.is_disjoint(&key) || facts.foreign_keys.contains(&named) {
        return Ok(());
    }
    let names = subject
        .relation
        .attributes()
        .into_iter()
        .filter(|it| key.contains(&it.attnum))
        .map(|it| text::quote(&it.name));
    Err(Error::invalid(
        "key",
        format!("The table's key is ({}).", Vec::from_iter(names).join(", ")),
        "Name exactly those columns, those of one of its foreign keys, or only columns outside its key.",
    ))
}

/// The number of a key that the source has a row for. This also has Postgres judge the values.
fn find_in_source(session: &Session, subject: &Subject, given: &[Given]) -> Result<Option<i64>, Error> {
    let array = |Given { texts, typed, .. }: &Given| {
        let items = Vec::from_iter(texts.iter().map(|text| text::literal(text)));
        format!("pg_catalog.unnest(ARRAY[{}]::{}[])", items.join(", "), typed.name)
    };
    let test = |(n, column): (usize, &Given)| {
        format!("t.{} {} k.c{n}", text::quote(&column.attribute.name), column.typed.equals)
    };
    let sql = format!(
        "SELECT k.number, 0 FROM ROWS FROM ({}) WITH ORDINALITY k ({}number) JOIN {} t ON {} LIMIT 1",
        Vec::from_iter(given.iter().map(array)).join(", "),
        (0..given.len()).map(|n| format!("c{n}, ")).collect::<String>(),
        subject.name,
        Vec::from_iter(given.iter().enumerate().map(test)).join(" AND ")
    );
    let mut found = None;
    let outcome =
        query::each_row(session.caller, &subject.relation, &[], (&sql, &Display::default()), &mut |event| {
            if let Event::Row(number, _) = event {
                found = number;
            }
            ControlFlow::Continue(())
        });
    outcome
        .map(|()| found)
        .map_err(|failure| invalid(format!("Postgres cannot look for it: {}.", failure.raised.message)))
}

fn forms(
    subject: &Subject,
    options: &Options,
    Given { attribute, sent, texts, .. }: &Given,
) -> Result<KeyColumn, Error> {
    let form = |&Column { kind, bq_type, .. }: &Column| {
        let cells = row::cells_of(attribute, kind, options.printing(), texts);
        let cells = cells.map_err(|fault| Error::from(selection::unwritable(&subject.name, &fault)))?;
        Ok::<_, Error>(Form { kind, bq_type, cells: cells.iter().map(const_hex::encode).collect() })
    };
    let other = match sent.kind {
        HASHED => describe::column(attribute, None, Treatment::Clear),
        _ => describe::column(attribute, None, Treatment::Sha256).filter(|_| options.salt.is_some()),
    };
    Ok(KeyColumn {
        name: attribute.name.clone(),
        attnum: Some(attribute.attnum),
        sent: form(sent)?,
        withholds_other: other.is_some(),
        other: other.as_ref().map(form).transpose()?,
    })
}
