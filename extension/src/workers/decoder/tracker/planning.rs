//! Plans the routes of a relation's rows, and checks that what they were planned by still holds at the commit.

use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::rows::Note;
use bq_cdc_protocol::schema::{ROW_NUMBER, Schema, TYPES_CHANGED};

use super::{Tracker, look_up, undescribable};
use crate::pg::cell::Origin;
use crate::pg::relation::Relation;
use crate::pg::rewrite::Rewrite;
use crate::pg::row::RowWriter;
use crate::source::describe::Table;
use crate::source::refusal::Refusal;
use crate::source::{children, fingerprints, guard, identity, rewrite};
use crate::workers::decoder::followed::Followed;
use crate::workers::decoder::routes::{Route, Routes, Way};

const CHILDS_KEY_CHANGED: &str = "The key of a child changed.";

impl Tracker {
    #[cold]
    pub(super) fn plan_routes(&mut self, leaf: &Relation) -> Vec<Route> {
        if let Some(rewritten) = leaf.rewrites() {
            for root in self.roots(rewritten) {
                if !self.is_harmless(root, rewritten, leaf.oid()) {
                    self.note(root, &Note::Recopy("ALTER TABLE rewrote its rows.".into()));
                }
            }
            return Vec::new();
        }
        let roots = self.roots(leaf.oid());
        self.kinship.route(leaf.oid(), &roots);
        let plan = |root| {
            let way = self.plan_way(leaf, root).unwrap_or_else(Way::Closed);
            let table = self.followed.get(&root)?;
            let is_keyless = table.schema.as_ref().is_some_and(|schema| schema.key.is_empty());
            let takes_only_inserts = match table.is_mirror {
                true => table.schema.as_ref().is_some_and(|schema| children::is_numbered(root, schema, leaf)),
                false => is_keyless && !identity::logs_whole_rows(leaf),
            };
            Some(Route { root, table: table.id, way, takes_only_inserts, failed_in: Lsn(0) })
        };
        roots.into_iter().filter_map(plan).collect()
    }

    /// Whether the rewrite of `leaf` into `heap` is known to change nothing that the table sends.
    fn is_harmless(&self, root: u32, leaf: u32, heap: u32) -> bool {
        let judge = || {
            let Rewrite { effects, .. } =
                self.traces.rewrites.get(&leaf).filter(|known| known.heap == heap)?;
            let options = &self.followed.get(&root)?.options;
            Some(rewrite::is_harmless(&Relation::open(root)?, options, &Relation::open(leaf)?, effects))
        };
        look_up(&self.scratch, judge).is_ok_and(|is_harmless| is_harmless == Some(true))
    }

    fn plan_way(&mut self, leaf: &Relation, root: u32) -> Result<Way, Refusal> {
        let table = self.followed.get(&root).ok_or_else(Refusal::dropped)?;
        if table.schema.is_none() {
            // Even a table that has become unfit is described, so that which rows are sent
            // never depends on when this decoder started.
            let describe = || {
                let (found, is_idle) =
                    (Table::open_unchecked(root)?, |leaf, attnum| self.traces.is_idle_default(leaf, attnum));
                Some((
                    found.schema_without(&table.options, is_idle),
                    fingerprints::of(&found.root, &table.options),
                ))
            };
            let (schema, fingerprints) = look_up(&self.scratch, describe)?.ok_or_else(Refusal::dropped)?;
            self.check_fingerprints(root, &fingerprints);
            self.note(root, &Note::Schema(schema));
        }
        if leaf.oid() != root {
            self.check_partition(leaf, root);
        }
        let table = self.followed.get(&root).ok_or_else(Refusal::dropped)?;
        look_up(&self.scratch, || {
            guard::check(&Relation::open(root).ok_or_else(Refusal::dropped)?, leaf, &table.options)
        })??;
        let plan = || {
            let schema = table.schema.as_ref()?;
            let writer = RowWriter::new(leaf, schema, table.options.printing(), Origin::Wal)?
                .numbering(children::is_numbered(root, schema, leaf));
            Some(match table.filtering(Relation::open(root)?, leaf) {
                Some(filtering) => Way::Filtered(writer, filtering),
                None => Way::Direct(writer),
            })
        };
        look_up(&self.scratch, plan)?
            .ok_or_else(|| undescribable("a partition or a child lacks one of its columns"))
    }

    /// For a type that a transaction changes after it has written rows, and that no earlier description has.
    pub(super) fn check_fingerprints(&mut self, root: u32, found: &[(u32, u32)]) {
        let calls = |table: &Followed| !fingerprints::routines(&table.options).is_empty();
        self.definitions.fingerprinted(root, found, self.followed.get(&root).is_some_and(calls));
        if self.traces.has_altered(root, found) {
            self.note(root, &Note::Recopy(TYPES_CHANGED.into()));
        }
    }

    /// For what a transaction may do to a partition or a child, and undo before the table is next described.
    fn check_partition(&mut self, leaf: &Relation, root: u32) {
        if let Some(roots) = self.traces.filled.get_mut(&leaf.oid()) {
            roots.insert(root);
        }
        let Some(schema) = self.schema(root) else { return };
        let key = children::key_names(schema);
        if schema.key.contains(&ROW_NUMBER) {
            self.traces.numbered.insert((leaf.oid(), root, !children::has_key(leaf, &key)));
        } else if schema.is_keyed_by_child() && !children::has_key(leaf, &key) {
            self.note(root, &Note::Recopy(CHILDS_KEY_CHANGED.into()));
        } else if !identity::logs(leaf, &key) {
            self.note(
                root,
                &Note::Recopy("The replica identity of a partition did not cover the key.".into()),
            );
        }
    }

    pub(super) fn schema(&self, root: u32) -> Option<&Schema> {
        self.followed.get(&root)?.schema.as_ref()
    }

    /// For what the transaction's rows were sent under, and its commit may no longer show.
    pub(super) fn check_children(&mut self) {
        let mut kinship = std::mem::take(&mut self.kinship);
        let (parents, misrouted) = (kinship.take_parents(), kinship.take_misrouted(|leaf| self.roots(leaf)));
        self.kinship = kinship;
        for root in misrouted {
            if Relation::open(root).is_some_and(|root| root.kind() != b'p') {
                self.note(root, &Note::Recopy("A child came or went while it was being written to.".into()));
            }
        }
        parents.into_iter().for_each(|parent| self.forget_children(parent));
        if self.kinship.overlaps() {
            self.forget_plans();
        }
    }

    /// For a child whose key the transaction has changed and restored. The table has been described.
    pub(super) fn check_numbering(&mut self) {
        for (leaf, root, was_numbered) in std::mem::take(&mut self.traces.numbered) {
            let both = self.schema(root).zip(Relation::open(leaf));
            if both.is_some_and(|(schema, leaf)| children::is_numbered(root, schema, &leaf) != was_numbered) {
                self.note(root, &Note::Recopy(CHILDS_KEY_CHANGED.into()));
            }
        }
    }

    /// Has every table described, and every route planned, by the catalog that the next row is decoded under.
    #[cold]
    pub(super) fn forget_plans(&mut self) {
        self.routes = Routes::default();
        self.followed.values_mut().for_each(|table| table.schema = None);
    }

    /// Likewise for the tables that have gained or lost a child below this one.
    #[cold]
    pub(super) fn forget_children(&mut self, parent: u32) {
        self.routes = Routes::default();
        for root in self.roots(parent) {
            self.definitions.add(root);
            self.followed.entry(root).and_modify(|table| table.schema = None);
        }
    }
}
