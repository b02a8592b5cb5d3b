//! Turns decoded transactions into entries for the tables that are followed.
//!
//! It sees DDL as the catalog's invalidations, in commit order and with no event trigger, so it
//! cannot make a user's DDL fail. It only describes; what a difference means is the sidecar's call.

use std::time::Duration;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::WriteMode;
use bq_cdc_protocol::position::{Commit, Lsn};
use bq_cdc_protocol::rows::{Action, Note};
use bq_cdc_protocol::schema::Schema;
use rustc_hash::{FxHashMap, FxHashSet};

use super::outbox::Outbox;
use crate::describe::{self, Table};
use crate::pg::decoding::{Altered, Output};
use crate::pg::invalidation::{self, Stale};
use crate::pg::relation::Relation;
use crate::pg::row::{Origin, RowWriter, Tuple};
use crate::pg::{catalog, toast, transaction};
use crate::store::{Options, SourceTable};

struct Followed {
    id: TableId,
    is_mirror: bool,
    options: Options,
    /// The enum labels and composite types that it was last seen to depend on.
    renderings: Vec<u32>,
    /// As last sent, unless it may have changed since.
    schema: Option<Schema>,
    /// The last transaction that made a re-copy necessary.
    recopied_in: Lsn,
}

/// Where one relation's rows go. A partition can feed several tables.
struct Route {
    root: u32,
    table: TableId,
    writer: RowWriter,
}

pub struct Tracker {
    pub outbox: Outbox,
    followed: FxHashMap<u32, Followed>,
    /// By the relation that holds the rows; empty for one that is not replicated.
    routes: FxHashMap<u32, Vec<Route>>,
    /// Invalidated since the last commit that changed the catalog.
    touched: Stale,
    commit: Commit,
    ordinal: u64,
    /// The partitions that were empty when this transaction last attached them.
    fresh: Vec<u32>,
    /// Those of them that it then wrote to, with the tables that got the rows.
    filled: Vec<(u32, u32)>,
}

impl Tracker {
    pub fn new(outbox: Outbox) -> Self {
        let (followed, routes, touched, commit) = Default::default();
        Self { outbox, followed, routes, touched, commit, ordinal: 0, fresh: Vec::new(), filled: Vec::new() }
    }

    pub fn follow(&mut self, tables: Vec<SourceTable>) {
        let follow = |table: &SourceTable| {
            (
                table.relation,
                Followed {
                    id: table.id,
                    is_mirror: table.write_mode == WriteMode::CurrentState,
                    options: table.options.clone(),
                    renderings: Vec::new(),
                    schema: None,
                    recopied_in: Lsn(0),
                },
            )
        };
        self.followed = tables.iter().map(follow).collect();
        self.routes.clear();
        self.outbox.announce(tables.iter().map(|table| table.id).collect());
    }

    #[inline]
    fn take_invalidations(&mut self) {
        let Some(stale) = invalidation::take() else { return };
        self.routes.retain(|&leaf, routes| {
            !stale.covers(leaf) && !routes.iter().any(|route| stale.covers(route.root))
        });
        self.followed
            .iter_mut()
            .filter(|(root, _)| stale.covers(**root))
            .for_each(|(_, table)| table.schema = None);
        self.touched.everything |= stale.everything;
        self.touched.enums |= stale.enums;
        self.touched.relations.extend(stale.relations);
    }

    /// The followed tables that the relation is, or is a partition of.
    fn roots(&self, relation: u32) -> Vec<u32> {
        catalog::lineage(relation).into_iter().filter(|oid| self.followed.contains_key(oid)).collect()
    }

    fn note(&mut self, root: u32, note: &Note) {
        let Some(table) = self.followed.get_mut(&root) else { return };
        match note {
            Note::Recopy(_) if table.recopied_in == self.commit.lsn => return,
            Note::Recopy(_) => table.recopied_in = self.commit.lsn,
            Note::Stop(_) => {}
            Note::Schema(schema) => table.schema = Some(schema.clone()),
            Note::Altered { schema, makeup, .. } => {
                table.schema = Some(schema.clone());
                table.renderings = makeup.renderings.iter().map(|&(oid, _)| oid).collect();
            }
        }
        self.outbox.add(table.id, &self.commit, |entries| {
            entries.note(self.ordinal, note).unwrap_or_else(|error| pgrx::error!("{error}"));
        });
    }

    #[cold]
    fn plan_routes(&mut self, leaf: &Relation) -> Vec<Route> {
        if let Some(rewritten) = leaf.rewrites() {
            for root in self.roots(rewritten) {
                self.note(root, &Note::Recopy("ALTER TABLE rewrote its rows.".into()));
            }
            return Vec::new();
        }
        let roots = self.roots(leaf.oid());
        roots.into_iter().filter_map(|root| self.plan_route(leaf, root)).collect()
    }

    /// For what a transaction may do to a partition and undo before the table is next described.
    fn check_partition(&mut self, leaf: &Relation, root: u32) {
        if self.fresh.contains(&leaf.oid()) {
            self.filled.push((leaf.oid(), root));
        }
        let schema = self.followed.get(&root).and_then(|table| table.schema.as_ref());
        let key = schema.map(|schema| schema.key.iter().filter_map(|&attnum| schema.column(attnum)));
        if !describe::logs(
            leaf,
            &key.into_iter().flatten().map(|column| column.name.clone()).collect::<Vec<_>>(),
        ) {
            self.note(
                root,
                &Note::Recopy("The replica identity of a partition did not cover the key.".into()),
            );
        }
    }

    fn plan_route(&mut self, leaf: &Relation, root: u32) -> Option<Route> {
        if self.followed.get(&root)?.schema.is_none() {
            // Even a table that has become unfit is described, so that which rows are sent
            // never depends on when this decoder started.
            self.note(
                root,
                &Note::Schema(Table::open_unchecked(root)?.schema(&self.followed.get(&root)?.options)),
            );
        }
        if leaf.oid() != root {
            self.check_partition(leaf, root);
        }
        let table = self.followed.get(&root)?;
        let Some(writer) = RowWriter::new(leaf, table.schema.as_ref()?, Origin::Wal) else {
            pgrx::error!("{} lacks a column of the table that it is a partition of", leaf.qualified_name());
        };
        Some(Route { root, table: table.id, writer })
    }
}

impl Output for Tracker {
    /// A commit that new snapshots cannot see may still be waiting for a synchronous standby.
    /// Holding it back also means that any later snapshot contains all that has been sent.
    fn before_commit(&mut self, xid: u32) {
        let mut pause = Duration::from_millis(1);
        while !transaction::has_finished(xid) {
            self.outbox.pause(pause);
            pause = (pause * 2).min(Duration::from_millis(50));
        }
    }

    fn begin(&mut self, commit: Commit) {
        (self.commit, self.ordinal) = (commit, 0);
        self.fresh.clear();
        self.filled.clear();
    }

    #[inline]
    fn change(&mut self, relation: &Relation, action: Action, tuples: [Option<Tuple>; 2]) {
        self.take_invalidations();
        if !self.routes.contains_key(&relation.oid()) {
            let routes = self.plan_routes(relation);
            self.routes.insert(relation.oid(), routes);
        }
        for route in self.routes.get_mut(&relation.oid()).into_iter().flatten() {
            let write =
                |entries: &mut _| route.writer.write(entries, relation, (action, self.ordinal), tuples);
            self.outbox.add(route.table, &self.commit, write);
        }
        if toast::take_lost() {
            // A history has the value in an earlier row.
            let is_mirror = |root: &u32| self.followed.get(root).is_some_and(|table| table.is_mirror);
            for root in self.roots(relation.oid()).into_iter().filter(is_mirror).collect::<Vec<_>>() {
                self.note(
                    root,
                    &Note::Recopy("A rewrite moved a large value before its update was read.".into()),
                );
            }
        }
        self.ordinal += 1;
    }

    fn truncate(&mut self, relations: &[u32]) {
        let roots: FxHashSet<u32> = relations.iter().flat_map(|&relation| self.roots(relation)).collect();
        for root in roots {
            match self.followed.get(&root) {
                Some(table) if relations.contains(&root) => {
                    self.outbox.add(table.id, &self.commit, |entries| entries.truncate(self.ordinal));
                }
                _ => self.note(root, &Note::Recopy("One of its partitions was truncated.".into())),
            }
        }
        self.ordinal += 1;
    }

    fn attached(&mut self, relation: u32, was_empty: bool) {
        self.fresh.retain(|&fresh| fresh != relation);
        // Only a relation that exists, so that false messages cannot fill our memory.
        if was_empty && Relation::open(relation).is_some() {
            self.fresh.push(relation);
        }
    }

    fn commit(&mut self, altered: Altered) {
        self.take_invalidations();
        if altered == Altered::Nothing {
            return;
        }
        for (leaf, root) in std::mem::take(&mut self.filled) {
            if !self.roots(leaf).contains(&root) {
                self.note(root, &Note::Recopy("A partition came and went in one transaction.".into()));
            }
        }
        let touched = std::mem::take(&mut self.touched);
        let everything = touched.everything || altered == Altered::Comments;
        let depends =
            |table: &Followed| table.renderings.iter().any(|&oid| touched.enums || touched.covers(oid));
        let dependents =
            self.followed.iter().filter(|(_, table)| everything || depends(table)).map(|(&root, _)| root);
        let roots: FxHashSet<u32> =
            touched.relations.iter().flat_map(|&relation| self.roots(relation)).chain(dependents).collect();
        for root in roots {
            let note = match (Table::open(root), self.followed.get(&root)) {
                (Ok(table), Some(Followed { options, .. })) => Note::Altered {
                    schema: table.schema(options),
                    makeup: table.makeup(),
                    fresh: self.fresh.clone(),
                },
                (Err(refusal), _) => Note::Recopy(refusal.detail),
                (_, None) => continue,
            };
            self.note(root, &note);
        }
    }

    fn idle(&mut self) {
        self.outbox.rest();
    }
}
