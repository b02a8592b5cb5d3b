//! Errors of the REST API, in the shape BigQuery gives them.

use serde_json::{Value as Json, json};

#[derive(Clone, Debug)]
pub struct ApiError {
    pub http: u16,
    pub reason: String,
    pub message: String,
}

pub type ApiResult<T> = Result<T, ApiError>;

impl ApiError {
    pub fn new(http: u16, reason: &str, message: impl Into<String>) -> Self {
        Self { http, reason: reason.to_owned(), message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(400, "invalid", message)
    }

    pub fn invalid_query(message: impl Into<String>) -> Self {
        Self::new(400, "invalidQuery", message)
    }

    pub fn not_found(what: impl std::fmt::Display) -> Self {
        Self::new(404, "notFound", format!("Not found: {what}"))
    }

    pub fn denied(why: impl std::fmt::Display) -> Self {
        Self::new(403, "accessDenied", format!("Access Denied: {why}"))
    }

    pub fn duplicate(what: impl std::fmt::Display) -> Self {
        Self::new(409, "duplicate", format!("Already Exists: {what}"))
    }

    /// Something that BigQuery can do and the emulator cannot. A 400, so that no client retries it.
    pub fn unsupported(what: impl std::fmt::Display) -> Self {
        Self::invalid(format!("The emulator does not support {what}"))
    }

    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Self::new(500, "internalError", cause.to_string())
    }

    /// The form that appears in `errors` and in a job's `errorResult`.
    pub fn entry(&self) -> Json {
        json!({"message": self.message, "domain": "global", "reason": self.reason})
    }

    pub fn body(&self) -> Json {
        let status = match self.http {
            400 => "INVALID_ARGUMENT",
            401 => "UNAUTHENTICATED",
            403 => "PERMISSION_DENIED",
            404 => "NOT_FOUND",
            409 => "ALREADY_EXISTS",
            412 => "FAILED_PRECONDITION",
            429 => "RESOURCE_EXHAUSTED",
            499 => "CANCELLED",
            503 => "UNAVAILABLE",
            _ => "INTERNAL",
        };
        let errors = [self.entry()];
        json!({"error": {"code": self.http, "message": self.message, "errors": errors, "status": status}})
    }
}

pub fn require(holds: bool, message: impl FnOnce() -> String) -> ApiResult<()> {
    if holds { Ok(()) } else { Err(ApiError::invalid(message())) }
}

pub fn parse<'a, T: serde::Deserialize<'a>>(json: &'a Json) -> ApiResult<T> {
    T::deserialize(json).map_err(|error| ApiError::invalid(format!("Invalid JSON payload received: {error}")))
}

/// Google's JSON takes a 64-bit number as a string or as a number.
pub fn integer(json: &Json) -> Option<i64> {
    json.as_i64().or_else(|| json.as_str()?.parse().ok())
}
