//! One token source for all calls, replaced when it stops working.
//!
//! `google-cloud-auth` caches the token and refreshes it from a single task, four minutes early.
//! But that task ends for good at the first refusal, has no timeout, and cannot be told that
//! BigQuery rejected its token. In each case we mark the source as spoiled, and a later call loads
//! a new one, which also picks up a rotated key file.
//!
//! A failure spoils only the source it came from and loading happens under a lock, so any number
//! of failed calls lead to one new source and one token request.

use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use google_cloud_auth::credentials::CacheableResource;
use http::{Extensions, HeaderMap};

use crate::credentials::{self, Identity};
use crate::denial::UNKNOWN_MEMBER;
use crate::error::causes;
use crate::{Error, ErrorKind};

/// However often callers retry, a refusing token endpoint is asked no more often than this.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Tokens {
    file: Option<PathBuf>,
    current: Mutex<Arc<Source>>,
}

struct Source {
    identity: Result<Identity, Error>,
    loaded: Instant,
    /// Set once the source has failed. `None` if it gave a token that BigQuery rejected.
    spoiled: OnceLock<Option<Error>>,
}

/// Remembers which source a call's token came from.
pub(crate) struct Receipt(Arc<Source>);

impl Tokens {
    pub fn new(file: Option<PathBuf>) -> Result<Self, Error> {
        // google-cloud-auth builds a client like this one, and in places panics if that fails.
        reqwest::Client::builder().build().map_err(|error| {
            let message = format!("cannot set up TLS (is ca-certificates installed?): {}", causes(&error));
            Error::new(ErrorKind::Invalid, message)
        })?;
        let source = Source::new(Ok(credentials::load(file.as_deref())?));
        Ok(Self { file, current: Mutex::new(source) })
    }

    /// The authorization header and, if there is a quota project, its header.
    pub async fn headers(&self, timeout: Duration) -> Result<(HeaderMap, Receipt), Error> {
        let source = self.source();
        if let Some(Some(error)) = source.spoiled.get() {
            return Err(error.clone());
        }
        let headers = source.headers(timeout).await.inspect_err(|error| {
            let _ = source.spoiled.set(Some(error.clone()));
        })?;
        Ok((headers, Receipt(source)))
    }

    /// The identity as IAM names it, for commands that grant it something.
    pub fn member(&self) -> String {
        let current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        current
            .identity
            .as_ref()
            .ok()
            .and_then(|identity| identity.member.clone())
            .unwrap_or(UNKNOWN_MEMBER.into())
    }

    fn source(&self) -> Arc<Source> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        if current.spoiled.get().is_some() && current.loaded.elapsed() >= RELOAD_INTERVAL {
            *current = Source::new(credentials::load(self.file.as_deref()));
        }
        Arc::clone(&current)
    }
}

impl Source {
    fn new(identity: Result<Identity, Error>) -> Arc<Self> {
        Arc::new(Self { identity, loaded: Instant::now(), spoiled: OnceLock::new() })
    }

    async fn headers(&self, timeout: Duration) -> Result<HeaderMap, Error> {
        let Identity { credentials, origin, .. } = self.identity.as_ref().map_err(Error::clone)?;
        // The cache panics if its task has died, as that does of a token that a skewed clock makes
        // look expired. The source is then replaced, so no broken state is used again.
        let fetch = AssertUnwindSafe(credentials.headers(Extensions::new())).catch_unwind();
        match tokio::time::timeout(timeout, fetch).await {
            Ok(Ok(Ok(CacheableResource::New { data, .. }))) => Ok(data),
            Ok(Ok(Err(error))) => Err(origin.error(&causes(&error))),
            Ok(_) => Err(origin.error("the token could not be used; check this machine's clock")),
            Err(_) => Err(origin.error(&format!("no answer within {timeout:?}"))),
        }
    }
}

impl Receipt {
    /// Spoils the source if `error` is about its token.
    pub fn report(&self, error: &Error) {
        if error.kind == ErrorKind::Credentials {
            let _ = self.0.spoiled.set(None);
        }
    }
}
