//! The `datasets` and `tables` methods.

use serde_json::{Value as Json, json};

use super::request::Request;
use crate::control::Permissions;
use crate::emulator::Emulator;
use crate::error::{ApiError, ApiResult, parse, require};
use crate::names::TableId;
use crate::schema::Field;
use crate::store::Edit;
use crate::{schema, sql};

const DEFAULT_PAGE: usize = 50;

/// Adds one page of a listing. An entry has only the fields `shown`, and the token is the last ID of the page.
pub fn listing(
    mut answer: Json,
    key: &str,
    id_pointer: &str,
    shown: &[&str],
    all: impl Iterator<Item = Json>,
    request: &Request,
) -> ApiResult<Json> {
    let after = request.text("pageToken");
    let mut rest = all.filter(|resource| resource.pointer(id_pointer).and_then(Json::as_str) > after);
    let most = request.number("maxResults")?.filter(|most| *most > 0).unwrap_or(DEFAULT_PAGE);
    let brief =
        |resource: Json| shown.iter().filter_map(|key| Some((*key, resource.get(key)?.clone()))).collect();
    let page: Vec<Json> = rest.by_ref().take(most.min(1000)).map(brief).collect();
    if let Some(last) = page.last() {
        if rest.next().is_some() {
            answer["nextPageToken"] = json!(last.pointer(id_pointer));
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
    listing(json!({"kind": "bigquery#datasetList"}), "datasets", "/id", &shown, all, request)
}

pub fn insert_dataset(emulator: &Emulator, project: &str, name: &str, request: &Request) -> ApiResult<Json> {
    let owner = &request.body["datasetReference"]["projectId"];
    require(owner.is_null() || owner == project, || "The datasetReference does not match the URL".into())?;
    let made = emulator.catalog.lock().insert_dataset(project, name, &request.body, emulator.clock.now())?;
    emulator.permissions.note_creator(&request.member, name).map(|()| made)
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
    let shown = [
        "kind",
        "id",
        "tableReference",
        "type",
        "labels",
        "creationTime",
        "expirationTime",
        "timePartitioning",
        "clustering",
    ];
    let tables: Vec<_> =
        emulator.catalog.lock().dataset(project, dataset)?.tables.values().cloned().collect();
    let answer = json!({"kind": "bigquery#tableList", "totalItems": tables.len()});
    listing(answer, "tables", "/id", &shown, tables.iter().map(|table| table.to_json()), request)
}

/// Those of the permissions that the caller has. On a missing table it has none, and that is no error.
pub fn test_permissions(emulator: &Emulator, id: &TableId, request: &Request) -> ApiResult<Json> {
    let mut held: Vec<&str> = parse(&request.body["permissions"])?;
    for permission in &held {
        Permissions::check_name(permission)?;
        require(permission.starts_with("bigquery.tables."), || {
            format!("Permission {permission} is not valid for this resource.")
        })?;
    }
    let exists = emulator.catalog.lock().table(id).is_ok();
    held.retain(|permission| {
        exists && emulator.permissions.check(&request.member, permission, &id.dotted()).is_ok()
    });
    Ok(if held.is_empty() { json!({}) } else { json!({"permissions": held}) })
}

/// The body, with the schema that a view's query gives it.
async fn with_view_schema(
    emulator: &Emulator,
    id: &TableId,
    request: &Request,
    old: &[Field],
) -> ApiResult<Json> {
    let mut body = request.body.clone();
    let view = &body["view"];
    if !view.is_null() {
        if view["useLegacySql"] != false {
            return Err(ApiError::unsupported(
                "legacy SQL, which is the default: set view.useLegacySql to false",
            ));
        }
        let query = view["query"].as_str().ok_or_else(|| ApiError::invalid("A view needs a query"))?;
        let mut fields = sql::view_schema(emulator, &request.member, id, query, &[]).await?;
        for field in fields.iter_mut().filter(|_| emulator.settings().view_keeps_descriptions) {
            field.description = schema::position(old, &field.name).and_then(|at| old[at].description.clone());
        }
        body["schema"] = json!({"fields": schema::to_json(&fields)});
    }
    Ok(body)
}

/// Setting, changing or removing a policy tag takes more than changing the table does.
fn permit_tags(emulator: &Emulator, id: &TableId, request: &Request, old: &[Field]) -> ApiResult<()> {
    let differs = |field: &Field| {
        let before = schema::position(old, &field.name).map_or(&[][..], |at| old[at].tags());
        field.policy_tags.as_ref().is_some_and(|tags| tags != before)
    };
    if schema::from_json(&request.body["schema"]["fields"])?.iter().any(differs) {
        emulator.permissions.check(&request.member, "bigquery.tables.setCategory", &id.dotted())?;
        emulator.permissions.check(&request.member, "datacatalog.taxonomies.get", &id.project)?;
    }
    Ok(())
}

pub async fn insert_table(emulator: &Emulator, id: &TableId, request: &Request) -> ApiResult<Json> {
    let reference = &request.body["tableReference"];
    let matches = reference["projectId"] == id.project && reference["datasetId"] == id.dataset;
    require(matches, || "The tableReference does not match the URL".into())?;
    emulator.catalog.lock().admit_insert(&id.project, emulator.clock.now())?;
    permit_tags(emulator, id, request, &[])?;
    let body = with_view_schema(emulator, id, request, &[]).await?;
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
            let shape = |field: Field| (field.is(schema::Mode::Nullable), field.name, field.kind);
            Ok(schema::from_json(fields)?.into_iter().map(shape).collect())
        };
        let is_same =
            shape(&request.body["schema"]["fields"])? == shape(&schema::to_json(&definition.fields))?;
        require(is_same, || {
            format!("Provided Schema does not match Table {id}. Only descriptions can be set on a view")
        })?;
    }
    permit_tags(emulator, id, request, &definition.fields)?;
    if !request.body["view"].is_null() && emulator.catalog.lock().is_authorized(id) {
        let dataset = format!("{}.{}", id.project, id.dataset);
        emulator.permissions.check(&request.member, "bigquery.datasets.update", &dataset)?;
    }
    let body = with_view_schema(emulator, id, request, &definition.fields).await?;
    let edit = Edit { body: &body, replace, if_match: request.if_match.as_deref() };
    Ok(emulator.catalog.lock().edit_table(id, &edit, emulator.clock.now())?.to_json())
}

pub fn delete_table(emulator: &Emulator, id: &TableId) -> ApiResult<Json> {
    let table = emulator.catalog.lock().delete_table(id)?;
    // Freeing a large table takes a while.
    tokio::task::spawn_blocking(move || drop(table));
    Ok(Json::Null)
}
