//! Why a table cannot be read.

use bq_cdc_protocol::message::Problem;
use bq_cdc_spec::Error;
use serde::Serialize;

pub const NOT_IN_PREREQUISITE_STATE: &str = Error::NOT_IN_PREREQUISITE_STATE;

/// Why a table cannot be replicated, in the parts of a Postgres error.
#[derive(Clone, Serialize)]
pub struct Refusal {
    pub sqlstate: &'static str,
    pub detail: String,
    pub hint: String,
}

impl Refusal {
    pub fn dropped() -> Self {
        let hint = "To list the replicated tables, run: SELECT table_name, hint FROM bq_cdc.tables;".into();
        Self { sqlstate: "42P01", detail: "The table does not exist any more.".into(), hint }
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        Problem::new(refusal.detail, refusal.hint)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Error::new(refusal.sqlstate, refusal.detail, refusal.hint)
    }
}
