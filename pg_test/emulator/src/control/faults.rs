//! Injected faults: which call meets which one, and the holding of hung calls.

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use tokio::sync::watch;
use tonic::{Code, Status};

use crate::error::{ApiError, ApiResult, require};

const CALLS: [&str; 40] = [
    "append",
    "create_stream",
    "get_stream",
    "finalize",
    "batch_commit",
    "flush",
    "token",
    "datasets.insert",
    "datasets.get",
    "datasets.list",
    "datasets.patch",
    "datasets.update",
    "datasets.delete",
    "tables.insert",
    "tables.get",
    "tables.list",
    "tables.patch",
    "tables.update",
    "tables.delete",
    "tables.testIamPermissions",
    "tables.getIamPolicy",
    "tables.setIamPolicy",
    "rowAccessPolicies.list",
    "rowAccessPolicies.insert",
    "rowAccessPolicies.update",
    "rowAccessPolicies.delete",
    "rowAccessPolicies.getIamPolicy",
    "tabledata.list",
    "routines.insert",
    "routines.get",
    "routines.list",
    "routines.update",
    "routines.delete",
    "job",
    "statement",
    "jobs.cancel",
    "jobs.query",
    "jobs.insert",
    "jobs.get",
    "jobs.getQueryResults",
];

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Failure {
    code: Option<String>,
    http: Option<u16>,
    reason: Option<String>,
    message: Option<String>,
}

impl Failure {
    fn code(&self) -> Option<Code> {
        let Some(name) = &self.code else { return Some(Code::Unavailable) };
        (1..=16).map(Code::from).find(|code| format!("{code:?}").eq_ignore_ascii_case(&name.replace('_', "")))
    }

    fn message(&self) -> &str {
        self.message.as_deref().unwrap_or("Injected fault")
    }

    pub fn status(&self) -> Status {
        Status::new(self.code().unwrap_or(Code::Unknown), self.message())
    }

    pub fn job_error(&self) -> ApiError {
        let reason = self.reason.as_deref().unwrap_or("jobBackendError");
        ApiError::new(self.http.unwrap_or(400), reason, self.message())
    }

    pub fn api_error(&self) -> ApiError {
        ApiError::new(
            self.http.unwrap_or(503),
            self.reason.as_deref().unwrap_or("backendError"),
            self.message(),
        )
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Effect {
    Error(Failure),
    InBand(Failure),
    LoseAck(Failure),
    // Braces, because serde lets a unit variant have unknown fields.
    Hang {},
    StoreAndHang {},
    RefuseRows { containing: String, message: Option<String> },
    Delay { ms: u32 },
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    call: String,
    table: Option<String>,
    #[serde(default)]
    skip: u64,
    #[serde(default = "once")]
    times: Option<u64>,
    effect: Effect,
    #[serde(skip_deserializing)]
    matched: u64,
    #[serde(skip_deserializing)]
    fired: u64,
}

fn once() -> Option<u64> {
    Some(1)
}

#[derive(Clone)]
pub struct Fired {
    pub effect: Effect,
    cleared: watch::Receiver<()>,
}

impl Fired {
    pub async fn until_cleared(&mut self) {
        let _ = self.cleared.changed().await;
    }
}

#[derive(Default)]
pub struct Faults {
    list: Mutex<Vec<Fault>>,
    cleared: watch::Sender<()>,
}

impl Faults {
    pub fn add(&self, fault: Fault) -> ApiResult<()> {
        require(CALLS.contains(&fault.call.as_str()), || {
            format!("The call must be one of {}", CALLS.join(", "))
        })?;
        if let Effect::InBand(_) | Effect::RefuseRows { .. } = fault.effect {
            require(fault.call == "append", || "This effect applies to append only".into())?;
        }
        match fault.effect {
            Effect::Delay { .. } => {
                require(fault.call == "job", || "This effect applies to job only".into())?
            }
            Effect::LoseAck(_) => require(fault.call != "job", || "A job has no acknowledgement".into())?,
            _ => {}
        }
        if let Effect::Error(failure) | Effect::InBand(failure) | Effect::LoseAck(failure) = &fault.effect {
            require(failure.code().is_some(), || "The code is not a gRPC error code".into())?;
            require(failure.http.is_none_or(|http| (400..600).contains(&http)), || {
                "http must be 400 to 599".into()
            })?;
        }
        self.list.lock().push(fault);
        Ok(())
    }

    pub fn to_json(&self) -> Json {
        json!(*self.list.lock())
    }

    pub fn clear(&self) {
        let mut list = self.list.lock();
        list.clear();
        self.cleared.send_replace(());
    }

    /// Counts the call against every fault that it matches, and fires the first that is due.
    pub fn fire(&self, call: &str, subject: &str, has_row_with: impl Fn(&str) -> bool) -> Option<Fired> {
        let mut fired = None;
        for fault in self.list.lock().iter_mut() {
            if fault.call != call
                || fault.table.as_ref().is_some_and(|part| !subject.contains(part))
                || matches!(&fault.effect, Effect::RefuseRows { containing, .. } if !has_row_with(containing))
            {
                continue;
            }
            fault.matched += 1;
            if fired.is_none()
                && fault.matched > fault.skip
                && fault.times.is_none_or(|times| fault.fired < times)
            {
                fault.fired += 1;
                // Subscribing under the lock means that no clearing can be missed.
                fired = Some(Fired { effect: fault.effect.clone(), cleared: self.cleared.subscribe() });
            }
        }
        fired
    }

    /// Runs a call that has one request and one answer, under whichever fault is due.
    pub async fn around<T, E>(
        &self,
        call: &str,
        subject: &str,
        fail: fn(&Failure) -> E,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let Some(mut fired) = self.fire(call, subject, |_| false) else { return work.await };
        match &fired.effect {
            Effect::Error(failure) | Effect::InBand(failure) => Err(fail(failure)),
            Effect::LoseAck(failure) => {
                let _ = work.await;
                Err(fail(failure))
            }
            Effect::Hang {} => {
                fired.until_cleared().await;
                work.await
            }
            Effect::StoreAndHang {} => {
                let result = work.await;
                fired.until_cleared().await;
                result
            }
            Effect::RefuseRows { .. } | Effect::Delay { .. } => work.await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_skips_then_fires_then_rests() {
        let faults = Faults::default();
        let fault =
            json!({"call": "append", "table": "orders", "skip": 1, "times": 2, "effect": {"kind": "hang"}});
        faults.add(serde_json::from_value(fault).unwrap()).unwrap();
        let fired = ["orders", "users", "orders_2", "orders", "orders"]
            .map(|table| faults.fire("append", table, |_| false).is_some());
        assert_eq!(fired, [false, false, true, true, false]);
    }
}
