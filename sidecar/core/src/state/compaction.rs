//! What is stored about a table's compaction, and when the next one is due.

use std::time::Duration;

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::schema::Native;
use bq_cdc_protocol::types::Type;
use serde::{Deserialize, Serialize};

use super::backlog::Backlog;
use super::shortcut::Shortcuts;

/// A part of [`super::TableState`], where `bq_cdc.compactions` reads some of it by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    #[serde(rename = "trail")]
    pub backlog: Backlog,
    /// `None` unless the base table is known to hold the commits before the backlog's watermark.
    pub base: Option<Base>,
    /// The table that holds `base` is still beside the base table, and has yet to take its place.
    pub is_aside: bool,
    /// The base table's columns with their attnums, also while its rows are in doubt. Empty if they are not known.
    pub names: Vec<(i16, String)>,
    /// All jobs with a lower number have ended.
    pub next_job: u64,
    /// Stored before job `next_job` is started, and until its end is known.
    pub claim: Option<Claim>,
    pub last: Option<Done>,
    pub failure: Option<Problem>,
    pub shortcuts: Shortcuts,
}

/// What the base table was made from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Base {
    pub generation: u64,
    pub columns: Vec<Column>,
    #[serde(default)]
    pub has_soft_deletes: bool,
}

impl Base {
    pub fn names(&self) -> Vec<(i16, String)> {
        self.columns.iter().map(|column| (column.attnum, column.name.clone())).collect()
    }

    pub fn column(&self, attnum: i16) -> Option<&Column> {
        self.columns.iter().find(|column| column.attnum == attnum)
    }

    /// Whether it has the values, under whatever names, of all the goal's columns that had any.
    pub fn gives(&self, goal: &Self) -> bool {
        let is_kept = |new: &Column| {
            // Only the history's queries convert a value, and flag what that loses.
            self.column(new.attnum).map_or(new.native.is_none(), |old| {
                (old.bq_type, old.native, &old.default) == (new.bq_type, new.native, &new.default)
            })
        };
        // When a row last changed depends on which columns there are.
        let keeps_times = !goal.has_soft_deletes || self.columns.iter().all(|old| goal.columns.contains(old));
        (self.generation, self.has_soft_deletes) == (goal.generation, goal.has_soft_deletes)
            && keeps_times
            && goal.columns.iter().all(is_kept)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub attnum: i16,
    pub name: String,
    pub bq_type: Type,
    /// What rows older than the column show for it, in GoogleSQL.
    pub default: Option<String>,
    pub native: Option<Native>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Claim {
    /// Of the statement. The job carries it as a label, which tells it from another server's.
    pub digest: String,
    /// Since 1970.
    pub started_ms: u64,
    /// `None` if the job only puts a table in the base table's place, or forgets.
    pub goal: Option<Base>,
    /// The job fills a table beside the base table.
    pub is_aside: bool,
    /// The job deletes from the history.
    pub forgets: bool,
    pub share: Option<f32>,
}

/// The last job that succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Done {
    pub started_ms: u64,
    pub rows: Option<u64>,
    /// Of the base table's rows, those in the partitions that a merge changed. `bq_cdc.estimate` reads it.
    pub share: Option<f32>,
}

/// What can become of a compaction. [`crate::compaction`] shows the states that these lead through.
pub enum Event {
    /// The claimed job has got its statement, which has this digest, and is to change this [`Done::share`].
    Worded(String, Option<f32>),
    /// The claimed job has succeeded, and changed so many rows.
    Succeeded(Option<u64>),
    /// The claimed job has failed, and changed nothing. Its id is used up.
    Failed,
    /// The claimed job has succeeded, but a policy may have hidden rows or values from it.
    Doubted,
    /// The base table, or the one that was to take its place, is gone or is not known to hold the right rows.
    Lost,
    /// The claimed job was never started.
    Released,
    /// Someone else ran the jobs before the one with this number, so nothing is known of the base table.
    Overtaken(u64),
    /// A patch has given the base table these columns.
    Patched(Base),
    /// A round has ended, with this problem if it has failed.
    Concluded(Option<Problem>),
}

impl State {
    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Worded(digest, share) => {
                if let Some(claim) = &mut self.claim {
                    (claim.digest, claim.share) = (digest, share);
                }
            }
            Event::Succeeded(rows) => {
                let Some(Claim { started_ms, goal, is_aside, share, .. }) = self.claim.take() else { return };
                if goal.is_some() {
                    self.backlog.settle(true);
                    (self.base, self.last) = (goal, Some(Done { started_ms, rows, share }));
                    self.shortcuts.latest = self.shortcuts.claimed.take();
                }
                (self.is_aside, self.next_job) = (is_aside, self.next_job + 1);
                self.note_names();
            }
            Event::Doubted => {
                self.base.take_if(|_| self.claim.as_ref().is_some_and(|claim| !claim.is_aside));
                self.handle(Event::Failed);
            }
            Event::Lost => (self.base, self.is_aside) = (None, false),
            Event::Failed => {
                self.release();
                self.next_job += 1;
            }
            Event::Released => self.release(),
            Event::Overtaken(next_job) => {
                self.release();
                (self.base, self.is_aside, self.names, self.next_job) = (None, false, Vec::new(), next_job);
            }
            Event::Patched(base) => self.base = Some(base),
            Event::Concluded(failure) => self.failure = failure,
        }
    }

    pub fn note_names(&mut self) {
        if let Some(base) = self.base.as_ref().filter(|_| !self.is_aside) {
            self.names = base.names();
        }
    }

    /// Whether a job has begun that is not known to have done all its work.
    pub fn is_unfinished(&self) -> bool {
        self.claim.is_some() || self.is_aside
    }

    fn release(&mut self) {
        (self.claim, self.shortcuts.claimed) = (None, None);
        self.backlog.settle(false);
    }

    /// How long from now until the schedule is due. `looked_ms` is when this process last ran it.
    pub fn due_in(&self, every: Duration, looked_ms: Option<u64>, now_ms: u64) -> Duration {
        let Some(last) = looked_ms.max(self.last.map(|done| done.started_ms)) else { return Duration::ZERO };
        // A time in the future is of a clock that has been set back since.
        now_ms.checked_sub(last).map_or(Duration::ZERO, |ms| every.saturating_sub(Duration::from_millis(ms)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_schedule_starts_at_once_and_keeps_its_pace_across_restarts() {
        let (mut state, minute) = (State::default(), Duration::from_secs(60));
        assert_eq!(state.due_in(minute, None, 100_000), Duration::ZERO);
        state.last = Some(Done { started_ms: 90_000, rows: None, share: None });
        assert_eq!(state.due_in(minute, None, 100_000), Duration::from_secs(50));
        assert_eq!(state.due_in(minute, Some(99_000), 100_000), Duration::from_secs(59));
        assert_eq!(state.due_in(minute, None, 500_000), Duration::ZERO);
        assert_eq!(state.due_in(minute, None, 1_000), Duration::ZERO);
    }
}
