//! Decides what becomes of a change to a table that has a row filter, or whose reader lacks a right.
//!
//! A history recovers by counting rows, so a replay must give the same rows for what was sent
//! before. A commit is therefore judged by the filter that held when it committed, whatever holds
//! now. Where that filter fails, nothing from there on has been sent, and the table stops. The
//! filters that replace it then get their turn, oldest first, which is again the same on every replay.

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::rows::Action;
use rustc_hash::FxHashMap;

use crate::pg::relation::Relation;
use crate::pg::row::Tuple;
use crate::pg::watchdog::{self, Offence, Suspect};
use crate::pg::{catalog, text};
use crate::source::filter::{self, RowFilter};
use crate::source::refusal::Refusal;
use crate::store::options::Filter;
use crate::store::{FilterFault, Former};

/// Tells where the transactions that replaced filters committed.
pub struct Replacements {
    /// Where this decoder began to read: before the first write of every transaction that it replays.
    restart: Lsn,
    /// `None` until the commit has been read.
    commits: FxHashMap<u32, Option<Lsn>>,
}

impl Replacements {
    pub fn new(restart: Lsn) -> Self {
        Self { restart, commits: FxHashMap::default() }
    }

    pub fn expect(&mut self, former: &Former) {
        self.commits.entry(former.replaced_by).or_default();
    }

    #[inline]
    pub fn read_commit(&mut self, xid: u32, position: Lsn) {
        if let Some(commit) = self.commits.get_mut(&xid) {
            commit.get_or_insert(position);
        }
    }

    #[inline]
    pub fn is_one(&self, xid: u32) -> bool {
        self.commits.contains_key(&xid)
    }

    /// `None` if the filter still holds at the commit that is being decoded.
    fn replaced(&self, former: &Former) -> Option<Lsn> {
        let read = self.commits.get(&former.replaced_by).copied().flatten();
        read.or((former.replaced_at < self.restart).then_some(Lsn(0)))
    }
}

/// A table's filters.
pub struct Filters<'a> {
    pub table: TableId,
    pub faults: &'a [FilterFault],
    pub former: &'a [Former],
    pub present: Option<&'a Filter>,
}

impl Filters<'_> {
    pub fn has_any(&self) -> bool {
        self.present.is_some() || self.former.iter().any(|former| former.filter.is_some())
    }

    /// The filters to try, for a transaction whose first write is at `began`. The last index is the present one.
    pub fn turns(&self, replacements: &Replacements, began: Lsn) -> impl Iterator<Item = usize> + use<> {
        let holding = self
            .former
            .iter()
            .rposition(|former| replacements.replaced(former).is_some())
            .map_or(0, |last| last + 1);
        // Its rows are decoded under the catalog of when they were written, which may lack the new filter's functions.
        let overlapped =
            holding.checked_sub(1).filter(|&last| replacements.replaced(&self.former[last]) > Some(began));
        std::iter::once(holding).chain(overlapped).chain(holding + 1..=self.former.len())
    }

    /// The turns of the filters that never judged this relation's rows.
    pub fn passing_over(&self, leaf: &Relation) -> Vec<usize> {
        let holds_leaf = |part: &u32| catalog::lineage(leaf.oid()).contains(part);
        (0..)
            .zip(self.former)
            .filter(|(_, former)| former.passes_over.iter().any(holds_leaf))
            .map(|(turn, _)| turn)
            .collect()
    }

    /// What the filter did to an earlier decoder, if that keeps it from this change.
    fn offence(&self, filter: &Filter, change: (Lsn, u64)) -> Option<Offence> {
        let applies = |fault: &&FilterFault| {
            fault.filter == filter.id
                && fault.from.is_some_and(|from| from <= change)
                && fault.until.is_none_or(|until| change.0 < until)
        };
        self.faults.iter().find(applies).map(|fault| fault.offence)
    }

    fn get(&self, turn: usize) -> Option<&Filter> {
        self.former.get(turn).map_or(self.present, |former| former.filter.as_ref())
    }
}

/// A filter for one relation's changes.
struct Evaluator {
    row_filter: RowFilter,
    /// Why it cannot judge old rows.
    insufficient_identity: Option<Refusal>,
}

pub struct Outcome {
    /// The change as it is to be sent, if at all.
    pub action: Option<Action>,
    /// Whether a filter other than the present one decided.
    pub is_outdated: bool,
}

/// For one relation that holds rows of one table. It must be made anew when either is invalidated.
pub struct Filtering {
    root: u32,
    /// Why the table may not be read, by the catalog of the moment being decoded.
    pub denial: Option<Refusal>,
    /// See [`Filters::passing_over`].
    skipped: Vec<usize>,
    /// By turn, made when first needed.
    evaluators: FxHashMap<usize, Result<Evaluator, Refusal>>,
}

impl Filtering {
    pub fn new(root: u32, denial: Option<Refusal>, skipped: Vec<usize>) -> Self {
        Self { root, denial, skipped, evaluators: FxHashMap::default() }
    }

    /// If no filter can judge the change, the refusal is that of the newest. `change` is its commit and its ordinal.
    pub fn evaluate(
        &mut self,
        filters: &Filters,
        turns: impl Iterator<Item = usize>,
        leaf: &Relation,
        change: (Lsn, u64),
        (action, tuples): (Action, [Option<Tuple>; 2]),
    ) -> Result<Outcome, Refusal> {
        let mut failure = None;
        for turn in turns {
            if self.skipped.contains(&turn) {
                continue;
            }
            let is_outdated = turn < filters.former.len();
            let Some(filter) = filters.get(turn) else {
                return Ok(Outcome { action: Some(action), is_outdated });
            };
            watchdog::suspect(Suspect { table: filters.table, filter: filter.id, change: Some(change) });
            let outcome = match filters.offence(filter, change) {
                Some(offence) => Err(filter::offended(self.root, offence)),
                None => match self
                    .evaluators
                    .entry(turn)
                    .or_insert_with(|| Evaluator::new(self.root, filter, leaf))
                {
                    Ok(evaluator) => evaluator.evaluate(leaf, action, tuples),
                    Err(refusal) => Err(refusal.clone()),
                },
            };
            match outcome {
                Ok(action) => return Ok(Outcome { action, is_outdated }),
                Err(refusal) => failure = failure.filter(|_| is_outdated).or(Some(refusal)),
            }
        }
        Err(failure.map_or_else(Refusal::dropped, |refusal| self.with_last_resort(refusal)))
    }

    /// A change is judged by the catalog of its commit, so what is mended afterwards may not help it.
    fn with_last_resort(&self, mut refusal: Refusal) -> Refusal {
        if let Some(root) = Relation::open(self.root) {
            let table = text::literal(&root.qualified_name());
            refusal.hint += &format!(
                " If it stays stopped, copy it without the waiting changes: SELECT bq_cdc.resync({table});"
            );
        }
        refusal
    }
}

impl Evaluator {
    fn new(root: u32, filter: &Filter, leaf: &Relation) -> Result<Self, Refusal> {
        let root = Relation::open(root).ok_or_else(Refusal::dropped)?;
        Ok(Self {
            row_filter: RowFilter::new(&root, filter, leaf)?,
            insufficient_identity: filter::check_identity(&root, filter, leaf).err(),
        })
    }

    fn evaluate(
        &mut self,
        leaf: &Relation,
        action: Action,
        [old, new]: [Option<Tuple>; 2],
    ) -> Result<Option<Action>, Refusal> {
        if let Some(insufficient_identity) =
            self.insufficient_identity.as_ref().filter(|_| action != Action::Insert)
        {
            return Err(insufficient_identity.clone());
        }
        let is_in = action != Action::Delete && self.row_filter.passes(leaf, new, old)?;
        let was_in = match (action, old) {
            (Action::Insert, _) => false,
            // It has left the identity's columns alone, and so those of the filter.
            (Action::Update, None) => is_in,
            _ => self.row_filter.passes(leaf, old, None)?,
        };
        Ok(match (was_in, is_in) {
            (true, true) => Some(Action::Update),
            (true, false) => Some(Action::Delete),
            (false, true) => Some(Action::Insert),
            (false, false) => None,
        })
    }
}
