//! What is stored about a history's retention and its erasures, and when each is due.

use std::time::Duration;

use bq_cdc_protocol::message::Problem;
use serde::{Deserialize, Serialize};

use crate::time::MICROS_PER_DAY;

const MICROS_PER_SECOND: i64 = 1_000_000;
/// Each batch of erasures reads the whole history. So the next waits a second for so many rows, and a day at most.
const ROWS_PER_SECOND_OF_REST: u64 = 10_000;

/// A part of [`super::TableState`], where SQL reads some of it by name. Times are microseconds since 2000.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Forgetting {
    pub trimming: Option<Trimming>,
    pub retention_failure: Option<Problem>,
    /// When the last batch of erasures ended, and how many rows the history had.
    pub erased: Option<(i64, u64)>,
    /// The columns of which BigQuery has values both hashed and in clear, by their names in the requests.
    pub mixed: Vec<String>,
    pub erasure_failure: Option<Problem>,
}

/// The last job that was begun for `retain`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trimming {
    pub retain_s: u64,
    /// Versions that ended by this time may be gone.
    pub horizon: i64,
    pub has_succeeded: bool,
}

pub fn horizon(retain_s: u64, now: i64) -> i64 {
    now - retain_s as i64 * MICROS_PER_SECOND
}

/// A time in the future is of a clock that has been set back since.
fn left(since: i64, period: i64, now: i64) -> Duration {
    Duration::from_micros(if now < since { 0 } else { (since + period - now).max(0).unsigned_abs() })
}

impl Forgetting {
    pub fn trimming_due_in(&self, retain_s: u64, now: i64) -> Duration {
        let last = self.trimming.filter(|last| last.has_succeeded && last.retain_s == retain_s);
        let period = (retain_s as i64 * MICROS_PER_SECOND).min(MICROS_PER_DAY);
        last.map_or(Duration::ZERO, |last| left(last.horizon, period, horizon(retain_s, now)))
    }

    pub fn erasures_due_in(&self, now: i64) -> Duration {
        let rest = |rows| {
            ((rows / ROWS_PER_SECOND_OF_REST) as i64).saturating_mul(MICROS_PER_SECOND).min(MICROS_PER_DAY)
        };
        self.erased.map_or(Duration::ZERO, |(ended, rows)| left(ended, rest(rows), now))
    }

    /// The last horizon, unless this `retain` implies it.
    pub fn former_horizon(&self, retain_s: Option<u64>) -> Option<i64> {
        self.trimming.filter(|last| Some(last.retain_s) != retain_s).map(|last| last.horizon)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trimming_is_daily_and_follows_a_new_period_at_once() {
        let (month, now) = (30 * 86_400, 100 * MICROS_PER_DAY);
        let last = Trimming { retain_s: month, horizon: horizon(month, now), has_succeeded: true };
        let state = Forgetting { trimming: Some(last), ..Forgetting::default() };
        assert_eq!(state.trimming_due_in(month, now + MICROS_PER_DAY / 4).as_secs(), 18 * 3600);
        assert_eq!(
            [state.trimming_due_in(month, now - 1), state.trimming_due_in(month - 1, now)],
            [Duration::ZERO; 2]
        );
    }

    #[test]
    fn a_larger_history_gathers_erasures_for_longer() {
        let rest = |rows| {
            Forgetting { erased: Some((0, rows)), ..Forgetting::default() }.erasures_due_in(0).as_secs()
        };
        assert_eq!([9000, 1_000_000, u64::MAX].map(rest), [0, 100, 86_400]);
    }
}
