//! What all calls share: one identity, one REST client and the gRPC connections.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout_at};

use crate::multiplex::DefaultCalls;
use crate::pool::Pool;
use crate::rest_limits::RestLimits;
use crate::settings::{parse_endpoint, read_roots};
use crate::tokens::Tokens;
use crate::{Error, ErrorKind, Settings, pool, rest};

pub(crate) const USER_AGENT: &str = concat!("bq_cdc/", env!("CARGO_PKG_VERSION"));

const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// Appends are spread out because one connection is served by one task, and so by one core.
const APPEND_CONNECTIONS: usize = 4;

/// Clones share their token and their connections.
#[derive(Clone)]
pub struct Client {
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub runtime: Handle,
    pub timeout: Duration,
    pub tokens: Tokens,
    pub http: reqwest::Client,
    pub rest_root: String,
    pub limits: RestLimits,
    /// Apart from `appends`, so that a short call never queues behind megabytes of rows.
    pub unary: Pool,
    pub appends: Pool,
    pub default_calls: DefaultCalls,
    pub gzip: bool,
}

impl Client {
    /// Checks the settings and reads the files they name. Waits for no server.
    pub fn new(settings: Settings) -> Result<Client, Error> {
        let invalid = |problem| Error::new(ErrorKind::Invalid, problem);
        let runtime = Handle::try_current().map_err(|_| invalid("the client needs a tokio runtime"))?;
        if settings.timeout.is_zero() || settings.timeout > MAX_TIMEOUT {
            return Err(invalid("the timeout must be more than zero and at most a day"));
        }
        let rest_url = parse_endpoint("REST endpoint", &settings.rest_endpoint)?;
        let write_url = parse_endpoint("write endpoint", &settings.write_endpoint)?;
        if write_url.path() != "/" {
            return Err(invalid("the write endpoint must have no path"));
        }
        let roots = settings.ca_file.as_deref().map(read_roots).transpose()?;

        // reqwest and google-cloud-auth take the process's provider. An error means it has one.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster")]
        let _ = rustls::crypto::ring::default_provider().install_default();

        let endpoint = pool::endpoint(&write_url, roots.as_deref(), settings.timeout)?;
        let shared = Shared {
            limits: RestLimits::new(),
            runtime,
            timeout: settings.timeout,
            tokens: Tokens::new(settings.credentials_file)?,
            http: rest::http_client(&rest_url, roots.as_deref())?,
            rest_root: format!("{}/bigquery/v2", rest_url.as_str().trim_end_matches('/')),
            unary: Pool::new(endpoint.clone(), 1),
            appends: Pool::new(endpoint, APPEND_CONNECTIONS),
            default_calls: DefaultCalls::default(),
            gzip: settings.gzip,
        };
        Ok(Client { shared: Arc::new(shared) })
    }

    /// Runs `call` with the identity's headers. Token and call together get one timeout.
    pub(crate) async fn authorized<T, F>(&self, call: impl FnOnce(HeaderMap) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let Shared { tokens, timeout, .. } = &*self.shared;
        let deadline = Instant::now() + *timeout;
        let (headers, receipt) = tokens.headers(*timeout).await?;
        match timeout_at(deadline, call(headers)).await {
            Ok(result) => result.inspect_err(|error| receipt.report(error)),
            Err(_) => Err(Error::new(ErrorKind::Transient, format!("no answer within {timeout:?}"))),
        }
    }
}
