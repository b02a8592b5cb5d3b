//! What a base table needs next.

use bq_cdc_bigquery_types::{Field, Mode, Table as Object};
use bq_cdc_protocol::position::Lsn;

use crate::layout::{DELETED, named_field, shown_field};
use crate::state::compaction::{Base, Column, State};

/// Where the part of the history that a job reads begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Since {
    /// `None` takes in the generation's copy.
    pub commit: Option<Lsn>,
    /// None of the rows has an earlier time. Microseconds since 2000.
    pub oldest: i64,
}

/// What a job makes the table's rows from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The history alone, from a copy or a TRUNCATE on.
    History(Since),
    /// The base table's own rows, and the changes since if there are any.
    Base(Option<Since>),
}

/// Each is one job, and none can leave the base table with a part of its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Applies changes to the rows that are there.
    Merge,
    /// Replaces the rows, and keeps the table with all that users have set on it.
    Refill,
    /// Fills a table beside it, which [`super::rebuild`] then puts in its place.
    Rebuild,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub action: Action,
    pub source: Source,
    /// The next watermark.
    pub before: Lsn,
}

impl Step {
    pub fn starts_over(&self) -> bool {
        matches!(self.source, Source::History(Since { commit: None, .. }))
    }
}

/// The newest generation, whose copy is complete, and the base table as it should be and as it is.
pub struct Situation<'a> {
    pub goal: &'a Base,
    pub snapshot_time: i64,
    pub acknowledged: Lsn,
    pub wanted: &'a Object,
    pub actual: Option<&'a Object>,
}

/// `None` if no job is needed. The backlog must have entered the generation.
pub fn next(state: &State, now: &Situation) -> Option<Step> {
    let stored = &state.backlog;
    // After a restart the table's acknowledged LSN is behind for a while.
    let before = now.acknowledged.max(stored.watermark);
    let reshape =
        needs_rebuild(state, now).then_some(Action::Rebuild).or_else(|| refill(state.base.as_ref(), now));
    if !state.base.as_ref().is_some_and(|base| serves(base, now)) {
        // A commit can be older than the snapshot that lacks it.
        let oldest = stored.oldest.unwrap_or(i64::MAX).min(now.snapshot_time);
        let source = Source::History(Since { commit: None, oldest });
        return Some(Step { action: reshape.unwrap_or(Action::Refill), source, before });
    }
    let Some(backlog) = stored.commits.filter(|backlog| backlog.first < before) else {
        return reshape.map(|action| Step { action, source: Source::Base(None), before });
    };
    let since = |commit| Since { commit: Some(commit), oldest: backlog.oldest };
    let (action, source) = match backlog.truncated.filter(|&at| at < before) {
        Some(at) => (Action::Refill, Source::History(since(at))),
        None => (Action::Merge, Source::Base(Some(since(stored.watermark)))),
    };
    Some(Step { action: reshape.unwrap_or(action), source, before })
}

/// Whether the base table has the values of all columns that had any, and nobody has taken one away.
fn serves(base: &Base, &Situation { goal, actual, .. }: &Situation) -> bool {
    let Some(actual) = actual else { return false };
    let is_there = |old: &Column| {
        named_field(actual, &old.name)
            .is_some_and(|it| has_same_type(it, &shown_field(&old.name, old.bq_type, old.native)))
    };
    base.gives(goal) && goal.columns.iter().filter_map(|new| base.column(new.attnum)).all(is_there)
}

fn has_same_type(one: &Field, other: &Field) -> bool {
    one.type_name == other.type_name && (one.mode == Mode::Repeated) == (other.mode == Mode::Repeated)
}

/// Whether the table cannot be given today's columns and layout in place.
fn needs_rebuild(state: &State, &Situation { goal, wanted, actual, .. }: &Situation) -> bool {
    let Some(actual) = actual else { return true };
    let is_retyped = |new: &Field| named_field(actual, &new.name).is_some_and(|old| !has_same_type(old, new));
    let is_lost = |(attnum, name): &(i16, String)| goal.column(*attnum).is_none_or(|new| new.name != *name);
    let is_stray = |old: &Field| wanted.fields.iter().all(|new| new.name != old.name);
    actual.partitioning != wanted.partitioning
        || actual.fields.iter().any(Field::is_collated)
        || !goal.has_soft_deletes && named_field(actual, DELETED).is_some()
        || state.names.iter().any(is_lost)
        || state.base.is_none() && actual.fields.iter().any(is_stray)
        || wanted.fields.iter().any(is_retyped)
}

/// A new column takes that unless its values are NULL, which is all that comes with a patch.
fn refill(base: Option<&Base>, &Situation { goal, actual, .. }: &Situation) -> Option<Action> {
    let needs_filling = |new: &Column| {
        base.is_some_and(|base| base.column(new.attnum).is_none())
            && (new.default.is_some()
                || actual.is_some_and(|actual| named_field(actual, &new.name).is_some()))
    };
    goal.columns.iter().any(needs_filling).then_some(Action::Refill)
}

#[cfg(test)]
mod tests {
    use bq_cdc_protocol::types::Type;

    use super::*;
    use crate::state::backlog::Commits;

    fn base(generation: u64, columns: &[(i16, &str)]) -> Base {
        let column = |&(attnum, name): &(i16, &str)| Column {
            attnum,
            name: name.into(),
            bq_type: Type::Int64,
            default: None,
            native: None,
        };
        Base { generation, columns: columns.iter().map(column).collect(), has_soft_deletes: false }
    }

    fn object(base: &Base) -> Object {
        let field = |column: &Column| Field::new(&column.name, column.bq_type.name(), Mode::Nullable);
        Object { fields: base.columns.iter().map(field).collect(), ..Default::default() }
    }

    fn usual() -> Base {
        base(0, &[(1, "id"), (2, "a")])
    }

    fn step(state: &State, goal: &Base, actual: Option<&Object>, acknowledged: u64) -> Option<Step> {
        next(
            state,
            &Situation {
                goal,
                snapshot_time: 500,
                acknowledged: Lsn(acknowledged),
                wanted: &object(goal),
                actual,
            },
        )
    }

    fn compacted(backlog: Option<(u64, Option<u64>)>) -> State {
        let mut state = State { base: Some(usual()), names: usual().names(), ..Default::default() };
        state.backlog.watermark = Lsn(100);
        state.backlog.commits =
            backlog.map(|(first, cut)| Commits { first: Lsn(first), oldest: 700, truncated: cut.map(Lsn) });
        state
    }

    fn since(commit: u64) -> Since {
        Since { commit: Some(Lsn(commit)), oldest: 700 }
    }

    #[test]
    fn only_delivered_commits_call_for_a_job() {
        let at = |backlog, acknowledged| {
            let step = step(&compacted(backlog), &usual(), Some(&object(&usual())), acknowledged)?;
            assert_eq!(step.before, Lsn(acknowledged));
            Some((step.action, step.source))
        };
        let merge = Some((Action::Merge, Source::Base(Some(since(100)))));
        assert_eq!(at(None, 900), None);
        assert_eq!(at(Some((150, None)), 150), None);
        assert_eq!(at(Some((150, None)), 151), merge);
        assert_eq!(at(Some((150, Some(200))), 200), merge);
        assert_eq!(at(Some((150, Some(200))), 201), Some((Action::Refill, Source::History(since(200)))));
    }

    #[test]
    fn a_rebuild_reads_from_the_older_of_copy_and_commits_and_never_goes_back() {
        let mut state = compacted(None);
        for (commit, oldest) in [(None, 500), (Some(700), 500), (Some(300), 300)] {
            state.backlog.oldest = commit;
            let source = Source::History(Since { commit: None, oldest });
            let expected = Step { action: Action::Rebuild, source, before: Lsn(100) };
            assert_eq!(step(&state, &usual(), None, 40), Some(expected));
        }
    }

    #[test]
    fn a_changed_table_gets_the_least_that_mends_it() {
        let (state, actual) = (compacted(None), object(&usual()));
        let mend = |goal: &Base, actual: &Object| {
            step(&state, goal, Some(actual), 900).map(|step| (step.action, step.starts_over()))
        };
        let mut wider = base(0, &[(1, "id"), (2, "a"), (3, "b")]);
        assert_eq!(mend(&wider, &actual), None);
        assert_eq!(mend(&usual(), &object(&wider)), None, "a column that a user has added");
        wider.columns[2].default = Some("1".into());
        assert_eq!(mend(&wider, &actual), Some((Action::Refill, false)));
        assert_eq!(mend(&wider, &object(&wider)), Some((Action::Refill, false)), "after a job that failed");
        assert_eq!(mend(&Base { generation: 1, ..usual() }, &actual), Some((Action::Refill, true)));
        assert_eq!(mend(&usual(), &object(&base(0, &[(1, "id")]))), Some((Action::Refill, true)));
        for columns in
            [&[(1, "id")][..], &[(1, "id"), (2, "A")], &[(1, "a"), (2, "id")], &[(1, "id"), (3, "a")]]
        {
            assert_eq!(mend(&base(0, columns), &actual), Some((Action::Rebuild, false)), "{columns:?}");
        }
        let clustered = Object { clustering: vec!["a".into()], ..actual };
        assert_eq!(mend(&usual(), &clustered), None);
    }

    #[test]
    fn a_table_of_unknown_contents_is_judged_by_its_columns() {
        let action =
            |goal| step(&State::default(), &goal, Some(&object(&usual())), 9).map(|step| step.action);
        assert_eq!(action(usual()), Some(Action::Refill));
        assert_eq!(action(base(0, &[(1, "id")])), Some(Action::Rebuild));
        let mut retyped = usual();
        retyped.columns[1].bq_type = Type::String;
        assert_eq!(action(retyped), Some(Action::Rebuild));
    }
}
