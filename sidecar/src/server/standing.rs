//! A database's lag, for the metrics.

use std::time::Duration;

use bq_cdc_protocol::message::Standing;
use parking_lot::Mutex;
use tokio::time::Instant;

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

    pub fn standing(&self) -> Standing {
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
