//! What a table has in BigQuery that its rows do not depend on: a history's views and function, and a
//! mirror's `max_staleness`.
//!
//! These are reconciled beside the table's delivery, which only says what it wants. So a failure here
//! shows as the table's error while its rows go on, and changes that pile up behind a rate limit become one.

use std::sync::Arc;

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::position::Position;

use super::definition::{History, Owner, Queries};
use crate::googlesql::history::Screen;
use crate::scheduler::Table;
use crate::state::{Physical, TableState, Views};

#[derive(Clone, PartialEq)]
pub enum Wanted {
    Queries(Arc<History>),
    Staleness { physical: String, seconds: Option<u64> },
}

/// What a history's queries depend on that changes without its delivery asking for others.
#[derive(PartialEq)]
pub struct Facets {
    pub screen: Screen,
    pub plain_since: Option<i64>,
}

impl Facets {
    pub fn of(state: &TableState) -> Self {
        Self { screen: Screen::of(state), plain_since: state.plain_since }
    }

    pub fn queries(&self, table: &Table, history: &History) -> Queries {
        let mut history = history.clone();
        (history.model.screen, history.model.plain_since) = (self.screen.clone(), self.plain_since);
        Owner::of(table).queries(&table.public_table(), &history)
    }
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
