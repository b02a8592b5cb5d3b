//! Finds the method of the v2 API that a request means, and calls it if the caller may.

use std::sync::Arc;

use serde_json::Value as Json;
use tokio::task::block_in_place;

use super::request::Request;
use super::{data, jobs, metadata, policies, routines};
use crate::control::{Failure, Permissions};
use crate::emulator::Emulator;
use crate::error::{ApiError, ApiResult};
use crate::names::TableId;

struct Call<'a> {
    emulator: &'a Emulator,
    request: &'a Request,
    /// What the permission is needed on.
    resource: String,
    /// What faults are matched against.
    subject: String,
}

impl Call<'_> {
    async fn to(self, method: &'static str, work: impl Future<Output = ApiResult<Json>>) -> ApiResult<Json> {
        let permitted = async {
            if let Some(token) = &self.request.token {
                self.emulator.catalog.lock().admit_request(method, token, self.emulator.clock.now())?;
            }
            for permission in Permissions::of_method(method) {
                self.emulator.permissions.check(&self.request.member, &permission, &self.resource)?;
            }
            work.await
        };
        call(self.emulator, method, &self.subject, permitted).await
    }
}

/// Counts a call, and applies any fault that is set for it.
pub async fn call(
    emulator: &Emulator,
    name: &'static str,
    subject: &str,
    work: impl Future<Output = ApiResult<Json>>,
) -> ApiResult<Json> {
    emulator.stats.lock().count(name);
    emulator.faults.around(name, subject, Failure::api_error, work).await
}

fn on<'a>(emulator: &'a Emulator, request: &'a Request, id: &TableId) -> Call<'a> {
    Call { emulator, request, resource: id.dotted(), subject: id.dotted() }
}

pub async fn route(
    e: &Arc<Emulator>,
    method: &str,
    project: &str,
    path: &[&str],
    r: &Request,
) -> ApiResult<Json> {
    let text = |pointer| r.body.pointer(pointer).and_then(Json::as_str).unwrap_or_default();
    let in_project = |subject: &str| Call {
        emulator: e,
        request: r,
        resource: project.to_owned(),
        subject: subject.to_owned(),
    };
    let in_dataset = |name: &str| Call { resource: format!("{project}.{name}"), ..in_project(name) };
    let replace = method == "PUT";
    match (method, path) {
        ("GET", ["datasets"]) => {
            in_project("").to("datasets.list", async { metadata::list_datasets(e, project, r) }).await
        }
        ("POST", ["datasets"]) => {
            let name = text("/datasetReference/datasetId");
            in_dataset(name)
                .to("datasets.insert", async { metadata::insert_dataset(e, project, name, r) })
                .await
        }
        ("GET", ["datasets", name]) => {
            let work = async { Ok(e.catalog.lock().dataset(project, name)?.resource.clone()) };
            in_dataset(name).to("datasets.get", work).await
        }
        ("PATCH" | "PUT", ["datasets", name]) => {
            let work = async { metadata::edit_dataset(e, project, name, r, replace) };
            in_dataset(name).to(if replace { "datasets.update" } else { "datasets.patch" }, work).await
        }
        ("DELETE", ["datasets", name]) => {
            let work = async {
                e.catalog.lock().delete_dataset(project, name, r.flag("deleteContents")).map(Json::from)
            };
            in_dataset(name).to("datasets.delete", work).await
        }
        ("GET", ["datasets", name, "tables"]) => {
            in_dataset(name).to("tables.list", async { metadata::list_tables(e, project, name, r) }).await
        }
        ("POST", ["datasets", dataset, "tables"]) => {
            let id = TableId::new(project, dataset, text("/tableReference/tableId"));
            on(e, r, &id).to("tables.insert", metadata::insert_table(e, &id, r)).await
        }
        ("POST", ["datasets", dataset, "tables", last]) => {
            let (table, verb) = last.rsplit_once(':').unwrap_or((last, ""));
            iam_call(e, verb, &TableId::new(project, dataset, table), r).await
        }
        (_, ["datasets", dataset, "tables", table, "rowAccessPolicies", rest @ ..]) => {
            policy_call(e, method, &TableId::new(project, dataset, table), rest, r).await
        }
        (_, ["datasets", dataset, "tables", table, rest @ ..]) => {
            table_call(e, method, &TableId::new(project, dataset, table), rest, r).await
        }
        ("GET", ["datasets", name, "routines"]) => {
            in_dataset(name).to("routines.list", async { routines::list(e, project, name, r) }).await
        }
        ("POST", ["datasets", dataset, "routines"]) => {
            let id = TableId::new(project, dataset, text("/routineReference/routineId"));
            on(e, r, &id).to("routines.insert", routines::put(e, &id, r, false)).await
        }
        (_, ["datasets", dataset, "routines", routine]) => {
            routine_call(e, method, &TableId::new(project, dataset, routine), r).await
        }
        ("POST", ["queries"]) => {
            in_project(text("/query")).to("jobs.query", jobs::query(e, project, r)).await
        }
        ("POST", ["jobs"]) => {
            in_project(text("/configuration/query/query"))
                .to("jobs.insert", jobs::insert(e, project, r))
                .await
        }
        ("GET", ["jobs", id]) => in_project(id).to("jobs.get", async { jobs::get(e, project, id, r) }).await,
        ("POST", ["jobs", id, "cancel"]) => {
            in_project(id).to("jobs.cancel", async { jobs::cancel(e, project, id, r) }).await
        }
        ("GET", ["queries", id]) => {
            in_project(id).to("jobs.getQueryResults", jobs::results(e, project, id, r)).await
        }
        _ => Err(ApiError::unsupported(format!("{method} {}", path.join("/")))),
    }
}

async fn table_call(e: &Emulator, method: &str, id: &TableId, rest: &[&str], r: &Request) -> ApiResult<Json> {
    let call = on(e, r, id);
    match (method, rest) {
        ("GET", []) => call.to("tables.get", async { Ok(e.catalog.lock().table(id)?.to_json()) }).await,
        ("PATCH", []) => call.to("tables.patch", metadata::edit_table(e, id, r, false)).await,
        ("PUT", []) => call.to("tables.update", metadata::edit_table(e, id, r, true)).await,
        ("DELETE", []) => call.to("tables.delete", async { metadata::delete_table(e, id) }).await,
        ("GET", ["data"]) => {
            call.to("tabledata.list", async { block_in_place(|| data::list(e, id, r)) }).await
        }
        _ => Err(ApiError::unsupported(format!("{method} {} on a table", rest.join("/")))),
    }
}

async fn iam_call(e: &Emulator, verb: &str, id: &TableId, r: &Request) -> ApiResult<Json> {
    let call = on(e, r, id);
    match verb {
        "testIamPermissions" => {
            call.to("tables.testIamPermissions", async { metadata::test_permissions(e, id, r) }).await
        }
        "getIamPolicy" => call.to("tables.getIamPolicy", async { policies::iam_policy(e, id, None) }).await,
        "setIamPolicy" => {
            call.to("tables.setIamPolicy", async { policies::iam_policy(e, id, Some(&r.body["policy"])) })
                .await
        }
        _ => Err(ApiError::unsupported(format!("POST :{verb} on a table"))),
    }
}

async fn policy_call(
    e: &Emulator,
    method: &str,
    id: &TableId,
    rest: &[&str],
    r: &Request,
) -> ApiResult<Json> {
    let call = on(e, r, id);
    match (method, rest) {
        ("GET", []) => call.to("rowAccessPolicies.list", async { policies::list(e, id, r) }).await,
        ("POST", []) => call.to("rowAccessPolicies.insert", policies::put(e, id, None, r)).await,
        ("PUT", [name]) => call.to("rowAccessPolicies.update", policies::put(e, id, Some(name), r)).await,
        ("DELETE", [name]) => {
            call.to("rowAccessPolicies.delete", async { policies::delete(e, id, name, r) }).await
        }
        ("POST", [last]) if last.ends_with(":getIamPolicy") => {
            let name = last.trim_end_matches(":getIamPolicy");
            call.to("rowAccessPolicies.getIamPolicy", async { policies::grantees(e, id, name) }).await
        }
        _ => Err(ApiError::unsupported(format!("{method} on a row access policy"))),
    }
}

async fn routine_call(e: &Emulator, method: &str, id: &TableId, r: &Request) -> ApiResult<Json> {
    let call = on(e, r, id);
    match method {
        "GET" => call.to("routines.get", async { Ok(e.catalog.lock().routine(id)?.to_json(id)) }).await,
        "PUT" => call.to("routines.update", routines::put(e, id, r, true)).await,
        "DELETE" => {
            call.to("routines.delete", async { e.catalog.lock().delete_routine(id).map(Json::from) }).await
        }
        _ => Err(ApiError::unsupported(format!("{method} on a routine"))),
    }
}
