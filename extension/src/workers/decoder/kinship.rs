//! Finds the rows that were routed by other parents than their relation has at their commit.
//!
//! INHERIT and NO INHERIT do not keep writers out of the grandchildren, nor out of the parent. Such a
//! writer's rows are decoded under the catalog of when they were written, and can commit after the copy
//! that the change called for. So a transaction that overlaps such a change, or makes one, is *unsettled*:
//! its routes are planned anew, and checked at its commit.

use bq_cdc_protocol::position::Lsn;
use rustc_hash::FxHashSet;

#[derive(Default)]
pub struct Kinship {
    /// The last commit that gave a table a child or took one away. Before the first, any may have.
    rearranged_at: Option<Lsn>,
    /// Whether the transaction began before that.
    overlaps: bool,
    /// The tables whose children it has changed.
    parents: FxHashSet<u32>,
    /// If it is unsettled, the relations that it has written to, each with the tables that got the rows.
    routed: FxHashSet<(u32, Vec<u32>)>,
}

impl Kinship {
    pub fn begin(&mut self, began: Lsn, commit: Lsn) {
        self.overlaps = began < *self.rearranged_at.get_or_insert(commit);
    }

    /// Whether the transaction may see an older catalog than the one before it did.
    pub fn overlaps(&self) -> bool {
        self.overlaps
    }

    pub fn rearrange(&mut self, parent: u32, commit: Lsn) {
        self.rearranged_at = Some(commit);
        self.parents.insert(parent);
    }

    pub fn route(&mut self, leaf: u32, roots: &[u32]) {
        if self.overlaps || !self.parents.is_empty() {
            self.routed.insert((leaf, roots.to_vec()));
        }
    }

    pub fn take_parents(&mut self) -> FxHashSet<u32> {
        std::mem::take(&mut self.parents)
    }

    /// The tables that got rows which are not theirs, or missed some that are, in order.
    pub fn take_misrouted(&mut self, roots: impl Fn(u32) -> Vec<u32>) -> Vec<u32> {
        let mut found = Vec::new();
        for (leaf, then) in std::mem::take(&mut self.routed) {
            let now = roots(leaf);
            found.extend(then.iter().chain(&now).filter(|root| then.contains(root) != now.contains(root)));
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}
