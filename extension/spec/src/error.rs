//! Why a call is refused.

use serde::Serialize;

/// In the parts of a Postgres error.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Error {
    pub sqlstate: &'static str,
    /// `None` if it is enough to say which table cannot be replicated.
    pub message: Option<String>,
    pub detail: String,
    pub hint: String,
}

impl Error {
    pub const DUPLICATE_OBJECT: &str = "42710";
    pub const INVALID_PARAMETER: &str = "22023";
    pub const NOT_IN_PREREQUISITE_STATE: &str = "55000";
    pub const UNDEFINED_COLUMN: &str = "42703";

    pub fn new(sqlstate: &'static str, detail: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { sqlstate, message: None, detail: detail.into(), hint: hint.into() }
    }

    /// `what` is the option, with its value if that helps.
    pub fn invalid(what: &str, detail: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(Self::INVALID_PARAMETER, detail, hint).saying(format!("invalid {what}"))
    }

    pub fn saying(self, message: impl Into<String>) -> Self {
        Self { message: Some(message.into()), ..self }
    }

    /// Gives it a message, unless it has one.
    pub fn about(self, table: &str) -> Self {
        let message = self.message.clone().unwrap_or_else(|| format!("cannot replicate table \"{table}\""));
        self.saying(message)
    }
}
