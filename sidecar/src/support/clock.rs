//! The times that the core is given.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use bq_cdc_core::time::{POSTGRES_EPOCH_MICROS, Time};
use tokio::time::Instant;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

pub fn now() -> Time {
    Time(ORIGIN.elapsed())
}

/// Never ends without a time.
pub async fn sleep_until(time: Option<Time>) {
    match time {
        Some(time) => tokio::time::sleep_until(*ORIGIN + time.0).await,
        None => std::future::pending().await,
    }
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO)
}

pub fn unix_ms() -> u64 {
    since_1970().as_millis() as u64
}

/// Microseconds since 2000. Postgres is on this machine, so it has the same clock.
pub fn postgres_micros() -> i64 {
    since_1970().as_micros() as i64 - POSTGRES_EPOCH_MICROS
}
