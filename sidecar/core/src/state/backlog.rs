//! Which commits a history has that its base table lacks.
//!
//! Commit times do not rise with positions, so the oldest time past a watermark cannot be derived:
//! it is noted as the rows pass. Each commit is noted before its rows are sent, so the slot
//! passes none that the stored backlog lacks, and noting one again in a replay changes nothing.
//! What is stored changes about once for each compaction, however busy the table is.

use std::collections::VecDeque;

use bq_cdc_protocol::position::{Commit, Lsn};
use serde::{Deserialize, Serialize};

/// One commit, or several in summary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commits {
    pub first: Lsn,
    /// Microseconds since 2000.
    pub oldest: i64,
    /// The first with a TRUNCATE.
    pub truncated: Option<Lsn>,
}

fn least<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
    one.into_iter().chain(other).min()
}

/// The summary of `sum` and of those `commits` that are at or past `from`.
fn gather<'a>(
    sum: Option<Commits>,
    commits: impl IntoIterator<Item = &'a Commits>,
    from: Lsn,
) -> Option<Commits> {
    commits.into_iter().copied().filter(|commit| commit.first >= from).chain(sum).reduce(|sum, more| {
        Commits {
            first: sum.first.min(more.first),
            oldest: sum.oldest.min(more.oldest),
            truncated: least(sum.truncated, more.truncated),
        }
    })
}

/// The commits that a batch of changes has rows of, in the newest generation that it touches.
#[derive(Default)]
pub struct Written {
    generation: u64,
    commits: Vec<Commits>,
}

impl Written {
    #[inline]
    pub fn add(&mut self, generation: u64, commit: &Commit, is_truncate: bool) {
        if generation > self.generation {
            *self = Self { generation, commits: Vec::new() };
        }
        let is_new = is_truncate || self.commits.last().is_none_or(|last| last.first != commit.lsn);
        if is_new && generation == self.generation {
            let truncated = is_truncate.then_some(commit.lsn);
            self.commits.push(Commits { first: commit.lsn, oldest: commit.time, truncated });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.commits.is_empty()
    }

    /// The oldest time among the commits from this one on.
    pub fn oldest_from(&self, generation: u64, since: Lsn) -> Option<i64> {
        let later =
            self.commits.iter().filter(|commit| (self.generation, commit.first) >= (generation, since));
        later.map(|commit| commit.oldest).min()
    }
}

/// The commits that BigQuery may not have all of. It is not stored: after a crash they come again.
#[derive(Default)]
pub struct InFlight(VecDeque<Commits>);

impl InFlight {
    pub fn add(&mut self, written: &Written, acknowledged: Lsn) {
        while self.0.pop_front_if(|commit| commit.first < acknowledged).is_some() {}
        // A replay brings these again.
        let start = written.commits.first().map(|commit| commit.first);
        while self.0.pop_back_if(|commit| start.is_some_and(|start| commit.first > start)).is_some() {}
        self.0.extend(&written.commits);
    }
}

/// Where a job will leave the watermark, and the commits from there on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct PendingWatermark {
    at: Lsn,
    rest: Option<Commits>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backlog {
    /// The rest is about this one alone.
    pub generation: u64,
    /// The time of its oldest commit.
    pub oldest: Option<i64>,
    /// The commits before this have been compacted.
    pub watermark: Lsn,
    #[serde(rename = "backlog")]
    pub commits: Option<Commits>,
    #[serde(rename = "cut")]
    pending: Option<PendingWatermark>,
}

impl Backlog {
    /// Starts afresh for a later generation, whose positions may be those of another server.
    pub fn enter(&mut self, generation: u64) {
        if generation > self.generation {
            *self = Self { generation, ..Self::default() };
        }
    }

    pub fn note(&mut self, Written { generation, commits }: &Written) {
        self.enter(*generation);
        if *generation == self.generation {
            self.oldest = least(self.oldest, commits.iter().map(|commit| commit.oldest).min());
            self.commits = gather(self.commits, commits, self.watermark);
            if let Some(pending) = &mut self.pending {
                pending.rest = gather(pending.rest, commits, pending.at);
            }
        }
    }

    /// The oldest time among the commits that are known from `at` on.
    pub fn oldest_from(&self, at: Lsn, in_flight: &InFlight) -> Option<i64> {
        gather(None, in_flight.0.iter().chain(&self.commits), at).map(|commits| commits.oldest)
    }

    /// A job is to take the commits before `at`, which BigQuery has acknowledged.
    pub fn claim(&mut self, at: Lsn, in_flight: &InFlight) {
        self.pending = Some(PendingWatermark { at, rest: gather(None, &in_flight.0, at) });
    }

    /// That job has ended, or never began.
    pub fn settle(&mut self, succeeded: bool) {
        if let Some(PendingWatermark { at, rest }) = self.pending.take().filter(|_| succeeded) {
            (self.watermark, self.commits) = (at, rest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(generation: u64, commits: &[(u64, i64, bool)]) -> Written {
        let mut written = Written::default();
        for &(lsn, time, is_truncate) in commits {
            let commit = Commit { lsn: Lsn(lsn), xid: 0, time };
            written.add(generation, &commit, false);
            written.add(generation, &commit, is_truncate);
        }
        written
    }

    #[test]
    fn a_new_generation_forgets_the_old_one_and_its_job() {
        let mut backlog = Backlog::default();
        backlog.note(&written(0, &[(900, 1, true)]));
        backlog.claim(Lsn(1000), &InFlight::default());
        backlog.note(&written(1, &[(10, 50, false)]));
        backlog.note(&written(0, &[(11, 2, true)]));
        backlog.settle(true);
        assert_eq!((backlog.watermark, backlog.oldest), (Lsn(0), Some(50)));
        assert_eq!(backlog.commits, Some(Commits { first: Lsn(10), oldest: 50, truncated: None }));
    }

    /// Commits with disordered times pass, are acknowledged, are replayed and are compacted.
    #[test]
    fn the_backlog_is_exactly_what_lies_past_the_watermark_through_crashes() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let wal: Vec<_> = (0..60).map(|lsn| (lsn, random.i64(..1000), random.u8(..8) == 0)).collect();
            let (mut backlog, mut in_flight) = (Backlog::default(), InFlight::default());
            let (mut sent, mut acknowledged) = (0, 0);
            while acknowledged < wal.len() {
                match random.u8(..10) {
                    0..4 => {
                        let end = wal.len().min(sent + random.usize(1..6));
                        let batch = written(0, &wal[sent..end]);
                        in_flight.add(&batch, Lsn(acknowledged as u64));
                        backlog.note(&batch);
                        sent = end;
                    }
                    4..6 => acknowledged = random.usize(acknowledged..=sent),
                    6..8 if backlog.pending.is_none() => {
                        backlog.claim(backlog.watermark.max(Lsn(acknowledged as u64)), &in_flight)
                    }
                    6..8 => backlog.settle(random.u8(..4) > 0),
                    _ => {
                        acknowledged = random.usize(acknowledged.saturating_sub(5)..=acknowledged);
                        sent = acknowledged;
                        if random.bool() {
                            in_flight = InFlight::default();
                        }
                    }
                }
                let sum = |end| gather(None, &written(0, &wal[..end]).commits, backlog.watermark);
                let delivered: Vec<_> = sum(acknowledged).into_iter().collect();
                assert_eq!(gather(backlog.commits, &delivered, Lsn(0)), backlog.commits, "seed {seed}");
                assert!(
                    backlog.commits.is_none_or(|commits| commits.first >= backlog.watermark),
                    "seed {seed}"
                );
                if acknowledged == wal.len() {
                    assert_eq!(backlog.commits, sum(acknowledged), "seed {seed}");
                }
            }
        }
    }
}
