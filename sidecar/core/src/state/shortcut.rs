//! When `<name>_current` may read the base table and the history's *tail*, and not the whole history.
//!
//! The tail begins at or before the watermark. Replaying a change that the base table has already does no harm, so a
//! shortcut stays right while compactions go on, and needs replacing only once a day, to skip more partitions.

use bq_cdc_protocol::position::Lsn;
use serde::{Deserialize, Serialize};

use super::backlog::Written;
use crate::time::MICROS_PER_DAY;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shortcut {
    /// The tail has the rows from this commit of this generation on.
    pub generation: u64,
    pub since: Lsn,
    /// None of those is from an earlier day than this, counted from 2000.
    pub day: i64,
    /// How that generation's keys begin.
    pub shape: String,
    /// A TRUNCATE or a copy in the tail replaces all rows. Soft-deleted and kept rows would outlast it.
    pub follows_restarts: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shortcuts {
    /// The shortest that the base table allows.
    pub latest: Option<Shortcut>,
    /// What that will be once the claimed job has succeeded.
    pub claimed: Option<Shortcut>,
    /// The view may have any of these. One is stored here before the view gets it.
    pub served: Vec<Shortcut>,
    /// The generation and the commit of the last row that lacks a value.
    pub(super) lacks_values: Option<(u64, Lsn)>,
}

pub fn day_of(time: i64) -> i64 {
    time.div_euclid(MICROS_PER_DAY)
}

impl Shortcuts {
    fn tails(&self) -> impl Iterator<Item = &Shortcut> {
        self.latest.iter().chain(&self.claimed)
    }

    fn widen(&mut self, oldest: impl Fn(&Shortcut) -> Option<i64>) {
        for tail in self.latest.iter_mut().chain(&mut self.claimed) {
            tail.day = oldest(tail).map_or(tail.day, |time| tail.day.min(day_of(time)));
        }
    }

    /// Whether [`Self::note`] would change anything.
    pub fn misses(&self, written: &Written) -> bool {
        let oldest = |tail: &Shortcut| written.oldest_from(tail.generation, tail.since);
        self.tails().any(|tail| oldest(tail).is_some_and(|time| day_of(time) < tail.day))
    }

    pub fn note(&mut self, written: &Written) {
        self.widen(|tail| written.oldest_from(tail.generation, tail.since));
    }

    /// A copy is going to write rows of this time.
    pub fn note_snapshot(&mut self, time: i64) {
        self.widen(|_| Some(time));
    }
}
