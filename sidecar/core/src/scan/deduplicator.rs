//! Which rows of a read to send.
//!
//! Every poll reads the look-back's rows again, and BigQuery charges for each that is sent. So the
//! digests of the last complete read are kept, and a row that it had is left out. They are only
//! in memory, and any read that fails loses them: sending a row again is harmless.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use bq_cdc_protocol::poll::NO_CURSOR;

/// Digests kept from one read to the next, of the rows with the highest cursors.
const MAX_DIGESTS: usize = 250_000;
/// Keys that a read remembers, to notice one that comes twice.
pub(super) const MAX_KEYS: usize = 900_000;

/// Rows that BigQuery has.
#[derive(Default)]
pub struct Known {
    hasher: RandomState,
    /// Sorted.
    digests: Vec<u64>,
    /// What it lacks, by a reconciliation that has just ended.
    pub(super) missed: Option<Missed>,
}

pub(super) struct Missed {
    /// Hashes of keys, in order.
    pub keys: Vec<u64>,
    /// See [`bq_cdc_protocol::scan::Polled::parts`].
    pub parts: String,
    /// When the read that found them began. The one that sends them finds no later delete.
    pub found_at: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Novelty {
    New,
    Known,
    /// An earlier row of this read had its key. A row wins over a delete, and otherwise the higher cursor does.
    Duplicate {
        wins: bool,
    },
}

pub struct Deduplicator {
    known: Known,
    /// Each row's cursor and digest. NULL counts as the highest cursor, since every read has those rows.
    seen: Vec<(i64, u64)>,
    /// By the key's digest, the winner so far: whether it is a row, and its cursor.
    keys: HashMap<u64, (bool, i64)>,
}

impl Deduplicator {
    pub fn new(known: Known) -> Self {
        Self { known, seen: Vec::new(), keys: HashMap::new() }
    }

    pub fn judge(&mut self, key: &[&[u8]], cursor: i64, is_delete: bool, cells: &[u8]) -> Novelty {
        let Known { hasher, digests, .. } = &self.known;
        // All deletes of a key have the same cells, and a known one must not stand for a new one.
        let (key, digest) = (hasher.hash_one(key), hasher.hash_one((is_delete.then_some(cursor), cells)));
        let rank = (!is_delete, cursor);
        if self.seen.len() == 2 * MAX_DIGESTS {
            keep_highest(&mut self.seen);
        }
        self.seen.push((if cursor == NO_CURSOR { i64::MAX } else { cursor }, digest));
        if let Some(highest) = self.keys.get_mut(&key) {
            *highest = rank.max(*highest);
            return Novelty::Duplicate { wins: rank == *highest };
        } else if self.keys.len() < MAX_KEYS {
            self.keys.insert(key, rank);
        }
        if digests.binary_search(&digest).is_ok() { Novelty::Known } else { Novelty::New }
    }

    /// BigQuery has acknowledged the whole read, and the next will start at `from`.
    pub fn finish(mut self, from: Option<i64>) -> Known {
        self.seen.retain(|&(cursor, _)| Some(cursor) >= from);
        keep_highest(&mut self.seen);
        let mut digests: Vec<_> = self.seen.iter().map(|&(_, digest)| digest).collect();
        digests.sort_unstable();
        Known { digests, ..self.known }
    }
}

fn keep_highest(seen: &mut Vec<(i64, u64)>) {
    if seen.len() > MAX_DIGESTS {
        seen.select_nth_unstable_by(MAX_DIGESTS, |one, other| other.cmp(one));
        seen.truncate(MAX_DIGESTS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(known: &mut Known, rows: &[(&str, i64, &str)]) -> Vec<Novelty> {
        let mut deduplicator = Deduplicator::new(std::mem::take(known));
        let judge = |&(key, cursor, cells): &(&str, i64, &str)| {
            deduplicator.judge(&[key.as_bytes()], cursor, false, cells.as_bytes())
        };
        let verdicts = rows.iter().map(judge).collect();
        *known = deduplicator.finish(Some(5));
        verdicts
    }

    #[test]
    fn a_row_that_changes_back_is_sent_again() {
        let mut known = Known::default();
        let verdicts = ["a", "a", "b", "a"].map(|cells| read(&mut known, &[("k", 5, cells)])[0]);
        assert_eq!(verdicts, [Novelty::New, Novelty::Known, Novelty::New, Novelty::New]);
    }

    #[test]
    fn of_rows_with_one_key_the_highest_cursor_is_sent_last() {
        let mut known = Known::default();
        read(&mut known, &[("k", 8, "newest")]);
        assert_eq!(
            read(&mut known, &[("k", 6, "late"), ("k", 8, "newest"), ("k", 7, "later")]),
            [Novelty::New, Novelty::Duplicate { wins: true }, Novelty::Duplicate { wins: false }]
        );
    }

    #[test]
    fn only_rows_that_the_next_read_will_have_are_remembered() {
        let mut known = Known::default();
        read(&mut known, &[("a", 4, "a"), ("b", 5, "b"), ("c", NO_CURSOR, "c")]);
        assert_eq!(known.digests.len(), 2);
    }
}
