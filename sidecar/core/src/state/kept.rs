//! Which rows of a history stay in its views although their partitions have left, with `keep_detached`.
//!
//! A complete copy and a TRUNCATE each begin a segment, which replaces all the rows before it. The rows of
//! a partition that had left by then are *sealed*: the views go on reading them from the segment that had them.

use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::schema::RelationInfo;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Kept {
    /// See [`bq_cdc_protocol::message::Start::catalog`]. It is also that of a mirror's partitions.
    pub catalog: String,
    /// Every partition that the newest segment has rows of. `None` if release 0.1.0 began that.
    pub leaves: Option<Vec<u32>>,
    pub sealed: Vec<Sealed>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sealed {
    /// A generation, a commit and the ordinal of a change in that, which lie in the segment.
    pub at: (u64, Lsn, u64),
    /// The field that has a row's partition.
    pub field: String,
    pub leaves: Leaves,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Leaves {
    Only(Vec<u32>),
    /// For a segment whose partitions are not known.
    AllBut(Vec<u32>),
    /// These are OIDs of another database, so none of them can come back.
    Foreign(Vec<u32>),
}

/// `present` is in order.
pub fn without(leaves: &[u32], present: &[u32]) -> Vec<u32> {
    leaves.iter().copied().filter(|leaf| present.binary_search(leaf).is_err()).collect()
}

/// The partitions whose rows are not to be kept of what an earlier state wrote for the table `root`, which
/// last had the partitions `then`. If another table has taken its name, those went with it, and were not detached.
pub fn attached((root, then): (u32, &[u32]), now: &RelationInfo) -> Vec<u32> {
    let mut leaves = now.leaves.clone();
    merge(&mut leaves, if root == 0 || root == now.root { &[] } else { then });
    leaves
}

pub(super) fn merge<T: Copy + Ord>(leaves: &mut Vec<T>, more: &[T]) {
    leaves.extend(more);
    leaves.sort_unstable();
    leaves.dedup();
}

impl Kept {
    /// Whether the views may show rows of this partition. A mirror's have none.
    pub(super) fn may_have(&self, leaf: u32) -> bool {
        let has = |sealed: &Sealed| match &sealed.leaves {
            Leaves::Only(leaves) => leaves.contains(&leaf),
            Leaves::AllBut(leaves) => !leaves.contains(&leaf),
            Leaves::Foreign(_) => false,
        };
        self.leaves.iter().flatten().any(|&known| known == leaf) || self.sealed.iter().any(has)
    }

    /// The segment that has this position ends, and the next begins with the `present` partitions.
    pub(super) fn seal(&mut self, at: (u64, Lsn, u64), field: Option<&str>, present: &[u32]) {
        let leaves = match self.leaves.replace(present.to_vec()) {
            Some(leaves) => Leaves::Only(without(&leaves, present)),
            None => Leaves::AllBut(present.to_vec()),
        };
        if let Some(field) = field.filter(|_| leaves != Leaves::Only(Vec::new())) {
            self.sealed.push(Sealed { at, field: field.into(), leaves });
        }
    }

    /// A complete copy has these partitions, some of which may have been attached again.
    pub(super) fn supersede(&mut self, present: &[u32]) {
        for Sealed { leaves, .. } in &mut self.sealed {
            match leaves {
                Leaves::Only(leaves) => *leaves = without(leaves, present),
                Leaves::AllBut(leaves) => merge(leaves, present),
                Leaves::Foreign(_) => {}
            }
        }
        self.sealed.retain(|sealed| sealed.leaves != Leaves::Only(Vec::new()));
    }

    /// Goes on from what an earlier state of the history kept. That state last had the partitions `then`.
    pub fn adopt(
        &mut self,
        mut earlier: Kept,
        then: &[u32],
        generation: u64,
        field: Option<&str>,
        (catalog, present): (&str, &[u32]),
    ) {
        let at = (generation.saturating_sub(1), Lsn(u64::MAX), 0);
        let is_foreign = earlier.catalog != catalog;
        earlier.seal(at, field, if is_foreign { then } else { present });
        for sealed in &mut earlier.sealed {
            match &mut sealed.leaves {
                Leaves::Only(leaves) if is_foreign => sealed.leaves = Leaves::Foreign(std::mem::take(leaves)),
                _ => {}
            }
        }
        (self.catalog, self.sealed) = (catalog.into(), earlier.sealed);
    }
}
