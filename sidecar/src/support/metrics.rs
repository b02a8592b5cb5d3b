//! The counts of appends. Replication never depends on them.

use std::time::Duration;

use bq_cdc_bigquery::ErrorKind;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;

const LATENCY_BUCKETS: [f64; 12] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];
const ERROR_KINDS: [&str; 8] =
    ["transient", "quota", "credentials", "denied", "not_found", "invalid", "stream", "rows_refused"];

/// The counts that belong to no table.
pub struct Metrics {
    pub append_seconds: Histogram,
    pub append_errors: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics =
            Self { append_seconds: Histogram::new(LATENCY_BUCKETS), append_errors: Family::default() };
        // Prometheus sees no increase in a series that is born at one.
        for kind in ERROR_KINDS {
            drop(metrics.append_errors.get_or_create(&[("kind", kind)]));
        }
        metrics
    }
}

impl Metrics {
    /// BigQuery has acknowledged an append, this long after it was first sent.
    pub fn appended(&self, latency: Duration) {
        self.append_seconds.observe(latency.as_secs_f64());
    }

    /// An append was refused, or got no answer.
    pub fn append_failed(&self, kind: &ErrorKind) {
        let kind = match kind {
            ErrorKind::Quota => "quota",
            ErrorKind::Credentials => "credentials",
            ErrorKind::Denied => "denied",
            ErrorKind::NotFound => "not_found",
            ErrorKind::Invalid | ErrorKind::SchemaMismatch => "invalid",
            ErrorKind::OffsetTaken | ErrorKind::OffsetAhead | ErrorKind::StreamFinalized => "stream",
            ErrorKind::RowsRefused(_) => "rows_refused",
            _ => "transient",
        };
        self.append_errors.get_or_create(&[("kind", kind)]).inc();
    }
}
