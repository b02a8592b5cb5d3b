//! One REST request, and the classification of its failure.

use http::StatusCode;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};
use reqwest::{Certificate, RequestBuilder, redirect};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use url::Url;

use crate::error::{causes, malformed};
use crate::settings::{USER_AGENT, is_loopback};
use crate::{Error, ErrorKind};

/// Escapes all but RFC 3986's unreserved characters.
pub(crate) fn escape(text: &str) -> PercentEncode<'_> {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(text, ESCAPED)
}

pub(crate) fn http_client(endpoint: &Url, roots: Option<&[u8]>) -> Result<reqwest::Client, Error> {
    let invalid = |error: reqwest::Error| {
        Error::new(ErrorKind::Invalid, format!("cannot set up the REST client: {}", causes(&error)))
    };
    let mut builder = reqwest::Client::builder().user_agent(USER_AGENT).redirect(redirect::Policy::none());
    if is_loopback(endpoint) {
        // A proxy from the environment would take a plain request, token and all, off the machine.
        builder = builder.no_proxy();
    }
    if let Some(pem) = roots {
        builder = builder.tls_certs_merge(Certificate::from_pem_bundle(pem).map_err(invalid)?);
    }
    builder.build().map_err(invalid)
}

pub(crate) async fn exchange<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, Error> {
    let failed = |error: reqwest::Error| {
        let kind = if error.is_builder() { ErrorKind::Invalid } else { ErrorKind::Transient };
        Error::new(kind, causes(&error))
    };
    let response = request.send().await.map_err(failed)?;
    let status = response.status();
    let body = response.bytes().await;
    if !status.is_success() {
        return Err(refusal(status, &body.unwrap_or_default()));
    }
    let body = body.map_err(failed)?;
    serde_json::from_slice(if body.is_empty() { b"null" } else { &body }).map_err(|error| {
        // serde's own text quotes the value, which may be a query's cell.
        let (line, column) = (error.line(), error.column());
        malformed(format!("unexpected content at line {line}, column {column}"))
    })
}

pub(crate) fn done(answer: Result<IgnoredAny, Error>) -> Result<(), Error> {
    answer.map(drop)
}

pub(crate) fn if_found<T>(answer: Result<T, Error>) -> Result<Option<T>, Error> {
    match answer {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) const RATE_LIMIT: &str = "rateLimitExceeded";

/// The reason outranks the status: a rate limit is a 403, and a job's internal error a 400.
fn refusal(status: StatusCode, body: &[u8]) -> Error {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let error = &body["error"];
    let reasons =
        || error["errors"].as_array().into_iter().flatten().filter_map(|entry| entry["reason"].as_str());
    let kind = match status {
        // These two come with general reasons, such as `invalid`.
        StatusCode::UNAUTHORIZED => ErrorKind::Credentials,
        StatusCode::PRECONDITION_FAILED => ErrorKind::Stale,
        _ => reasons().find_map(kind_of_reason).unwrap_or_else(|| kind_of_status(status)),
    };
    let mut message = format!("HTTP {}", status.as_u16());
    if let Some(reason) = reasons().next().or(status.canonical_reason()) {
        message.push_str(&format!(" {reason}"));
    }
    if let Some(text) = error["message"].as_str() {
        message.push_str(&format!(": {text}"));
    }
    Error { is_rate_limit: reasons().any(|reason| reason == RATE_LIMIT), ..Error::new(kind, message) }
}

pub(crate) fn kind_of_reason(reason: &str) -> Option<ErrorKind> {
    Some(match reason {
        "backendError" | "internalError" | RATE_LIMIT | "tableUnavailable" => ErrorKind::Transient,
        "jobBackendError" | "jobInternalError" | "jobRateLimitExceeded" => ErrorKind::Transient,
        "quotaExceeded" => ErrorKind::Quota,
        "accessDenied" | "billingNotEnabled" | "blocked" => ErrorKind::Denied,
        "invalid" | "invalidQuery" | "resourcesExceeded" | "responseTooLarge" | "notImplemented" => {
            ErrorKind::Invalid
        }
        // The job has run out of time, or was cancelled.
        "stopped" | "timeout" => ErrorKind::Invalid,
        "notFound" => ErrorKind::NotFound,
        "duplicate" => ErrorKind::AlreadyExists,
        _ => return None,
    })
}

fn kind_of_status(status: StatusCode) -> ErrorKind {
    match status.as_u16() {
        403 => ErrorKind::Denied,
        404 => ErrorKind::NotFound,
        409 => ErrorKind::AlreadyExists,
        408 | 429 | 499.. => ErrorKind::Transient,
        _ => ErrorKind::Invalid,
    }
}
