//! The control API under `/emulator`.

use std::sync::OnceLock;

use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::task::block_in_place;

use super::digest;
use super::request::Request;
use crate::billing::{self, Sizes};
use crate::control::{ADMINISTRATOR, Grant};
use crate::emulator::Emulator;
use crate::error::{ApiError, ApiResult, parse, require};
use crate::job::Changed;
use crate::names::TableId;
use crate::sql::{self, Purpose, Statement};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tampering {
    sql: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Freezing {
    table: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Advance {
    advance_s: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Warming {
    megabytes: u16,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Roles {
    grants: Option<Vec<Grant>>,
}

pub async fn route(emulator: &Emulator, method: &str, name: &str, request: &Request) -> ApiResult<Json> {
    match (method, name) {
        ("GET" | "POST", "settings") => {
            let mut settings = emulator.settings.lock();
            let mut merged = json!(*settings);
            for (key, value) in request.body.as_object().into_iter().flatten() {
                merged[key] = value.clone();
            }
            *settings = parse(&merged)?;
            Ok(merged)
        }
        ("POST", "faults") => emulator.faults.add(parse(&request.body)?).map(|()| emulator.faults.to_json()),
        ("GET", "faults") => Ok(emulator.faults.to_json()),
        ("DELETE", "faults") => {
            emulator.faults.clear();
            Ok(json!([]))
        }
        ("POST", "clock") => {
            let Advance { advance_s } = parse(&request.body)?;
            let room = 200e9 - emulator.clock.now() as f64 / 1e6;
            require((0.0..room).contains(&advance_s), || {
                "The clock moves only forward, and not that far".into()
            })?;
            emulator.clock.advance((advance_s * 1e6) as i64);
            Ok(json!({"now": emulator.clock.now() as f64 / 1e6}))
        }
        ("GET", "stats") => {
            let mut refusals = emulator.catalog.lock().refusals();
            let counted = emulator.stats.lock();
            refusals
                .extend(Some(("connections", counted.refused_connections)).filter(|(_, count)| *count > 0));
            let mut stats = json!(*counted);
            stats["quota_refusals"] = json!(refusals.values().sum::<u64>());
            stats["refusals_by_quota"] = json!(refusals);
            stats["jobs"] = emulator.jobs.log();
            Ok(stats)
        }
        ("GET", "bill") => block_in_place(|| {
            let (tables, mut stored) = (emulator.catalog.lock().tables(), json!({}));
            for table in tables.iter().filter(|table| table.definition().view.is_none()) {
                billing::merge_if_due(&emulator.merges, table, emulator.clock.now(), false);
                stored[table.id.dotted()] = json!(Sizes::now(table)?.total());
            }
            Ok(json!({"merges": *emulator.merges.lock(), "stored_bytes": stored}))
        }),
        ("POST", "permissions") => emulator.permissions.set(parse(&request.body)?).map(|()| json!({})),
        ("POST", "roles") => {
            let Roles { grants } = parse(&request.body)?;
            emulator.permissions.set_roles(grants).map(|()| json!({}))
        }
        ("POST", "policy_tags") => {
            emulator.permissions.set_tag(parse(&request.body)?);
            Ok(json!({}))
        }
        ("POST", "tamper") => tamper(emulator, parse(&request.body)?).await,
        ("POST", "freeze") => {
            let Freezing { table } = parse(&request.body)?;
            let table = emulator.catalog.lock().table(&TableId::from_dotted(&table)?)?;
            block_in_place(|| table.freeze(emulator.clock.now())).map(|()| json!({}))
        }
        ("POST", "warm") => {
            let Warming { megabytes } = parse(&request.body)?;
            block_in_place(|| drop(std::hint::black_box(vec![vec![1_u8; 1 << 20]; megabytes.into()])));
            Ok(json!({}))
        }
        ("GET", "digest") => block_in_place(|| digest::digest(emulator, request)),
        ("POST", "drain") => block_in_place(|| digest::drain(emulator, request)),
        ("GET", "arrivals") => block_in_place(|| digest::arrivals(emulator, request)),
        _ => Err(ApiError::not_found(format!("{method} /emulator/{name}"))),
    }
}

/// Runs a statement as no client could: on any table, and leaving no job behind.
async fn tamper(emulator: &Emulator, Tampering { sql }: Tampering) -> ApiResult<Json> {
    let query = json!({"query": sql, "useLegacySql": false});
    let statement = Statement::from_configuration("", ADMINISTRATOR, &query, Purpose::Tamper)?;
    let outcome = sql::execute(emulator, &statement, &OnceLock::new()).await?;
    Ok(json!({"rows": outcome.changed.map_or(0, Changed::total)}))
}
