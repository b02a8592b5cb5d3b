//! Keeps a row filter's text in step with objects that are renamed.
//!
//! The text is Postgres's own, in which every object outside `pg_catalog` has its schema. Beside it,
//! `bq_cdc.filter_objects` has each such name's OID. So the text can be spelled anew for any moment,
//! also for one that is being decoded. A name whose object is gone stays, and finds its successor.

use std::collections::BTreeSet;

use bq_cdc_spec::expression::token_length;

use crate::pg::catalog::{self, ObjectKind};
use crate::pg::types;
use crate::store::options::{Filter, Object};

/// The expression with the names that its objects have in the catalog. `None` if only some of several
/// functions with one name were renamed, since the text cannot say which it meant.
pub fn current_text(filter: &Filter) -> Option<String> {
    let names = |kind, written: &str| -> BTreeSet<String> {
        let objects = filter.objects.iter().filter(|object| object.kind == kind && object.name == written);
        objects.filter_map(present_name).collect()
    };
    let is_clear = filter
        .objects
        .iter()
        .filter(|object| object.kind != ObjectKind::Label)
        .all(|object| names(object.kind, &object.name).len() < 2);
    is_clear.then(|| respell(&filter.expression, |kind, written| names(kind, written).pop_first()))
}

/// The present names of the functions and operators in it that are not Postgres's own, in order.
pub fn routines(filter: &Filter) -> Vec<(ObjectKind, String)> {
    let mut found = Vec::new();
    respell(current_text(filter).as_deref().unwrap_or(&filter.expression), |kind, name| {
        let is_call = matches!(kind, ObjectKind::Function | ObjectKind::Operator)
            && !name.starts_with(|first: char| first.is_ascii_digit() || first == '\'');
        found.extend(is_call.then(|| (kind, name.to_owned())));
        None
    });
    found
}

/// An enum goes with its column, since migrations replace one by renaming it and making another.
fn present_name(object: &Object) -> Option<String> {
    let successor = object.column.and_then(|(table, attnum)| types::enum_of_column(table, attnum));
    catalog::object_name(object.kind, successor.unwrap_or(object.oid))
}

/// `rename` gives an object's new name, or a label's new constant.
fn respell(expression: &str, mut rename: impl FnMut(ObjectKind, &str) -> Option<String>) -> String {
    let (mut text, mut rest) = (String::new(), expression);
    while !rest.is_empty() {
        let (token, after) = rest.split_at(token_length(rest));
        let renamed = match after.strip_prefix("::") {
            Some(cast) if token.starts_with('\'') => {
                rename(ObjectKind::Label, &rest[..token.len() + 2 + token_length(cast)])
            }
            _ if !token.contains('.') => None,
            _ if text.ends_with("::") => rename(ObjectKind::Type, token),
            _ if text.ends_with("COLLATE ") => rename(ObjectKind::Collation, token),
            _ if text.ends_with("OPERATOR(") => rename(ObjectKind::Operator, token),
            _ => rename(ObjectKind::Function, token),
        };
        text += renamed.as_deref().unwrap_or(token);
        rest = after;
    }
    text
}
