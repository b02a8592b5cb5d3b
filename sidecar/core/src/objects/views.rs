//! What a table has in BigQuery that its rows do not depend on: a history's views and functions, and a
//! mirror's `max_staleness`.
//!
//! These are reconciled beside the table's delivery, which only says what it wants. So a failure here
//! shows as the table's error while its rows go on, and changes that pile up behind a rate limit become one.

use std::sync::Arc;

use bq_cdc_protocol::limits::MAX_VIEW_CHARACTERS;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::position::Position;

use super::definition::{History, Owner, Queries, base_table};
use crate::googlesql::history::Screen;
use crate::scheduler::Table;
use crate::state::compaction::Base;
use crate::state::shortcut::Shortcut;
use crate::state::{Physical, Views};

#[derive(Clone, PartialEq)]
pub enum Wanted {
    Queries(Arc<History>),
    Staleness { physical: String, seconds: Option<u64> },
}

/// What a history's queries depend on that changes without its delivery asking for others.
#[derive(Clone, PartialEq)]
pub struct Facets {
    pub screen: Screen,
    pub plain_since: Option<i64>,
    retain_s: Option<u64>,
    former_horizon: Option<i64>,
    is_compacted: bool,
    shortcut: Option<(Shortcut, Base)>,
}

impl Facets {
    pub fn of(table: &Table) -> Self {
        let intent = table.intent();
        table.state(|state| {
            let is_alike =
                || state.protections.as_ref().is_none_or(|seen| seen.are_alike(&state.layout.shown));
            let may_expire = || state.cautions.contains_key(&base_table(table).table);
            let shortcut = state.best_shortcut().filter(|_| is_alike() && !may_expire());
            Self {
                screen: Screen::of(state),
                plain_since: state.plain_since,
                retain_s: intent.retain_s,
                former_horizon: state.forgetting.former_horizon(intent.retain_s),
                is_compacted: intent.compact_every_s.is_some() || state.compaction.last.is_some(),
                shortcut: shortcut
                    .and_then(|shortcut| Some((shortcut.clone(), state.compaction.base.clone()?))),
            }
        })
    }

    /// `has_body` if `<name>_current` reads one already. It may not be allowed to change again.
    pub fn queries(&self, table: &Table, history: &History, has_body: bool) -> Queries {
        let mut history = history.clone();
        let model = &mut history.model;
        (model.screen, model.retain_s) = (self.screen.clone(), self.retain_s);
        model.plain_since = self.plain_since.map(|since| since.max(self.former_horizon.unwrap_or(since)));
        let body = (has_body || self.is_compacted).then(|| {
            let base = base_table(table);
            let short = self
                .shortcut
                .as_ref()
                .and_then(|(shortcut, held)| model.shortcut_view(&base, held, shortcut));
            short.filter(|query| !is_too_long(query)).unwrap_or_else(|| model.current_view())
        });
        Owner::of(table).queries(&table.public_table(), &history, body)
    }

    /// Comes before the body gets its query. False if these facets are out of date, and must not be served.
    pub fn begin_serving(&self, table: &Table) -> bool {
        let Some((shortcut, _)) = &self.shortcut else { return true };
        table.edit(|state| {
            let is_right = state.is_right(shortcut);
            let served = &mut state.compaction.shortcuts.served;
            served.extend((is_right && !served.contains(shortcut)).then(|| shortcut.clone()));
            is_right
        })
    }

    /// The body has their query, or there is none.
    pub fn finish_serving(&self, table: &Table) {
        let served = Vec::from_iter(self.shortcut.iter().map(|(shortcut, _)| shortcut.clone()));
        if table.state(|state| state.compaction.shortcuts.served != served) {
            table.edit(|state| state.compaction.shortcuts.served = served);
        }
    }
}

pub fn is_too_long(query: &str) -> bool {
    query.chars().count() > MAX_VIEW_CHARACTERS
}

/// Records how an attempt to make what is wanted has ended.
pub fn report(table: &Table, problem: Option<Problem>) {
    let lack = if table.is_mirror() { "max_staleness cannot be set" } else { "its queries cannot be made" };
    let explain = |problem: Problem| Problem {
        message: format!("rows arrive, but {lack}: {}", problem.message),
        ..problem
    };
    let (before, now) =
        (table.state(|state| state.views.clone()), Views { pending: false, problem: problem.map(explain) });
    match (&before.problem, &now.problem) {
        (None, Some(problem)) => table.log("error", &problem.message),
        (Some(_), None) => table.log("recovered", "The last error is over."),
        _ => {}
    }
    if before != now {
        table.edit(|state| state.views = now);
    }
}

/// Whether a baseline from the middle of the table's copy could be served once it has this `max_staleness`.
pub fn could_serve_a_partial_copy(table: &Table, name: &str, seconds: Option<u64>) -> bool {
    table.state(|state| {
        let was_copied =
            |physical: &&Physical| physical.since == Position::default() && state.copied_rows > 0;
        let physical = state.physical.as_ref().filter(|physical| physical.name == name).filter(was_copied);
        physical.is_some_and(|physical| physical.max_staleness_s.unwrap_or(0) < seconds.unwrap_or(0))
    })
}

/// The statement that gives a mirror's table this `max_staleness`, unless it has that. It is DDL, since
/// the REST API accepts the option and drops it.
pub fn begin_staleness(table: &Table, name: &str, seconds: Option<u64>) -> Option<String> {
    let physical = table.state(|state| state.physical.clone())?;
    if physical.name != name || physical.max_staleness_s == seconds {
        return None;
    }
    // No option has this value, so after a crash the statement is run whatever is wanted then.
    table.edit(|state| state.set_staleness(name, Some(u32::MAX.into())));
    let value = seconds.map_or("NULL".into(), |seconds| format!("INTERVAL {seconds} SECOND"));
    Some(format!("ALTER TABLE {} SET OPTIONS (max_staleness = {value})", table.object(name).quoted()))
}

/// That statement has succeeded.
pub fn finish_staleness(table: &Table, name: &str, seconds: Option<u64>) {
    table.edit(|state| state.set_staleness(name, seconds));
}
