//! Table functions, and the REST calls on them.

use http::Method;
use http::header::IF_MATCH;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::catalog::{done, if_found};
use crate::{Client, Error, TableRef};

/// A table function in GoogleSQL. A routine has no labels.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Routine {
    pub etag: Option<String>,
    pub description: String,
    /// Names and types. They are not read back.
    #[serde(skip)]
    pub parameters: Vec<(&'static str, &'static str)>,
    pub definition_body: String,
}

impl Routine {
    fn to_json(&self, name: &TableRef) -> Value {
        let argument =
            |&(name, kind): &(&str, &str)| json!({ "name": name, "dataType": { "typeKind": kind } });
        json!({
            "routineReference": { "projectId": name.project, "datasetId": name.dataset, "routineId": name.table },
            "routineType": "TABLE_VALUED_FUNCTION",
            "language": "SQL",
            "arguments": self.parameters.iter().map(argument).collect::<Vec<_>>(),
            "definitionBody": self.definition_body,
            "description": self.description,
        })
    }
}

impl Client {
    pub async fn get_routine(&self, name: &TableRef) -> Result<Option<Routine>, Error> {
        let answer = self.rest(Method::GET, &path(name), |get| get).await;
        if_found(answer).map_err(|error| error.during(format_args!("routines.get {name}")))
    }

    /// Replaces the routine that has the etag in `body`. Without one, creates it.
    pub async fn put_routine(&self, name: &TableRef, body: &Routine) -> Result<(), Error> {
        let (path, json) = (path(name), body.to_json(name));
        let (call, answer) = match &body.etag {
            Some(etag) => {
                ("update", self.rest(Method::PUT, &path, |put| put.json(&json).header(IF_MATCH, etag)).await)
            }
            None => ("insert", self.rest(Method::POST, &path[..5], |post| post.json(&json)).await),
        };
        done(answer).map_err(|error| error.during(format_args!("routines.{call} {name}")))
    }

    /// A missing routine is success, so the call can be repeated.
    pub async fn delete_routine(&self, name: &TableRef) -> Result<(), Error> {
        let answer = self.rest(Method::DELETE, &path(name), |delete| delete).await;
        if_found(done(answer)).map(drop).map_err(|error| error.during(format_args!("routines.delete {name}")))
    }
}

fn path(name: &TableRef) -> [&str; 6] {
    ["projects", &name.project, "datasets", &name.dataset, "routines", &name.table]
}
