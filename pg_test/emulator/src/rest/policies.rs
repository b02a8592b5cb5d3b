//! The `rowAccessPolicies` methods, and a table's IAM policy.

use serde_json::{Value as Json, json};

use super::request::Request;
use crate::emulator::Emulator;
use crate::error::{ApiResult, parse, require};
use crate::names::TableId;
use crate::sql;
use crate::store::RowPolicy;

const DEFAULT_PAGE: usize = 50;

fn reference(table: &TableId, id: &str) -> Json {
    json!({"projectId": table.project, "datasetId": table.dataset, "tableId": table.table, "policyId": id})
}

/// The grantees are input only.
fn resource(table: &TableId, id: &str, policy: &RowPolicy) -> Json {
    json!({"rowAccessPolicyReference": reference(table, id), "filterPredicate": policy.predicate})
}

pub fn list(emulator: &Emulator, id: &TableId, request: &Request) -> ApiResult<Json> {
    let table = emulator.catalog.lock().table(id)?;
    let access = table.access.lock();
    let mut rest = access.policies.iter().filter(|(name, _)| Some(name.as_str()) > request.text("pageToken"));
    let page: Vec<_> = rest.by_ref().take(request.number("pageSize")?.unwrap_or(DEFAULT_PAGE)).collect();
    let Some((last, _)) = page.last() else { return Ok(json!({})) };
    let policies: Json = page.iter().map(|(name, policy)| resource(id, name, policy)).collect();
    let mut answer = json!({"rowAccessPolicies": policies});
    if rest.next().is_some() {
        answer["nextPageToken"] = json!(last);
    }
    Ok(answer)
}

/// `insert`, or the `update` of the policy with this name.
pub async fn put(
    emulator: &Emulator,
    id: &TableId,
    name: Option<&str>,
    request: &Request,
) -> ApiResult<Json> {
    let given = &request.body["rowAccessPolicyReference"];
    let policy_id = name.or(given["policyId"].as_str()).unwrap_or_default();
    require(*given == reference(id, policy_id), || "The reference does not match the URL".into())?;
    let policy = RowPolicy {
        predicate: parse(&request.body["filterPredicate"])?,
        grantees: parse::<Option<_>>(&request.body["grantees"])?.unwrap_or_default(),
    };
    let table = emulator.catalog.lock().table(id)?;
    require(table.definition().view.is_none(), || "A view cannot have row access policies".into())?;
    let query = format!("SELECT 1 AS one FROM `{}` WHERE ({}\n)", id.dotted(), policy.predicate);
    sql::view_schema(emulator, &request.member, id, &query, &[]).await?;
    let (answer, mut access) = (resource(id, policy_id, &policy), table.access.lock());
    name.map_or(Ok(()), |name| access.policy(name).map(drop))?;
    access.put_policy(policy_id, policy, name.is_some()).map(|()| answer)
}

pub fn delete(emulator: &Emulator, id: &TableId, name: &str, request: &Request) -> ApiResult<Json> {
    let table = emulator.catalog.lock().table(id)?;
    let mut access = table.access.lock();
    access.policy(name)?;
    require(access.policies.len() > 1 || request.flag("force"), || {
        "Deleting the last row access policy would open the table to all its readers.".into()
    })?;
    access.policies.remove(name);
    Ok(json!({}))
}

pub fn grantees(emulator: &Emulator, id: &TableId, name: &str) -> ApiResult<Json> {
    let table = emulator.catalog.lock().table(id)?;
    let members = table.access.lock().policy(name)?.grantees.clone();
    Ok(match members.is_empty() {
        true => json!({}),
        false => {
            json!({"version": 1, "bindings": [{"role": "roles/bigquery.filteredDataViewer", "members": members}]})
        }
    })
}

/// Sets the table's IAM policy if one is given, and returns it.
pub fn iam_policy(emulator: &Emulator, id: &TableId, new: Option<&Json>) -> ApiResult<Json> {
    let table = emulator.catalog.lock().table(id)?;
    let mut access = table.access.lock();
    new.map_or(Ok(()), |policy| access.set_iam_policy(policy))?;
    Ok(access.iam_policy())
}
