//! The REST calls on datasets and tables.

use http::Method;
use http::header::IF_MATCH;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::malformed;
use crate::rest::{done, if_found};
use crate::{Client, Dataset, Error, Table, TableRef};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    #[serde(default)]
    tables: Vec<Value>,
    #[serde(default)]
    next_page_token: String,
}

impl Client {
    pub async fn get_dataset(&self, project: &str, dataset: &str) -> Result<Option<Dataset>, Error> {
        let answer =
            self.transport.rest(Method::GET, &["projects", project, "datasets", dataset], |get| get).await;
        if_found(answer).map_err(|error| error.during(format_args!("datasets.get {project}.{dataset}")))
    }

    /// Fails with [`ErrorKind::AlreadyExists`](crate::ErrorKind::AlreadyExists) if the dataset is there.
    pub async fn insert_dataset(
        &self,
        project: &str,
        dataset: &str,
        location: Option<&str>,
    ) -> Result<(), Error> {
        let mut body = json!({ "datasetReference": { "projectId": project, "datasetId": dataset } });
        if let Some(location) = location {
            body["location"] = json!(location);
        }
        let answer = self
            .transport
            .rest(Method::POST, &["projects", project, "datasets"], |post| post.json(&body))
            .await;
        done(answer).map_err(|error| error.during(format_args!("datasets.insert {project}.{dataset}")))
    }

    /// A dataset's tables and views by name, with only their labels, partitioning, clustering and expiry.
    /// A missing dataset has none.
    pub async fn list_tables(&self, project: &str, dataset: &str) -> Result<Vec<(String, Table)>, Error> {
        let (path, mut listed, mut token) =
            (["projects", project, "datasets", dataset, "tables"], Vec::new(), None);
        loop {
            let parameters = [("maxResults", Some("1000".to_owned())), ("pageToken", token)];
            let answer = if_found(
                self.transport.rest::<Listing>(Method::GET, &path, |get| get.query(&parameters)).await,
            );
            let answer =
                answer.map_err(|error| error.during(format_args!("tables.list {project}.{dataset}")));
            let Some(Listing { tables, next_page_token }) = answer? else { return Ok(listed) };
            listed.extend(tables.iter().filter_map(|table| {
                let name = table["tableReference"]["tableId"].as_str()?;
                Some((name.into(), Table::from_json(table).unwrap_or_default()))
            }));
            if next_page_token.is_empty() {
                return Ok(listed);
            }
            token = Some(next_page_token);
        }
    }

    pub async fn get_table(&self, table: &TableRef) -> Result<Option<Table>, Error> {
        let answer = self.transport.rest(Method::GET, &path(table), |get| get).await;
        let answer = answer.and_then(|body| Table::from_json(&Value::Object(body)).map_err(malformed));
        if_found(answer).map_err(|error| error.during(format_args!("tables.get {table}")))
    }

    /// Fails with [`ErrorKind::AlreadyExists`](crate::ErrorKind::AlreadyExists) if the table is there.
    pub async fn insert_table(&self, table: &TableRef, body: &Table) -> Result<(), Error> {
        let mut body = body.to_json();
        body["tableReference"] =
            json!({ "projectId": table.project, "datasetId": table.dataset, "tableId": table.table });
        let [tables @ .., _] = path(table);
        let answer = self.transport.rest(Method::POST, &tables, |post| post.json(&body)).await;
        done(answer).map_err(|error| error.during(format_args!("tables.insert {table}")))
    }

    /// With an etag in `body`, fails with [`ErrorKind::Stale`](crate::ErrorKind::Stale) if the table has changed since.
    pub async fn patch_table(&self, table: &TableRef, body: &Table) -> Result<(), Error> {
        let complete = |patch: reqwest::RequestBuilder| match &body.etag {
            Some(etag) => patch.json(&body.to_json()).header(IF_MATCH, etag),
            None => patch.json(&body.to_json()),
        };
        let answer = self.transport.rest(Method::PATCH, &path(table), complete).await;
        done(answer).map_err(|error| error.during(format_args!("tables.patch {table}")))
    }

    /// A missing table is success, so the call can be repeated.
    pub async fn delete_table(&self, table: &TableRef) -> Result<(), Error> {
        let answer = self.transport.rest(Method::DELETE, &path(table), |delete| delete).await;
        if_found(done(answer)).map(drop).map_err(|error| error.during(format_args!("tables.delete {table}")))
    }
}

pub(crate) fn path(table: &TableRef) -> [&str; 6] {
    ["projects", &table.project, "datasets", &table.dataset, "tables", &table.table]
}
