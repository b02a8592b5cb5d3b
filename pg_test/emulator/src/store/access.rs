//! What is set on one table to say who reads it: row access policies, and grants.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use crate::control::is_among;
use crate::error::{ApiError, ApiResult, parse, require};
use crate::names;

const MAX_POLICIES: usize = 400;

#[derive(Clone)]
pub struct RowPolicy {
    pub predicate: String,
    pub grantees: Vec<String>,
}

#[derive(Clone, Default)]
pub struct Access {
    /// By id.
    pub policies: BTreeMap<String, RowPolicy>,
    bindings: Vec<Json>,
    /// How often the bindings have been set.
    revision: u64,
}

impl Access {
    /// The condition on the rows that a member reads. `None` if that is all of them.
    pub fn filter(&self, member: &str) -> Option<String> {
        let own: Vec<_> =
            self.policies.values().filter(|policy| is_among(member, &policy.grantees)).collect();
        let is_true = |policy: &&RowPolicy| policy.predicate.trim().eq_ignore_ascii_case("true");
        if self.policies.is_empty() || own.iter().any(is_true) {
            return None;
        }
        Some(
            own.iter().fold("FALSE".into(), |filter, policy| format!("{filter} OR ({}\n)", policy.predicate)),
        )
    }

    /// What all but a query needs.
    pub fn require_all_rows(&self, member: &str) -> ApiResult<()> {
        let refusal = || ApiError::denied("User does not have full access due to row access policies.");
        self.filter(member).map_or(Ok(()), |_| Err(refusal()))
    }

    pub fn put_policy(&mut self, id: &str, policy: RowPolicy, replace: bool) -> ApiResult<()> {
        require(names::is_identifier(id), || format!("Invalid row access policy ID {id}"))?;
        let is_there = self.policies.contains_key(id);
        if is_there && !replace {
            return Err(ApiError::duplicate(format!("Row access policy {id}")));
        }
        require(is_there || self.policies.len() < MAX_POLICIES, || "Too many row access policies".into())?;
        self.policies.insert(id.to_owned(), policy);
        Ok(())
    }

    pub fn policy(&self, id: &str) -> ApiResult<&RowPolicy> {
        self.policies.get(id).ok_or_else(|| ApiError::not_found(format!("Row access policy {id}")))
    }

    pub fn iam_policy(&self) -> Json {
        let etag = format!("{:x}", self.revision);
        match self.bindings.is_empty() {
            true => json!({"etag": etag}),
            false => json!({"etag": etag, "version": 1, "bindings": self.bindings}),
        }
    }

    pub fn set_iam_policy(&mut self, policy: &Json) -> ApiResult<()> {
        if !policy["etag"].is_null() && policy["etag"] != self.iam_policy()["etag"] {
            return Err(ApiError::new(409, "aborted", "There were concurrent policy changes."));
        }
        let bindings = parse::<Option<Vec<Json>>>(&policy["bindings"])?.unwrap_or_default();
        let is_whole = |binding: &Json| binding["role"].is_string() && binding["members"].is_array();
        require(bindings.iter().all(is_whole), || "A binding needs a role and members".into())?;
        (self.bindings, self.revision) = (bindings, self.revision + 1);
        Ok(())
    }
}
