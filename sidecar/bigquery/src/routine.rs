//! The REST calls on table functions.

use http::Method;
use http::header::IF_MATCH;

use crate::rest::{done, if_found};
use crate::{Client, Error, Routine, TableRef};

impl Client {
    pub async fn get_routine(&self, name: &TableRef) -> Result<Option<Routine>, Error> {
        let answer = self.transport.rest(Method::GET, &path(name), |get| get).await;
        if_found(answer).map_err(|error| error.during(format_args!("routines.get {name}")))
    }

    /// Replaces the routine that has the etag in `body`. Without one, creates it.
    pub async fn put_routine(&self, name: &TableRef, body: &Routine) -> Result<(), Error> {
        let (path, json) = (path(name), body.to_json(name));
        let (call, answer) = match &body.etag {
            Some(etag) => (
                "update",
                self.transport.rest(Method::PUT, &path, |put| put.json(&json).header(IF_MATCH, etag)).await,
            ),
            None => ("insert", self.transport.rest(Method::POST, &path[..5], |post| post.json(&json)).await),
        };
        done(answer).map_err(|error| error.during(format_args!("routines.{call} {name}")))
    }

    /// A missing routine is success, so the call can be repeated.
    pub async fn delete_routine(&self, name: &TableRef) -> Result<(), Error> {
        let answer = self.transport.rest(Method::DELETE, &path(name), |delete| delete).await;
        if_found(done(answer)).map(drop).map_err(|error| error.during(format_args!("routines.delete {name}")))
    }
}

fn path(name: &TableRef) -> [&str; 6] {
    ["projects", &name.project, "datasets", &name.dataset, "routines", &name.table]
}
