//! What the functions and operators of a name do, with all the users' functions that those call.
//!
//! Postgres knows what a body calls only if it has parsed that. In any other body, each name before a
//! parenthesis counts as a call. At worst, that takes in a function which is never run.

use rustc_hash::FxHashSet;

use crate::pg::catalog::ObjectKind;
use crate::pg::routine::{self, Body};
use crate::pg::{process, text};

/// A digest of their bodies. The name has its schema.
pub fn digest(kind: ObjectKind, name: &str) -> u32 {
    // A filter runs with Postgres's own schema alone as its search path.
    let mut pending: Vec<_> = routine::named(kind, name).into_iter().map(|oid| (oid, Vec::new())).collect();
    let (mut seen, mut bodies, mut sum) = (FxHashSet::default(), FxHashSet::default(), 0_u32);
    while let Some(call) = pending.pop() {
        process::check_interrupts();
        let Some(body) = seen.insert(call.clone()).then(|| routine::body(call.0)).flatten() else { continue };
        if bodies.insert(call.0) {
            sum = sum.wrapping_add(body_digest(&body));
        }
        let path = body.search_path.as_ref().unwrap_or(&call.1);
        let callees = callees(&body, path).into_iter().filter(|&callee| !routine::is_built_in(callee));
        pending.extend(callees.map(|callee| (callee, path.clone())));
    }
    sum
}

fn body_digest(Body { source, tree, .. }: &Body) -> u32 {
    let mut digest = crc32fast::Hasher::new();
    digest.update(source.as_bytes());
    // A parsed body also says where each of its parts stood in the statement.
    let is_place = |field: &&str| field.starts_with("location ") || field.starts_with("stmt_");
    tree.split(" :").filter(|field| !is_place(field)).for_each(|field| digest.update(field.as_bytes()));
    digest.finalize()
}

fn callees(body: &Body, path: &[String]) -> Vec<u32> {
    let parsed = body.tree.split(" :").filter_map(|field| {
        field.strip_prefix("funcid ").or(field.strip_prefix("opfuncid "))?.parse::<u32>().ok()
    });
    let mut names = FxHashSet::default();
    for (place, _) in body.source.match_indices('(') {
        let Some((before, name)) = last_name(&body.source[..place]) else { continue };
        match before.trim_end().strip_suffix('.').and_then(last_name) {
            Some((_, schema)) => drop(names.insert(format!("{schema}.{name}"))),
            None => names.extend(path.iter().map(|schema| format!("{}.{name}", text::quote(schema)))),
        }
    }
    parsed.chain(names.iter().flat_map(|name| routine::named(ObjectKind::Function, name))).collect()
}

/// Splits off the identifier that the text ends in, with its quotes if it has any.
fn last_name(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_end();
    let start = match text.strip_suffix('"') {
        Some(quoted) => quoted.rfind('"')?,
        None => text
            .trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_' || c == '$' || !c.is_ascii())
            .len(),
    };
    Some(text.split_at(start)).filter(|(_, name)| !name.is_empty())
}
