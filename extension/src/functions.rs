//! Whether and how a table can be replicated. It runs in users' sessions.

use std::collections::BTreeMap;

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::names;
use serde::{Deserialize, Serialize};

use crate::describe::{Refusal, Table};
use crate::pg::relation::Lock;
use crate::store::Override;

#[derive(Default, Serialize)]
pub struct Inspection {
    /// Why the table cannot be replicated at all.
    refusal: Option<Refusal>,
    /// Why it cannot be a mirror.
    keyless: Option<Refusal>,
    warnings: Vec<Problem>,
    bq_name: String,
    overrides: Vec<Override>,
}

/// The arguments of `add_table` that are checked here.
#[derive(Default, Deserialize)]
pub struct Request {
    bq_name: Option<String>,
    column_types: BTreeMap<String, String>,
}

pub fn inspect(relation: u32, Request { bq_name, column_types }: Request) -> Inspection {
    let _lock = Lock::wait_for(relation);
    let table = match Table::open(relation) {
        Ok(table) => table,
        Err(refusal) => return Inspection { refusal: Some(refusal), ..Default::default() },
    };
    let usual = names::table_name(&table.root.schema_name(), &table.root.name());
    let refusal = bq_name.as_ref().filter(|name| !names::is_table_name(name)).map(|_| Refusal {
        sqlstate: "22023",
        detail: format!(
            "bq_name must have 1 to {} bytes of letters, digits, underscores, dashes and spaces.",
            names::MAX_TABLE_NAME_BYTES
        ),
        hint: format!("Leave it out, or give another: bq_name => '{usual}'"),
    });
    let (overrides, refusal) =
        table.overrides(&column_types).map_or_else(|bad| (Vec::new(), Some(bad)), |good| (good, refusal));
    let bq_name = bq_name.unwrap_or(usual);
    Inspection { refusal, keyless: table.key().err(), warnings: table.warnings(), bq_name, overrides }
}
