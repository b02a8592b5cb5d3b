//! The stored form of a table's options, as SQL sees it: the text of `bq_cdc._binding`, and real columns.

use std::ffi::{CStr, CString};

use bq_cdc_spec::takers::{self, Verdict};
use bq_cdc_spec::{Binding, Bound};
use serde_json::{Value as Json, json};

use crate::pg::spi::{from_json, to_json};
use crate::pg::{changes, lookup, text};
use crate::store::options::observed;

/// What a dump holds: the present names of the table and its columns.
pub fn print_binding(stored: &[u8]) -> CString {
    let binding: Binding = from_json(stored);
    let sighting = changes::sighting(binding.relation);
    text::output(&String::from_utf8_lossy(&to_json(&binding.observe(&sighting).portable())))
}

/// A restore binds by name. A table that is missing is no error: its options wait for one of its name.
pub fn read_binding(typed: &CStr) -> Vec<u8> {
    let binding: Binding = from_json(text::input(typed).as_bytes());
    let relation = if binding.is_gone { 0 } else { lookup::relation(&binding.schema, &binding.name) };
    to_json(&binding.rebind(&changes::sighting(relation)))
}

/// The generated columns of `bq_cdc.sources`. They depend on nothing but the row.
pub fn derived(table: &Bound) -> Json {
    let spec = table.by_attnum();
    let filter = table.spec.filter.as_ref().map(|filter| {
        let columns: Vec<_> = filter.columns.iter().map(|&id| table.attnum(id)).collect();
        json!({ "expression": filter.expression, "columns": columns })
    });
    json!({
        "relation": Some(table.binding.relation).filter(|&relation| relation != 0),
        "schema": table.binding.schema,
        "name": table.binding.name,
        "is_restricted": table.is_restricted(),
        "needs_salt": spec.needs_salt(),
        "placement": spec.placement(),
        "polling": spec.polling(),
        "filter": filter,
    })
}

/// The answer of `bq_cdc._takers_bytes`.
pub fn verdict(table: &Bound) -> Json {
    match takers::judge(table, &changes::sighting(table.binding.relation)) {
        Verdict::Unchanged => Json::Null,
        Verdict::Follow(..) => json!(true),
        Verdict::Doubt(doubt) => json!(doubt),
    }
}

/// A row of `bq_cdc.options`.
pub fn shown(table: &Bound) -> Json {
    let table = observed(table);
    let spec = table.named();
    let mut row = spec.to_json();
    row.extend([
        ("capture".into(), json!(spec.capture())),
        ("keep_detached".into(), json!(spec.keeps_detached())),
        ("hidden".into(), json!(table.hidden())),
    ]);
    json!(row)
}
