//! What a test can set, break and observe.

mod clock;
mod faults;
mod permissions;
mod tokens;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use clock::{Clock, Micros, SECOND};
pub use faults::{Effect, Failure, Faults};
pub use permissions::{Grant, Permissions, Sight, is_among};
pub use tokens::{ADMINISTRATOR, SERVICE_ACCOUNT, Tokens};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RepeatedFinalize {
    Succeed,
    Fail,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SecondConnection {
    Evict,
    Refuse,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExpiredStream {
    NotFound,
    FailedPrecondition,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub require_token: bool,
    pub token_lifetime_s: u32,
    pub repeated_finalize: RepeatedFinalize,
    pub second_connection: SecondConnection,
    pub schema_lag_ms: u32,
    pub denied_after_create_ms: u32,
    pub lost_rows_after_recreate_ms: u32,
    pub round_trip_ms: u32,
    /// Unlimited when absent or zero.
    pub connection_mb_per_s: Option<f64>,
    pub defer_decoding: bool,
    /// The most append connections at once, if not BigQuery's own limit.
    pub connection_quota: Option<u64>,
    pub unstoppable_jobs: bool,
    pub expired_stream: ExpiredStream,
    pub first_answer_ms: u32,
    pub applies_without_staleness: bool,
    pub view_keeps_descriptions: bool,
    pub rename_inherits_expiry: bool,
    /// The project's. UTC when absent.
    pub default_time_zone: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            require_token: false,
            token_lifetime_s: 3600,
            repeated_finalize: RepeatedFinalize::Succeed,
            second_connection: SecondConnection::Evict,
            schema_lag_ms: 0,
            denied_after_create_ms: 0,
            lost_rows_after_recreate_ms: 0,
            round_trip_ms: 0,
            connection_mb_per_s: None,
            defer_decoding: false,
            connection_quota: None,
            unstoppable_jobs: false,
            expired_stream: ExpiredStream::NotFound,
            first_answer_ms: 0,
            applies_without_staleness: true,
            view_keeps_descriptions: false,
            rename_inherits_expiry: true,
            default_time_zone: None,
        }
    }
}

pub fn millis(count: u32) -> Micros {
    Micros::from(count) * 1000
}

#[derive(Default, Serialize)]
pub struct Stats {
    pub calls: BTreeMap<&'static str, u64>,
    pub open_connections: u64,
    pub peak_connections: u64,
    #[serde(skip)]
    pub refused_connections: u64,
    pub compressed_connections: u64,
    pub multiplexed_connections: u64,
    pub streams_created: u64,
    pub streams_finalized: u64,
    pub peak_unanswered_requests: u64,
    pub tables: BTreeMap<String, Appended>,
}

impl Stats {
    pub fn count(&mut self, call: &'static str) {
        *self.calls.entry(call).or_default() += 1;
    }
}

#[derive(Default, Serialize)]
pub struct Appended {
    pub rows: u64,
    pub bytes: u64,
}
