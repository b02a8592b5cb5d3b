//! What the sidecar tells the person on call: `/metrics`, `/healthz` and the log.
//!
//! Replication never depends on any of it. Tables keep their own counts, and a scrape reads them,
//! so a table or a database that has gone is also gone from the next scrape.

mod http;
mod logs;
mod scrape;

use std::net::SocketAddr;
use std::time::Duration;

use bq_cdc_bigquery::ErrorKind;
use bq_cdc_protocol::message::Standing;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use tokio::time::Instant;

pub use self::http::start;
pub use self::logs::start_logging;

#[derive(Debug, clap::Args)]
#[group(id = "monitoring")]
pub struct Options {
    /// Where to serve /metrics and /healthz, or "off" [default: 127.0.0.1:9487]
    #[arg(long, env = "BQ_CDC_METRICS_ADDRESS", value_name = "IP:PORT", value_parser = address)]
    metrics_address: Option<Address>,

    /// Format of the log on standard error
    #[arg(long, env = "BQ_CDC_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: logs::Format,
}

#[derive(Clone, Copy, Debug)]
enum Address {
    Off,
    At(SocketAddr),
}

fn address(text: &str) -> Result<Address, &'static str> {
    match text.parse() {
        Ok(address) => Ok(Address::At(address)),
        Err(_) if text == "off" => Ok(Address::Off),
        Err(_) => Err("expected an IP address and a port, such as 127.0.0.1:9487 or [::]:9487, or \"off\""),
    }
}

const LATENCY_BUCKETS: [f64; 12] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];
const ERROR_KINDS: [&str; 8] =
    ["transient", "quota", "credentials", "denied", "not_found", "invalid", "stream", "rows_refused"];

/// The counts that belong to no table.
pub struct Metrics {
    append_seconds: Histogram,
    append_errors: Family<[(&'static str, &'static str); 1], Counter>,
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

/// The recorder speaks twice a second, unless it is storing a large report.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);

/// What a database's recorder last said. Only it can know of WAL that has not been decoded.
pub struct LastWord(Mutex<(Instant, Standing)>);

impl Default for LastWord {
    fn default() -> Self {
        Self(Mutex::new((Instant::now(), Standing::default())))
    }
}

impl LastWord {
    pub fn note(&self, standing: Standing) {
        *self.0.lock() = (Instant::now(), standing);
    }

    fn standing(&self) -> Standing {
        let (heard_at, standing) = *self.0.lock();
        aged(standing, heard_at.elapsed())
    }
}

/// A recorder that hangs leaves good news behind, so its silence counts as lag and as a problem.
fn aged(standing: Standing, silence: Duration) -> Standing {
    if silence <= SILENCE_LIMIT {
        return standing;
    }
    let lag = standing.lag.unwrap_or_default().saturating_add(silence);
    Standing { lag: Some(lag), has_problem: true, ..standing }
}
