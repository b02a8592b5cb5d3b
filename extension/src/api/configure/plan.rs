//! `bq_cdc.plan`: what `add_table` would make of each column. SQL adds the estimates.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use bq_cdc_protocol::naming;
use bq_cdc_protocol::schema::{Column, Element, Kind, Native};
use bq_cdc_spec::change::Request;
use bq_cdc_spec::{Capture, Error, Spec, Treatment, Type};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::add;
use super::draft::{self, Draft};
use super::session::{Notice, Session};
use super::subject::Subject;
use crate::pg::display::Display;
use crate::pg::query::{self, Event};
use crate::pg::text;
use crate::source::describe::{self, Table};
use crate::store::Options;
use crate::store::configuration::{self, Relatives};

#[derive(Serialize)]
struct Planned {
    attnum: i16,
    bq_name: String,
    bq_type: String,
    may_flag: Vec<&'static str>,
    is_key: bool,
    treatment: Option<Treatment>,
}

pub fn plan(session: &mut Session, subject: &Subject, request: Request) -> Result<Json, Error> {
    let (request, relatives) = (request.resolve(&subject.shape)?, Relatives::of(subject.oid()));
    let earlier = relatives.own.as_ref().filter(|own| own.place.is_none());
    let mut given = request.given.clone();
    let needs_proposal = if given.is_polled() {
        given.capture() == Capture::Poll && given.cursor_column.is_none()
    } else {
        !has_wal(subject)
    };
    if needs_proposal {
        given = given.polled(given.cursor_column.as_ref().map(|cursor| cursor.0.as_str()));
    }
    let mut wish = add::wish(session, subject, &relatives, earlier, &given, &[])?;
    let mut cursor = wish.spec.cursor_column.clone().map(|cursor| cursor.0);
    if needs_proposal {
        (wish.spec, cursor) = propose(session, subject, &wish.spec);
    }
    let mut draft = Draft::new(subject, &add::blank(session, subject), &wish, &request)?;
    let replaced: Vec<_> = relatives.own.iter().chain(&relatives.predecessors).collect();
    let refusal = draft.check(subject, &replaced).err();
    session.notices.extend(draft.polling_notices.drain(..).chain(draft.warnings.drain(..)));
    let mut place = session.place(&draft.spec, &subject.name);
    place.keep_label(replaced.iter().flat_map(|entry| entry.all_places()));
    Ok(json!({
        "columns": columns(&draft.columns, &draft.key, &draft.options), "cursor": cursor, "refusal": refusal, "place": place, "partition": draft.options.spec().placement().partition,
        "has_filter": draft.options.filter.is_some(), "is_replicated": relatives.replicated().is_some(),
    }))
}

/// The columns that the table sends, or would send if it were added without options.
pub fn estimate(session: &mut Session, subject: &Subject) -> Result<Json, Error> {
    let relatives = Relatives::of(subject.oid());
    let options = match relatives.replicated() {
        Some(entry) => Options { table: subject.adopt(entry), ..entry.options.clone() },
        None => {
            let given = if has_wal(subject) { Spec::default() } else { Spec::default().in_full() };
            let wish = add::wish(session, subject, &relatives, relatives.own.as_ref(), &given, &[])?;
            Draft::new(subject, &add::blank(session, subject), &wish, &Request::default())?.options
        }
    };
    subject.require_readable(&options, session.caller)?;
    let table =
        if has_wal(subject) { Table::open(subject.oid()) } else { Table::open_polled(subject.oid()) }?;
    let key = table.keys().key(&options).unwrap_or_default();
    let columns = columns(&describe::columns(&table.root, &options), &key, &options);
    Ok(json!({
        "widths": sample_widths(session, subject, &columns), "columns": columns,
        "has_wal": has_wal(subject), "has_key": !key.is_empty(), "cursor": draft::polling_facts(subject).suggested,
    }))
}

/// The answer of `bq_cdc._sample_query`.
#[derive(Deserialize)]
struct Sample {
    sql: String,
    owner: u32,
    /// It has a row for each.
    columns: Vec<String>,
}

/// By column, the mean bytes of its text. As for ANALYZE, the table is read with its owner's rights.
fn sample_widths(session: &mut Session, subject: &Subject, columns: &[Planned]) -> BTreeMap<String, f64> {
    if subject.relation.kind() == b'v' {
        return BTreeMap::new();
    }
    let call = json!({ "relation": subject.oid(), "columns": columns });
    let Some(Sample { sql, owner, columns }) = configuration::read("_sample_query", &call) else {
        return BTreeMap::new();
    };
    let (mut columns, mut widths) = (columns.into_iter(), BTreeMap::new());
    let outcome = query::each_row(owner, &subject.relation, &[], (&sql, &Display::default()), &mut |event| {
        if let Event::Row(width, _) = event {
            widths.extend(columns.next().zip(width.map(|thousandths| thousandths as f64 / 1000.0)));
        }
        ControlFlow::Continue(())
    });
    if let Err(failure) = outcome {
        let detail = format!(
            "Reading it as its owner raised {}. Compressed values count at their size on disk.",
            failure.raised.condition()
        );
        let hint = "Its owner needs USAGE on its schema, and must not be forced under row-level security.";
        session
            .say(Notice::new(format!("\"{}\" could not be sampled", subject.name)).detail(detail).hint(hint));
    }
    widths
}

fn has_wal(subject: &Subject) -> bool {
    !b"vmf".contains(&subject.relation.kind()) && subject.relation.persistence() != b'u'
}

/// Says how a source without WAL could be added. Gives those options, and the column that could be its cursor.
fn propose(session: &mut Session, subject: &Subject, spec: &Spec) -> (Spec, Option<String>) {
    let (facts, table) = (draft::polling_facts(subject), &subject.name);
    let in_full = spec.in_full().call("add_table", table);
    let Some(cursor) = spec.cursor_column.clone().map(|cursor| cursor.0).or(facts.suggested) else {
        let detail = "Without the WAL, changes are found by a timestamp that every write sets, or by reading everything again.";
        session.say(
            Notice::new(format!("no column of \"{table}\" looks like a cursor"))
                .detail(detail)
                .hint(format!("Run: {in_full}")),
        );
        return (spec.in_full(), None);
    };
    let (polled, has_key) = (spec.polled(Some(&cursor)), spec.key.is_some() || facts.unique_key.is_some());
    let key = if has_key { spec.key.clone() } else { Some(vec!["the columns that identify a row".into()]) };
    session.say(
        Notice::new(format!("\"{table}\" can be polled by the cursor \"{cursor}\""))
            .detail(format!("To see deletes at every read, have it read whole each time: {in_full}"))
            .hint(format!("Run: {}", Spec { key, ..polled.clone() }.call("add_table", table))),
    );
    (if has_key { polled } else { spec.in_full() }, Some(cursor))
}

fn columns(sent: &[Column], key: &[i16], options: &Options) -> Vec<Planned> {
    let (mut planned, hidden) = (Vec::<Planned>::new(), options.table.hidden());
    for column @ &Column { attnum, ref name, kind, bq_type, .. } in naming::in_naming_order(sent) {
        let bq_name = naming::free_name(name, planned.iter().map(|other| &other.bq_name));
        let mut may_flag = reasons(kind, bq_type);
        if !text::is_utf8()
            && matches!(kind, Kind::Text | Kind::Char | Kind::Json | Kind::Array { .. } | Kind::Other { .. })
        {
            may_flag.push("invalid_utf8");
        }
        let (is_key, treatment) = (key.contains(&attnum), hidden.get(name).copied());
        let bq_type = column.native().map_or(bq_type.name().into(), Native::type_name);
        planned.push(Planned { attnum, bq_name, bq_type, may_flag, is_key, treatment });
    }
    planned
}

/// Why a value of this kind may not arrive as it is.
fn reasons(kind: Kind, bq_type: Type) -> Vec<&'static str> {
    const JSON: [&str; 3] = ["too_precise", "duplicate_key", "too_deep"];
    match kind {
        Kind::Int8 if bq_type == Type::Float64 => vec!["too_precise"],
        Kind::Money { scale } => narrowing(19 - i32::from(scale), scale.into(), bq_type),
        Kind::Numeric { bounds: Some((precision, scale)) } => {
            [vec!["not_a_number"], narrowing(precision - scale, scale, bq_type)].concat()
        }
        Kind::Numeric { bounds: None } => vec!["not_a_number", "infinite", "out_of_range", "too_precise"],
        Kind::Date | Kind::Timestamp | Kind::Timestamptz => vec!["infinite", "out_of_range"],
        Kind::Time => vec!["out_of_range"],
        Kind::Json => JSON.into(),
        Kind::Array { element: Element::Json, .. } => {
            [&["array_bounds", "json_null_element"][..], &JSON].concat()
        }
        Kind::Array { .. } => vec!["array_bounds"],
        Kind::Native(Native::Array { of, .. }) => {
            let of_elements: &[_] = match of {
                Type::Numeric | Type::BigNumeric => &["out_of_range", "too_precise"],
                Type::Date | Type::Time | Type::DateTime | Type::Timestamp => &["out_of_range"],
                _ => &[],
            };
            [&["array_bounds", "null_element", "array_dimensions"], of_elements].concat()
        }
        Kind::Native(Native::Interval) => vec!["out_of_range"],
        Kind::Native(Native::Geography { .. }) => vec!["not_wgs84", "unsupported_shape", "out_of_range"],
        _ => Vec::new(),
    }
}

/// For a decimal with this many digits before and after its point.
fn narrowing(whole: i32, fraction: i32, bq_type: Type) -> Vec<&'static str> {
    let (is_too_large, is_too_precise) = match bq_type {
        Type::Int64 => (whole > 18, fraction > 0),
        Type::Numeric => (whole > 29, fraction > 9),
        Type::BigNumeric => (whole > 38, fraction > 38),
        _ => (whole > 308, whole + fraction > 15),
    };
    is_too_large
        .then_some("out_of_range")
        .into_iter()
        .chain(is_too_precise.then_some("too_precise"))
        .collect()
}
