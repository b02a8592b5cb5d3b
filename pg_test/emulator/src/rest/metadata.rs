//! The `datasets` and `tables` methods.

use serde_json::{Value as Json, json};

use super::Request;
use crate::error::{ApiError, ApiResult, require};
use crate::names::TableId;
use crate::store::Edit;
use crate::{Emulator, schema, sql};

const DEFAULT_PAGE: usize = 50;

/// One page of a listing. An entry has only the given fields, and the token is the last ID of the page.
fn listing(
    kind: &str,
    key: &str,
    shown: &[&str],
    all: impl Iterator<Item = Json>,
    request: &Request,
) -> ApiResult<Json> {
    let after = request.text("pageToken");
    let mut rest = all.filter(|resource| resource["id"].as_str() > after);
    let most = request.number("maxResults")?.filter(|most| *most > 0).unwrap_or(DEFAULT_PAGE);
    let brief =
        |resource: Json| shown.iter().filter_map(|key| Some((*key, resource.get(key)?.clone()))).collect();
    let page: Vec<Json> = rest.by_ref().take(most.min(1000)).map(brief).collect();
    let mut answer = json!({"kind": kind});
    if let Some(last) = page.last() {
        if rest.next().is_some() {
            answer["nextPageToken"] = last["id"].clone();
        }
        answer[key] = page.into();
    }
    Ok(answer)
}

pub fn list_datasets(emulator: &Emulator, project: &str, request: &Request) -> ApiResult<Json> {
    if request.text("filter").is_some() {
        return Err(ApiError::unsupported("filtering datasets"));
    }
    let shown = ["kind", "id", "datasetReference", "location", "labels", "friendlyName"];
    let catalog = emulator.catalog.lock();
    let all = catalog.datasets(project).map(|dataset| dataset.resource.clone());
    listing("bigquery#datasetList", "datasets", &shown, all, request)
}

pub fn insert_dataset(emulator: &Emulator, project: &str, name: &str, request: &Request) -> ApiResult<Json> {
    let owner = &request.body["datasetReference"]["projectId"];
    require(owner.is_null() || owner == project, || "The datasetReference does not match the URL".into())?;
    emulator.catalog.lock().insert_dataset(project, name, &request.body, emulator.clock.now())
}

pub fn edit_dataset(
    emulator: &Emulator,
    project: &str,
    name: &str,
    request: &Request,
    replace: bool,
) -> ApiResult<Json> {
    let edit = Edit { body: &request.body, replace, if_match: request.if_match.as_deref() };
    emulator.catalog.lock().edit_dataset(project, name, &edit, emulator.clock.now())
}

pub fn list_tables(emulator: &Emulator, project: &str, dataset: &str, request: &Request) -> ApiResult<Json> {
    let shown =
        ["kind", "id", "tableReference", "type", "labels", "creationTime", "timePartitioning", "clustering"];
    let tables: Vec<_> =
        emulator.catalog.lock().dataset(project, dataset)?.tables.values().cloned().collect();
    let mut answer =
        listing("bigquery#tableList", "tables", &shown, tables.iter().map(|table| table.to_json()), request)?;
    answer["totalItems"] = json!(tables.len());
    Ok(answer)
}

/// The body, with the schema that a view's query gives it.
async fn with_view_schema(emulator: &Emulator, id: &TableId, body: &Json) -> ApiResult<Json> {
    let mut body = body.clone();
    let view = &body["view"];
    if !view.is_null() {
        if view["useLegacySql"] != false {
            return Err(ApiError::unsupported(
                "legacy SQL, which is the default: set view.useLegacySql to false",
            ));
        }
        let query = view["query"].as_str().ok_or_else(|| ApiError::invalid("A view needs a query"))?;
        let fields = sql::view_schema(emulator, id, query).await?;
        body["schema"] = json!({"fields": schema::to_json(&fields)});
    }
    Ok(body)
}

pub async fn insert_table(emulator: &Emulator, id: &TableId, request: &Request) -> ApiResult<Json> {
    let reference = &request.body["tableReference"];
    let matches = reference["projectId"] == id.project && reference["datasetId"] == id.dataset;
    require(matches, || "The tableReference does not match the URL".into())?;
    emulator.catalog.lock().admit_insert(&id.project, emulator.clock.now())?;
    let body = with_view_schema(emulator, id, &request.body).await?;
    Ok(emulator.catalog.lock().insert_table(id, &body, emulator.clock.now())?.to_json())
}

pub async fn edit_table(
    emulator: &Emulator,
    id: &TableId,
    request: &Request,
    replace: bool,
) -> ApiResult<Json> {
    let definition = emulator.catalog.lock().table(id)?.definition();
    if definition.view.is_some() && !request.body["schema"].is_null() && request.body["view"].is_null() {
        let shape = |fields: &Json| -> ApiResult<Vec<_>> {
            let shape = |field: schema::Field| (field.is(schema::Mode::Nullable), field.name, field.kind);
            Ok(schema::from_json(fields)?.into_iter().map(shape).collect())
        };
        let is_same =
            shape(&request.body["schema"]["fields"])? == shape(&schema::to_json(&definition.fields))?;
        require(is_same, || {
            format!("Provided Schema does not match Table {id}. Only descriptions can be set on a view")
        })?;
    }
    let body = with_view_schema(emulator, id, &request.body).await?;
    let edit = Edit { body: &body, replace, if_match: request.if_match.as_deref() };
    Ok(emulator.catalog.lock().edit_table(id, &edit, emulator.clock.now())?.to_json())
}

pub fn delete_table(emulator: &Emulator, id: &TableId) -> ApiResult<Json> {
    let table = emulator.catalog.lock().delete_table(id)?;
    // Freeing a large table takes a while.
    tokio::task::spawn_blocking(move || drop(table));
    Ok(Json::Null)
}
