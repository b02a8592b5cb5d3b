//! The parts of an HTTP request that the methods read.

use std::collections::HashMap;

use serde_json::Value as Json;

use crate::error::{ApiError, ApiResult};

pub struct Request {
    pub query: HashMap<String, String>,
    /// Always an object; empty where no body was sent.
    pub body: Json,
    pub if_match: Option<String>,
    /// Rate limits count by it.
    pub token: Option<String>,
    /// Who is calling, as IAM names them.
    pub member: String,
}

impl Request {
    pub fn text(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str).filter(|text| !text.is_empty())
    }

    pub fn flag(&self, name: &str) -> bool {
        self.text(name).is_some_and(|text| text.eq_ignore_ascii_case("true"))
    }

    pub fn number(&self, name: &str) -> ApiResult<Option<usize>> {
        let number = self.text(name).map(str::parse).transpose();
        number.map_err(|_| ApiError::invalid(format!("Invalid value for {name}")))
    }
}
