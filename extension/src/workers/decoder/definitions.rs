//! Which followed tables a commit may have altered.
//!
//! Describing a table takes a look at each of its partitions. So that the work grows with what a
//! commit touched, and not with all that is followed, this knows what each description depended on.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::pg::catalog;
use crate::pg::decoding::Altered;
use crate::pg::invalidation::Stale;
use crate::pg::relation::Relation;
use crate::source::describe::{PartitionFacts, Table};

#[derive(Default)]
pub struct Definitions {
    /// Invalidated since the last commit that changed the catalog.
    touched: FxHashSet<u32>,
    /// The tables of which nothing is known yet, or whose fingerprints may have changed.
    undescribed: FxHashSet<u32>,
    /// By table and partition, as last described.
    partitions: FxHashMap<u32, FxHashMap<u32, PartitionFacts>>,
    /// By enum label, or by a composite type's relation, the tables whose values have shown it.
    type_users: FxHashMap<u32, FxHashSet<u32>>,
    /// The tables whose row filter calls a function.
    callers: FxHashSet<u32>,
}

impl Definitions {
    /// The table is new, or has other options or other children.
    pub fn add(&mut self, root: u32) {
        self.undescribed.insert(root);
    }

    pub fn retain(&mut self, is_followed: impl Fn(&u32) -> bool) {
        self.undescribed.retain(&is_followed);
        self.callers.retain(&is_followed);
        self.partitions.retain(|root, _| is_followed(root));
        self.type_users.retain(|_, roots| {
            roots.retain(&is_followed);
            !roots.is_empty()
        });
    }

    /// Returns the tables whose fingerprints may have changed.
    pub fn touch(&mut self, stale: &Stale) -> FxHashSet<u32> {
        let mut users = FxHashSet::default();
        if stale.enums {
            users.extend(self.type_users.values().flatten());
        }
        if stale.functions {
            users.extend(&self.callers);
        }
        users.extend(stale.relations.iter().filter_map(|relation| self.type_users.get(relation)).flatten());
        self.undescribed.extend(&users);
        self.touched.extend(&stale.relations);
        users
    }

    /// Whether the relation has been invalidated since the last call of [`Self::take_altered`].
    pub fn is_touched(&self, relation: u32) -> bool {
        self.touched.contains(&relation)
    }

    /// The tables to describe at this commit, in order.
    pub fn take_altered<T>(&mut self, altered: &Altered, followed: &FxHashMap<u32, T>) -> Vec<u32> {
        let mut roots = match altered {
            Altered::Nothing => return Vec::new(),
            Altered::Definitions { commented } => commented.iter().copied().collect(),
            Altered::AnyComment => followed.keys().copied().collect::<FxHashSet<_>>(),
        };
        roots.extend(std::mem::take(&mut self.undescribed));
        for relation in std::mem::take(&mut self.touched) {
            for root in catalog::lineage(relation).into_iter().filter(|root| followed.contains_key(root)) {
                if !roots.contains(&root) && !self.is_same_partition(root, relation) {
                    roots.insert(root);
                }
            }
        }
        let mut roots: Vec<_> = roots.into_iter().filter(|root| followed.contains_key(root)).collect();
        roots.sort_unstable();
        roots
    }

    /// VACUUM and ANALYZE invalidate each partition in a commit of its own, and change nothing of ours.
    fn is_same_partition(&self, root: u32, leaf: u32) -> bool {
        let known = self.partitions.get(&root).and_then(|partitions| partitions.get(&leaf));
        known
            .is_some_and(|known| Relation::open(leaf).is_some_and(|leaf| PartitionFacts::of(&leaf) == *known))
    }

    pub fn described(&mut self, table: &Table) {
        let root = table.root.oid();
        let partitions = table.leaves.iter().filter(|leaf| leaf.oid() != root);
        self.partitions.insert(root, partitions.map(|leaf| (leaf.oid(), PartitionFacts::of(leaf))).collect());
    }

    /// Notes what the table's fingerprints were taken from.
    pub fn fingerprinted(&mut self, root: u32, fingerprints: &[(u32, u32)], has_functions: bool) {
        for &(oid, _) in fingerprints {
            self.type_users.entry(oid).or_default().insert(root);
        }
        self.callers.extend(has_functions.then_some(root));
    }
}
