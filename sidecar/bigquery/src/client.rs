//! The handle on which the modules of each API define their calls.

use std::sync::Arc;

use crate::multiplex::DefaultCalls;
use crate::transport::Transport;
use crate::{Error, Settings};

/// Clones share their token and their connections.
#[derive(Clone)]
pub struct Client {
    pub(crate) transport: Arc<Transport>,
    pub(crate) default_calls: Arc<DefaultCalls>,
}

impl Client {
    /// Checks the settings and reads the files they name. Waits for no server.
    pub fn new(settings: Settings) -> Result<Client, Error> {
        Ok(Client { transport: Arc::new(Transport::new(settings)?), default_calls: Arc::default() })
    }

    /// Gives a denial the fix for this dataset. Calls do that themselves, but for a job's, which name none.
    pub fn advise(&self, error: Error, project: &str, dataset: &str) -> Error {
        self.transport.advise(error, &["projects", project, "datasets", dataset])
    }
}
