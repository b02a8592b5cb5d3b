//! Turns decoded transactions into entries for the tables that are followed.
//!
//! It sees DDL as the catalog's invalidations, in commit order and with no event trigger, so it
//! cannot make a user's DDL fail. It only describes; what a difference means is the sidecar's call.

use std::ops::Range;
use std::time::Duration;

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::position::{Commit, Lsn};
use bq_cdc_protocol::rows::{Action, Note};
use rustc_hash::{FxHashMap, FxHashSet};

use super::followed::{Followed, Route};
use super::gate::Replacements;
use super::outbox::Outbox;
use crate::describe::{self, Table};
use crate::failover;
use crate::pg::decoding::{Altered, Output};
use crate::pg::invalidation::{self, Stale};
use crate::pg::relation::Relation;
use crate::pg::row::{Origin, RowWriter, Tuple};
use crate::pg::{catalog, process, shared, toast, transaction};
use crate::store::Store;

const OPTIONS_CHANGED: &str = "Its options changed.";

pub struct Tracker {
    pub outbox: Outbox,
    store: Store,
    /// The epoch that `followed` is at least as new as.
    epoch: Option<u64>,
    followed: FxHashMap<u32, Followed>,
    replacements: Replacements,
    /// By the relation that holds the rows; empty for one that is not replicated.
    routes: FxHashMap<u32, Vec<Route>>,
    /// Invalidated since the last commit that changed the catalog.
    touched: Stale,
    /// The standbys that may take over have the WAL at least this far.
    horizon: Lsn,
    commit: Commit,
    /// Where the transaction first wrote.
    began: Lsn,
    ordinal: u64,
    /// The partitions that were empty when this transaction last attached them.
    fresh: Vec<u32>,
    /// Those of them that it then wrote to, with the tables that got the rows.
    filled: Vec<(u32, u32)>,
}

impl Tracker {
    /// `restart` is where the reading of the WAL begins.
    pub fn new(outbox: Outbox, store: Store, restart: Lsn) -> Self {
        let (epoch, followed, routes, touched, commit, began, ordinal, fresh, filled) = Default::default();
        let replacements = Replacements::new(restart);
        Self {
            outbox,
            store,
            epoch,
            followed,
            replacements,
            routes,
            touched,
            horizon: Lsn(0),
            commit,
            began,
            ordinal,
            fresh,
            filled,
        }
    }

    /// Takes up the configuration if it has changed. Only between transactions.
    #[inline]
    pub fn follow(&mut self) {
        let epoch = shared::epoch(process::database());
        if self.epoch.replace(epoch) == Some(epoch) {
            return;
        }
        let Some(tables) = invalidation::between_decoding(|| Followed::all(self.store)) else {
            process::exit()
        };
        tables
            .iter()
            .flat_map(|(_, table)| &table.former)
            .for_each(|former| self.replacements.expect(former));
        self.outbox.announce(tables.iter().map(|(_, table)| table.id).collect());
        self.followed = tables.into_iter().collect();
        self.routes.clear();
    }

    #[inline]
    fn is_replicated(&mut self, position: Lsn) -> bool {
        if self.horizon < position {
            self.horizon = failover::horizon();
        }
        self.horizon >= position
    }

    #[inline]
    fn take_invalidations(&mut self) {
        let Some(stale) = invalidation::take() else { return };
        self.routes.retain(|&leaf, routes| {
            let is_stale = |route: &Route| {
                stale.covers(route.root) || stale.rights || stale.enums && route.gate.is_some()
            };
            !stale.covers(leaf) && !routes.iter().any(is_stale)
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
            Note::Stop(_) => table.stopped_in = self.commit.lsn,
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
        let Some(writer) = RowWriter::new(leaf, table.schema.as_ref()?, &table.options, Origin::Wal) else {
            pgrx::error!("{} lacks a column of the table that it is a partition of", leaf.qualified_name());
        };
        Some(Route { root, table: table.id, writer, gate: table.gate(Relation::open(root)?) })
    }

    /// A change to a relation that has a gate on any of its routes.
    #[cold]
    fn change_gated(&mut self, relation: &Relation, action: Action, tuples: [Option<Tuple>; 2]) {
        let mut notes = Vec::new();
        for route in self.routes.get_mut(&relation.oid()).into_iter().flatten() {
            let (Some(gate), Some(table)) = (&mut route.gate, self.followed.get(&route.root)) else {
                continue;
            };
            if table.stopped_in == self.commit.lsn {
                continue;
            }
            let filters = table.filters();
            let verdict = match gate.denial.as_ref().filter(|_| self.commit.lsn >= table.readable_at) {
                Some(denial) => Err(denial.clone()),
                None => gate.judge(
                    &filters,
                    filters.turns(&self.replacements, self.began),
                    relation,
                    (action, tuples),
                ),
            };
            match verdict {
                Ok(verdict) => {
                    if let Some(action) = verdict.action {
                        let write = |entries: &mut _| {
                            route.writer.write(entries, relation, (action, self.ordinal), tuples)
                        };
                        self.outbox.add(route.table, &self.commit, write);
                    }
                    // The sidecar heeds this only if the newest copy lacks the commit.
                    if verdict.is_outdated && table.recopied_in != self.commit.lsn {
                        notes.push((route.root, Note::Recopy(OPTIONS_CHANGED.into())));
                    }
                }
                Err(refusal) => {
                    let message = format!("cannot send the table's changes: {}", refusal.detail);
                    notes.push((route.root, Note::Stop(Problem::new(message, refusal.hint))));
                }
            }
        }
        notes.iter().for_each(|(root, note)| self.note(*root, note));
    }
}

impl Output for Tracker {
    /// A commit that new snapshots cannot see may still be waiting for a synchronous standby.
    /// Holding it back also means that any later snapshot contains all that has been sent.
    fn before_commit(&mut self, xid: u32, record: Range<Lsn>) {
        let mut pause = Duration::from_millis(1);
        while !transaction::has_finished(xid) || !self.is_replicated(record.end) {
            self.outbox.pause(pause);
            pause = (pause * 2).min(Duration::from_millis(50));
        }
        // A transaction that changes options has raised the epoch by now, so its own rows obey them.
        self.follow();
        self.replacements.read_commit(xid, record.start);
    }

    fn begin(&mut self, commit: Commit, began: Lsn) {
        (self.commit, self.began, self.ordinal) = (commit, began, 0);
        self.fresh.clear();
        self.filled.clear();
    }

    #[inline]
    fn change(&mut self, relation: &Relation, action: Action, tuples: [Option<Tuple>; 2]) {
        self.take_invalidations();
        let routes = match self.routes.get_mut(&relation.oid()) {
            Some(routes) => routes,
            None => {
                let routes = self.plan_routes(relation);
                self.routes.entry(relation.oid()).or_insert(routes)
            }
        };
        let mut is_gated = false;
        for route in routes {
            if route.gate.is_some() {
                is_gated = true;
                continue;
            }
            let write =
                |entries: &mut _| route.writer.write(entries, relation, (action, self.ordinal), tuples);
            self.outbox.add(route.table, &self.commit, write);
        }
        if is_gated {
            self.change_gated(relation, action, tuples);
        }
        if toast::take_lost() {
            // A history has the value in an earlier row, unless a filter kept that out.
            let lacks_it = |root: &u32| {
                self.followed.get(root).is_some_and(|table| table.is_mirror || table.options.filter.is_some())
            };
            for root in self.roots(relation.oid()).into_iter().filter(lacks_it).collect::<Vec<_>>() {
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
        if self.replacements.is_one(self.commit.xid) {
            // A copy may have begun just before this commit, unknown to whoever asked for the next.
            let is_altered =
                |table: &Followed| table.former.iter().any(|former| former.replaced_by == self.commit.xid);
            let roots: Vec<u32> =
                self.followed.iter().filter(|(_, table)| is_altered(table)).map(|(&root, _)| root).collect();
            roots.into_iter().for_each(|root| self.note(root, &Note::Recopy(OPTIONS_CHANGED.into())));
        }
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
                    makeup: table.makeup(options),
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
