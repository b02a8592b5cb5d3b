//! Calls that only ask what this identity could do. None changes anything or costs anything.

use http::Method;
use prost::Message;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::catalog::path;
use crate::grpc::Rpc;
use crate::proto::WriteStream;
use crate::{Client, Error, TableRef};

const GET_STREAM: Rpc =
    Rpc { path: "/google.cloud.bigquery.storage.v1.BigQueryWrite/GetWriteStream", routed_by: "name" };

#[derive(Message)]
struct GetWriteStreamRequest {
    #[prost(string, tag = "1")]
    name: String,
}

impl Client {
    /// Whether the credentials yield a token.
    pub async fn probe_token(&self) -> Result<(), Error> {
        self.transport.authorized(async |_| Ok(())).await
    }

    /// Has BigQuery check a statement, and the right to run it in the dataset of this table, without running it.
    pub async fn probe_statement(
        &self,
        TableRef { project, dataset, .. }: &TableRef,
        sql: &str,
    ) -> Result<(), Error> {
        let body = json!({ "query": sql, "useLegacySql": false, "dryRun": true });
        let answer: Result<IgnoredAny, _> = self
            .transport
            .rest(Method::POST, &["projects", project, "queries"], |post| post.json(&body))
            .await;
        let answer = answer.map_err(|error| self.advise(error, project, dataset));
        answer.map(drop).map_err(|error| error.during(format_args!("a dry run in project {project}")))
    }

    /// Which of `wanted` the identity lacks on a table of the dataset; `None` if it has no table.
    /// BigQuery answers this for tables only.
    pub async fn probe_permissions(
        &self,
        project: &str,
        dataset: &str,
        wanted: &[&'static str],
    ) -> Result<Option<Vec<&'static str>>, Error> {
        let tables = ["projects", project, "datasets", dataset, "tables"];
        let listed: Value = self
            .transport
            .rest(Method::GET, &tables, |get| get.query(&[("maxResults", "1")]))
            .await
            .map_err(|error| error.during(format_args!("tables.list {project}.{dataset}")))?;
        let Some(table) = listed["tables"][0]["tableReference"]["tableId"].as_str() else { return Ok(None) };
        let table = TableRef { project: project.into(), dataset: dataset.into(), table: table.into() };
        self.lacking(&table, wanted).await.map(Some)
    }

    pub(crate) async fn lacking(
        &self,
        table: &TableRef,
        wanted: &[&'static str],
    ) -> Result<Vec<&'static str>, Error> {
        let (path, body) = (path(table), json!({ "permissions": wanted }));
        let answer: Value = self
            .transport
            .rest_with_suffix(Method::POST, &path, ":testIamPermissions", |post| post.json(&body))
            .await
            .map_err(|error| error.during(format_args!("tables.testIamPermissions {table}")))?;
        let held = answer["permissions"].as_array().map_or(&[][..], Vec::as_slice);
        Ok(wanted.iter().copied().filter(|&name| !held.iter().any(|held| held == name)).collect())
    }

    /// Asks the Storage Write API about the table's default stream.
    pub async fn probe_write_api(&self, table: &TableRef) -> Result<(), Error> {
        let name = table.default_stream();
        let answer: Result<WriteStream, _> =
            self.transport.unary(&GET_STREAM, &name, GetWriteStreamRequest { name: name.clone() }).await;
        answer.map(drop).map_err(|error| error.during("GetWriteStream"))
    }
}
