//! The checks of what a dataset has under the names that tables need.

use std::collections::BTreeMap;

use bq_cdc_bigquery::{Client, Error, Table as Object, TableRef};
use bq_cdc_core::googlesql::history::{self, Function};
use bq_cdc_core::objects::cautions;
use bq_cdc_core::objects::definition::Owner;
use bq_cdc_protocol::check::{Finding, Placed, Request};
use bq_cdc_protocol::intent::WriteMode;

/// Functions are not listed with their owners, so each takes a call.
const MAX_FUNCTIONS: usize = 40;

pub async fn examine(client: &Client, request: &Request, probe: &TableRef) -> Result<Vec<Finding>, Error> {
    let listed: BTreeMap<_, _> =
        client.list_tables(&probe.project, &probe.dataset).await?.into_iter().collect();
    let named = |name: &str| TableRef { table: name.into(), ..probe.clone() };
    let mut findings = vec![
        Finding::ok("names", "none that a table needs is taken"),
        Finding::ok("expiry", "no table of bq_cdc has one"),
    ];
    let mut functions = 0;
    for table in request.tables.iter().filter(|table| table.dataset == probe.dataset) {
        let own = Owner { server: &request.owner, source: &table.source, mode: table.write_mode };
        let is_history = table.write_mode == WriteMode::AppendOnly;
        let suffixes: &[&str] = if is_history { &history::SUFFIXES } else { &[""] };
        for (name, object) in
            suffixes.iter().filter_map(|suffix| listed.get_key_value(&format!("{}{suffix}", table.bq_name)))
        {
            findings
                .extend(own.objection(Owner::of_object(object)).map(|why| taken(table, &named(name), why)));
        }
        if is_history && !listed.contains_key(&table.bq_name) && functions < MAX_FUNCTIONS {
            for name in Function::ALL.map(|function| named(&function.name(&table.bq_name))) {
                functions += 1;
                let found = client.get_routine(&name).await?;
                let objection = found.and_then(|found| own.objection(Owner::of_routine(&found)));
                findings.extend(objection.map(|why| taken(table, &name, why)));
            }
        }
    }
    if functions >= MAX_FUNCTIONS {
        let detail = format!("none is taken, but only the first {MAX_FUNCTIONS} functions were looked for");
        findings[0] = Finding::ok("names", detail);
    }
    let is_ours =
        |object: &Object| Owner::of_object(object).is_some_and(|owner| owner.server == request.owner);
    let expiring = listed
        .iter()
        .filter(|(_, object)| is_ours(object))
        .filter_map(|(name, object)| cautions::expiry(&named(name), object));
    findings.extend(expiring.map(|caution| Finding::warning("expiry", caution.message, caution.hint)));
    Ok(findings)
}

fn taken(table: &Placed, name: &TableRef, why: &str) -> Finding {
    Finding::error(
        "names",
        format!("table \"{}\" needs the name {name}, and what BigQuery has there {why}", table.table_name),
        "Give the table another bq_name or dataset, or delete that object in BigQuery.",
    )
}
