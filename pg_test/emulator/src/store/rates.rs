//! BigQuery's rate limits.

use std::collections::{BTreeMap, HashMap, VecDeque};

use crate::control::{Micros, SECOND};
use crate::error::{ApiError, ApiResult};

/// Sliding windows of admitted calls. They go by name, so re-creating a table resets nothing.
#[derive(Default)]
pub struct Rates {
    calls: HashMap<(&'static str, String), VecDeque<Micros>>,
    /// How often each limit has refused a call.
    pub refusals: BTreeMap<&'static str, u64>,
}

impl Rates {
    pub fn admit(
        &mut self,
        what: &'static str,
        subject: String,
        most: usize,
        seconds: Micros,
        now: Micros,
    ) -> ApiResult<()> {
        let calls = self.calls.entry((what, subject.clone())).or_default();
        while calls.pop_front_if(|at| *at <= now - seconds * SECOND).is_some() {}
        if calls.len() >= most {
            *self.refusals.entry(what).or_default() += 1;
            let message = format!("Exceeded rate limits: too many {what} for {subject}.");
            return Err(ApiError::new(403, "rateLimitExceeded", message));
        }
        calls.push_back(now);
        Ok(())
    }
}
