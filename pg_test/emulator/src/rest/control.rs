//! The control API under `/emulator`.

use md5::{Digest, Md5};
use prost::Message;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::Request;
use super::data::select_columns;
use crate::error::{ApiError, ApiResult, parse, require};
use crate::names::TableId;
use crate::value::{Cell, render};
use crate::{Emulator, wire};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Advance {
    advance_s: f64,
}

pub fn route(emulator: &Emulator, method: &str, name: &str, request: &Request) -> ApiResult<Json> {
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
            let mut stats = json!(*emulator.stats.lock());
            stats["jobs"] = emulator.jobs.log();
            Ok(stats)
        }
        ("GET", "digest") => tokio::task::block_in_place(|| digest(emulator, request)),
        _ => Err(ApiError::not_found(format!("{method} /emulator/{name}"))),
    }
}

/// A checksum that ignores row order, and that Postgres can compute over the source table.
fn digest(emulator: &Emulator, request: &Request) -> ApiResult<Json> {
    let known = |key: &String| key == "table" || key == "columns";
    require(request.query.keys().all(known), || "The parameters are table and columns".into())?;
    let [table, dataset, project] =
        request.text("table").unwrap_or_default().rsplitn(3, '.').collect::<Vec<_>>()[..]
    else {
        return Err(ApiError::invalid("The table must be given as PROJECT.DATASET.TABLE"));
    };
    let table = emulator.catalog.lock().table(&TableId::new(project, dataset, table))?;
    let definition = table.definition();
    require(definition.view.is_none(), || "A view has no digest; name the table behind it".into())?;
    let columns = select_columns(&definition.fields, request.text("columns"))?;

    let rows = table.read()?;
    let (mut sum, mut cells) = (0_i128, Vec::new());
    for row in rows.iter() {
        cells.clear();
        cells.extend(wire::items(row));
        let mut hash = Md5::new();
        for (index, column) in columns.iter().enumerate() {
            if index > 0 {
                hash.update("|");
            }
            let cell =
                Cell::decode(cells.get(*column).copied().unwrap_or_default()).map_err(ApiError::internal)?;
            match render::cell(&definition.fields[*column], cell.value.as_ref(), true)? {
                Json::Null => hash.update("\\N"),
                Json::String(text) => hash.update(text),
                nested => hash.update(nested.to_string()),
            }
        }
        sum += i128::from_be_bytes(hash.finalize().into()) >> 64;
    }
    Ok(json!({"rows": rows.count(), "sum": sum.to_string()}))
}
