//! The `routines` methods.

use serde_json::{Value as Json, json};

use super::metadata::listing;
use super::request::Request;
use crate::emulator::Emulator;
use crate::error::{ApiResult, require};
use crate::names::TableId;
use crate::sql;
use crate::store::{Edit, Routine};

pub fn list(emulator: &Emulator, project: &str, dataset: &str, request: &Request) -> ApiResult<Json> {
    let shown = ["etag", "routineReference", "routineType", "language", "creationTime", "lastModifiedTime"];
    let catalog = emulator.catalog.lock();
    let routines = catalog.dataset(project, dataset)?.routines.iter();
    let all = routines.map(|(name, routine)| routine.to_json(&TableId::new(project, dataset, name)));
    listing(json!({}), "routines", "/routineReference/routineId", &shown, all, request)
}

/// `insert`, or `update`, which replaces the whole routine.
pub async fn put(emulator: &Emulator, id: &TableId, request: &Request, replace: bool) -> ApiResult<Json> {
    let reference = json!({"projectId": id.project, "datasetId": id.dataset, "routineId": id.table});
    require(request.body["routineReference"] == reference, || {
        "The routineReference does not match the URL".into()
    })?;
    let routine = Routine::from_json(&request.body, emulator.clock.now())?;
    let fields = sql::view_schema(emulator, &request.member, id, &routine.body, &routine.arguments).await?;
    Routine::check_width(fields.len())?;
    let mut catalog = emulator.catalog.lock();
    if replace {
        let edit = Edit { body: &request.body, replace, if_match: request.if_match.as_deref() };
        edit.check_etag(&catalog.routine(id)?.etag())?;
    }
    Ok(catalog.put_routine(id, routine, replace)?.to_json(id))
}
