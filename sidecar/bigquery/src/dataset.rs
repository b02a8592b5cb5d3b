//! Looks up a dataset, which a shared append call must also do to learn its location.

use std::sync::Arc;

use http::Method;
use serde::Deserialize;

use crate::Error;
use crate::rest::if_found;
use crate::transport::Transport;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Dataset {
    pub location: String,
}

impl Dataset {
    pub(crate) async fn get(
        transport: &Arc<Transport>,
        project: &str,
        dataset: &str,
    ) -> Result<Option<Self>, Error> {
        let answer =
            transport.rest(Method::GET, &["projects", project, "datasets", dataset], |get| get).await;
        if_found(answer).map_err(|error| error.during(format_args!("datasets.get {project}.{dataset}")))
    }
}
