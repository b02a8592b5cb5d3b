//! What the transaction being decoded has done that its commit may no longer show.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::pg::rewrite::Rewrite;

#[derive(Default)]
pub struct Traces {
    /// The partitions that were empty when it last attached them, each with its last attnum then.
    pub fresh: FxHashMap<u32, i16>,
    /// All that it has attached, each with the tables that then got rows from it.
    pub filled: FxHashMap<u32, FxHashSet<u32>>,
    /// Those that it has attached again after that.
    pub returned: FxHashSet<u32>,
    /// The relations that it has altered while they were unlogged.
    pub unlogged: FxHashSet<u32>,
    /// By table, the hashes of the keys that it has asked to be repaired.
    pub differing: FxHashMap<u32, Vec<u64>>,
    /// The tables that it has given a column which a child had already.
    pub merged: FxHashSet<u32>,
    /// The children that it has written to, each with its table and whether its rows were numbered.
    pub numbered: FxHashSet<(u32, u32, bool)>,
    /// By relation, the last rewrite whose statement has said what it does.
    pub rewrites: FxHashMap<u32, Rewrite>,
    /// By table, the fingerprints under which it has had rows sent.
    fingerprints: FxHashMap<(u32, u32), u32>,
}

impl Traces {
    pub fn clear(&mut self) {
        self.fresh.clear();
        self.filled.clear();
        self.returned.clear();
        self.unlogged.clear();
        self.differing.clear();
        self.merged.clear();
        self.numbered.clear();
        self.rewrites.clear();
        self.fingerprints.clear();
    }

    /// `last_attnum` is given if the partition or child is empty.
    pub fn attach(&mut self, leaf: u32, last_attnum: Option<i16>) {
        match last_attnum {
            Some(attnum) => self.fresh.insert(leaf, attnum),
            None => self.fresh.remove(&leaf),
        };
        if !self.filled.entry(leaf).or_default().is_empty() {
            self.returned.insert(leaf);
        }
    }

    /// Whether a partition's default for this column is older than all its rows, and so shows in none.
    pub fn is_idle_default(&self, leaf: u32, attnum: i16) -> bool {
        self.fresh.get(&leaf).is_some_and(|&last| attnum <= last)
    }

    /// Notes a table's fingerprints. True if one of them was another earlier in the transaction.
    pub fn has_altered(&mut self, root: u32, fingerprints: &[(u32, u32)]) -> bool {
        let differs = |&&(oid, digest): &&(u32, u32)| {
            self.fingerprints.insert((root, oid), digest).is_some_and(|earlier| earlier != digest)
        };
        fingerprints.iter().filter(differs).count() > 0
    }
}
