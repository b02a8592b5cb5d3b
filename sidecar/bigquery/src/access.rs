//! The REST calls on a table's row access policies and grants, and what those leave to this identity.

use std::time::Duration;

use http::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::catalog::path;
use crate::rest::{done, if_found};
use crate::{Client, Error, ErrorKind, Grants, RowPolicy, TableRef, denial};

const POLICIES: &str = "rowAccessPolicies";
/// For a query that reads no column.
const PROBE_LIMIT: Duration = Duration::from_secs(600);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    #[serde(default)]
    row_access_policies: Vec<Listed>,
    #[serde(default)]
    next_page_token: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    row_access_policy_reference: Reference,
    filter_predicate: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reference {
    policy_id: String,
}

impl Client {
    async fn iam_policy(&self, resource: &[&str]) -> Result<Grants, Error> {
        self.transport
            .rest_with_suffix(Method::POST, resource, ":getIamPolicy", |post| post.json(&json!({})))
            .await
    }

    pub async fn get_grants(&self, table: &TableRef) -> Result<Grants, Error> {
        self.iam_policy(&path(table))
            .await
            .map_err(|error| error.during(format_args!("tables.getIamPolicy {table}")))
    }

    /// Replaces those that have the etag in `grants`.
    pub async fn set_grants(&self, table: &TableRef, grants: &Grants) -> Result<(), Error> {
        let (path, body) = (path(table), json!({ "policy": grants }));
        let answer =
            self.transport.rest_with_suffix(Method::POST, &path, ":setIamPolicy", |post| post.json(&body));
        done(answer.await).map_err(|error| error.during(format_args!("tables.setIamPolicy {table}")))
    }

    /// `roles/bigquery.dataEditor` may not list policies. A query can still tell it that there are none.
    pub async fn row_policies(&self, table: &TableRef) -> Result<Vec<RowPolicy>, Error> {
        match self.list_row_policies(table).await {
            Err(error) if error.kind == ErrorKind::Denied => match self.has_row_policies(table).await {
                Ok(false) => Ok(Vec::new()),
                Ok(true) => Err(error.during(format_args!("{table} has row access policies"))),
                Err(error) => {
                    Err(error.during(format_args!("cannot tell whether {table} has row access policies")))
                }
            },
            listed => listed.map_err(|error| error.during(format_args!("rowAccessPolicies.list {table}"))),
        }
    }

    /// It takes a job, which is free.
    pub async fn has_row_policies(&self, table: &TableRef) -> Result<bool, Error> {
        self.meets_row_policies(table, &format!("SELECT 1 FROM {} LIMIT 1", table.quoted()), PROBE_LIMIT)
            .await
    }

    pub async fn list_row_policies(&self, table: &TableRef) -> Result<Vec<RowPolicy>, Error> {
        let (all, mut policies, mut token) = ([&path(table)[..], &[POLICIES]].concat(), Vec::new(), None);
        loop {
            let page: Listing =
                self.transport.rest(Method::GET, &all, |get| get.query(&[("pageToken", token)])).await?;
            for Listed { row_access_policy_reference: Reference { policy_id: id }, filter_predicate } in
                page.row_access_policies
            {
                let Grants { bindings, .. } = self.iam_policy(&[&all[..], &[&id]].concat()).await?;
                let members = bindings.iter().filter_map(|binding| binding["members"].as_array()).flatten();
                let grantees = members.filter_map(|member| Some(member.as_str()?.into())).collect();
                policies.push(RowPolicy { id, predicate: filter_predicate, grantees });
            }
            if page.next_page_token.is_empty() {
                return Ok(policies);
            }
            token = Some(page.next_page_token);
        }
    }

    /// Creates the policy, or replaces the one that has its id.
    pub async fn put_row_policy(&self, table: &TableRef, policy: &RowPolicy) -> Result<(), Error> {
        let body = json!({
            "rowAccessPolicyReference": {
                "projectId": table.project, "datasetId": table.dataset, "tableId": table.table, "policyId": policy.id,
            },
            "filterPredicate": policy.predicate,
            "grantees": policy.grantees,
        });
        let one = [&path(table)[..], &[POLICIES, &policy.id]].concat();
        let answer = match self.transport.rest(Method::POST, &one[..7], |post| post.json(&body)).await {
            Err(error) if error.kind == ErrorKind::AlreadyExists => {
                self.transport.rest(Method::PUT, &one, |put| put.json(&body)).await
            }
            answer => answer,
        };
        done(answer)
            .map_err(|error| error.during(format_args!("the row access policy {} of {table}", policy.id)))
    }

    /// BigQuery refuses this for a table's last policy. A missing one is success.
    pub async fn delete_row_policy(&self, table: &TableRef, id: &str) -> Result<(), Error> {
        let one = [&path(table)[..], &[POLICIES, id]].concat();
        let answer = if_found(done(self.transport.rest(Method::DELETE, &one, |delete| delete).await));
        answer
            .map(drop)
            .map_err(|error| error.during(format_args!("rowAccessPolicies.delete {id} of {table}")))
    }

    /// Fails unless this identity sees every row of the table, and these columns unmasked. No column means all.
    ///
    /// A query is filtered and masked without an error. `tabledata.list` is refused instead, and is free.
    pub async fn require_whole(&self, table: &TableRef, columns: &[&str]) -> Result<(), Error> {
        let error = match self.read_a_row(table, columns).await {
            Err(error) if error.kind == ErrorKind::Denied => error,
            answer => return answer.map_err(|error| error.during(format_args!("tabledata.list {table}"))),
        };
        let fields = self.get_table(table).await?.map(|found| found.fields).unwrap_or_default();
        let open = fields.iter().find(|field| !field.is_protected()).map(|field| field.name.as_str());
        let protected = fields.iter().filter(|field| field.is_protected());
        let protected: Vec<_> =
            protected.filter(|field| columns.is_empty() || columns.contains(&&*field.name)).collect();
        let member = self.transport.tokens.member();
        let (what, fix) = if !self.lacking(table, &["bigquery.tables.getData"]).await?.is_empty() {
            return Err(error.during(format_args!("tabledata.list {table}")));
        } else if protected.is_empty()
            || self.read_a_row(table, open.as_slice()).await.is_err() && open.is_some()
        {
            ("row access policies hide rows", denial::all_rows(table, &member))
        } else {
            ("policy tags hide or mask columns", denial::columns(&protected, &member))
        };
        let message = format!("{what} of {table} from the sidecar's identity");
        Err(Error { fix: Some(fix), ..Error::new(ErrorKind::Denied, message) })
    }

    async fn read_a_row(&self, table: &TableRef, columns: &[&str]) -> Result<(), Error> {
        let selected = Some(columns.join(",")).filter(|_| !columns.is_empty());
        let parameters = [("maxResults", Some("1".into())), ("selectedFields", selected)];
        let data = [&path(table)[..], &["data"]].concat();
        self.transport.rest::<IgnoredAny>(Method::GET, &data, |get| get.query(&parameters)).await.map(drop)
    }
}
