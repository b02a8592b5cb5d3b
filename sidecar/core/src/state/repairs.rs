//! The repairs that a generation needs, short of a new copy.
//!
//! Each belongs to the place in the stream at which BigQuery came to differ, and its rows are ordered as if
//! they were changes made there. So the stream never waits for one: whatever it has changed since wins.
//!
//! ```text
//! Due ─ the stream is past its commit ─► Removing ─► Removed ─ a snapshot ─► a copy of its scope ─► done
//! ```
//!
//! Say that commit 500 drops partition 7, and attaches partition 8 with rows.
//!
//! 1. Once BigQuery has commit 500, a query finds the rows that partition 7 had then. Each gets a delete.
//! 2. Partition 8 is read as in a copy. A row of it that commit 600 updates keeps that update.
//!
//! They are done one after another, since each query has to see the rows of those before it.

use std::collections::VecDeque;

use bq_cdc_protocol::position::{Commit, Lsn, Position};
use bq_cdc_protocol::schema::RelationInfo;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::kept::{merge, without};
use crate::encode::Anchor;
use crate::lanes::lane_set::LaneSetId;

/// Each takes a query, so past this a new copy is quicker.
const MAX_QUEUED: usize = 256;
/// Stands for the end of a transaction.
const LAST_ORDINAL: u64 = u64::MAX;

/// Which rows differ. Each list is in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Damage {
    /// The partitions whose rows have to leave BigQuery.
    pub left: Vec<u32>,
    /// Those whose rows have to be read.
    pub came: Vec<u32>,
    /// Hashes of keys, whose rows have to leave or be read.
    pub keys: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Due,
    Removing(LaneSetId),
    Removed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Repair {
    pub at: Position,
    /// Of that commit.
    pub time: i64,
    pub damage: Damage,
    pub stage: Stage,
    /// So far, in passes that have ended.
    pub removed_rows: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Repairs {
    /// By their positions.
    queue: VecDeque<Repair>,
    /// The commit of the last that began. A replay up to here brings nothing new.
    begun: Lsn,
    pub finished: u64,
}

/// Tells one list of hashes of keys from another.
pub fn digest_of(keys: &[u64]) -> u64 {
    xxh3_64(&Vec::from_iter(keys.iter().flat_map(|key| key.to_le_bytes())))
}

impl Damage {
    /// What it takes to get from the one set of partitions to the other. `fresh` were attached empty.
    pub fn between(old: &RelationInfo, new: &RelationInfo, fresh: &[u32], keep_detached: bool) -> Self {
        let was_attached_again = |&&(leaf, now): &&(u32, u32)| {
            old.attachments
                .binary_search_by_key(&leaf, |was| was.0)
                .is_ok_and(|at| old.attachments[at].1 != now)
        };
        let again: Vec<_> =
            new.attachments.iter().filter(was_attached_again).map(|&(leaf, _)| leaf).collect();
        let mut left = if keep_detached { Vec::new() } else { without(&old.leaves, &new.leaves) };
        let mut came = without(&new.leaves, &old.leaves);
        came.retain(|leaf| !fresh.contains(leaf));
        merge(&mut left, &again);
        merge(&mut came, &again);
        Self { left, came, keys: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.left.is_empty() && !self.needs_source()
    }

    pub fn needs_source(&self) -> bool {
        !self.came.is_empty() || !self.keys.is_empty()
    }

    /// For `bq_cdc.events`.
    pub fn describe(&self) -> String {
        let partitions = |leaves: &[u32], fate: &str| match leaves {
            [] => None,
            [leaf] => Some(format!("The partition with OID {leaf} was {fate}.")),
            [first, ..] => {
                Some(format!("{} partitions, the first with OID {first}, were {fate}.", leaves.len()))
            }
        };
        let keys = match self.keys.len() {
            0 => None,
            1 => Some("A row differs.".into()),
            count => Some(format!("{count} rows differ.")),
        };
        let sentences = [
            partitions(&self.left, "dropped, detached or truncated"),
            partitions(&self.came, "attached"),
            keys,
        ];
        sentences.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }
}

impl Repair {
    pub fn anchor(&self, LaneSetId(pass): LaneSetId) -> Anchor {
        Anchor { at: self.at, time: self.time, pass: pass.unsigned_abs() }
    }
}

impl Repairs {
    pub fn first(&self) -> Option<&Repair> {
        self.queue.front()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Repair> {
        self.queue.iter()
    }

    /// Gives the reason if a new copy is better.
    pub(super) fn add(
        &mut self,
        commit: &Commit,
        ordinal: Option<u64>,
        damage: Damage,
    ) -> Result<(), String> {
        let at = Position::change(commit.lsn, ordinal.unwrap_or(LAST_ORDINAL), Position::OLD);
        match self.queue.binary_search_by_key(&at, |repair| repair.at) {
            _ if commit.lsn <= self.begun => {}
            Ok(place) => {
                let Damage { left, came, keys } = &mut self.queue[place].damage;
                merge(left, &damage.left);
                merge(came, &damage.came);
                merge(keys, &damage.keys);
            }
            Err(_) if self.queue.len() == MAX_QUEUED => {
                return Err(format!("Over {MAX_QUEUED} repairs were due."));
            }
            Err(place) => self
                .queue
                .insert(place, Repair { at, time: commit.time, damage, stage: Stage::Due, removed_rows: 0 }),
        }
        Ok(())
    }

    /// The commit leaves the table with these partitions, so what it has written to them belongs there after all.
    pub(super) fn spare(&mut self, commit: &Commit, present: &[u32]) {
        let at = Position::change(commit.lsn, LAST_ORDINAL, Position::OLD);
        self.queue.retain_mut(|repair| {
            if repair.at == at {
                repair.damage.left = without(&repair.damage.left, present);
            }
            !repair.damage.is_empty()
        });
    }

    /// The first begins, or begins again, to remove rows. An earlier pass of it has removed so many.
    pub(super) fn remove_on(&mut self, set: LaneSetId, removed: u64) {
        let Some(repair) = self.queue.front_mut() else { return };
        let has_any = !repair.damage.left.is_empty() || !repair.damage.keys.is_empty();
        repair.stage = if has_any { Stage::Removing(set) } else { Stage::Removed };
        repair.removed_rows += removed;
        self.begun = Lsn(repair.at.major);
    }

    pub(super) fn finish_removing(&mut self, removed: u64) {
        if let Some(repair) = self.queue.front_mut() {
            (repair.stage, repair.removed_rows) = (Stage::Removed, repair.removed_rows + removed);
        }
    }

    pub(super) fn finish(&mut self) {
        self.finished += u64::from(self.queue.pop_front().is_some());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commit(lsn: u64) -> Commit {
        Commit { lsn: Lsn(lsn), ..Commit::default() }
    }

    fn left(leaves: &[u32]) -> Damage {
        Damage { left: leaves.to_vec(), ..Damage::default() }
    }

    fn queued(repairs: &Repairs) -> Vec<(u64, Vec<u32>)> {
        repairs.iter().map(|repair| (repair.at.major, repair.damage.left.clone())).collect()
    }

    #[test]
    fn a_replay_calls_for_no_repair_twice() {
        let mut repairs = Repairs::default();
        let replay = |repairs: &mut Repairs| {
            for (lsn, leaf) in [(10, 1), (10, 2), (20, 1)] {
                repairs.add(&commit(lsn), Some(0), left(&[leaf])).unwrap();
            }
        };
        replay(&mut repairs);
        replay(&mut repairs);
        assert_eq!(queued(&repairs), [(10, vec![1, 2]), (20, vec![1])]);
        repairs.remove_on(LaneSetId(1), 0);
        repairs.finish();
        replay(&mut repairs);
        assert_eq!(queued(&repairs), [(20, vec![1])]);
    }

    #[test]
    fn rows_of_an_unknown_partition_go_unless_their_commit_has_it() {
        let mut repairs = Repairs::default();
        repairs.add(&commit(10), None, left(&[1, 2])).unwrap();
        repairs.add(&commit(10), Some(3), left(&[2])).unwrap();
        repairs.spare(&commit(10), &[2]);
        assert_eq!(queued(&repairs), [(10, vec![2]), (10, vec![1])], "a TRUNCATE still counts");
    }
}
