//! Decides the jobs that delete from a history, and records what becomes of them.
//!
//! They are claimed as a compaction's are, and so never run beside one. They delete only what lies before
//! [`Bounds::before`]: recovery counts the rows past a lane's stored watermark, and a base table needs those past its own.

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::schema::Schema;
use tracing::warn;

use super::base_table;
use super::plan::{complete_generation, digest};
use crate::googlesql::history::{AsOf, Model};
use crate::objects::definition::History;
use crate::scheduler::Table;
use crate::state::TableState;
use crate::state::compaction::Claim;
use crate::state::forgetting::{Forgetting, Trimming};

#[derive(Clone, Copy, PartialEq)]
pub enum Chore {
    Retention,
    Erasure,
}

/// The part of a history that a job may change. The table's record must be stored once more before that starts.
pub struct Bounds {
    pub model: Model,
    pub before: AsOf,
    pub(super) state: TableState,
    pub(super) schema: Schema,
}

impl Bounds {
    pub fn of(table: &Table) -> Result<Self, Problem> {
        // In this order: the state knows every commit before that position.
        let (acknowledged, state) = (table.acknowledged_lsn(), table.state(TableState::clone));
        let (generation, _) = complete_generation(&state, false)?;
        let backlog = &state.compaction.backlog;
        let lost = || Problem::new("the table has just been copied again", "It goes on after that.");
        let lsn = match &state.compaction.base {
            Some(base) if base.generation != generation => return Err(lost()),
            Some(_) if backlog.generation == generation && backlog.commits.is_some() => backlog.watermark,
            _ => acknowledged.max(Lsn(1)),
        };
        let model = History::of(table, &state).ok_or_else(lost)?.model;
        let schema = state.run.as_ref().ok_or_else(lost)?.schema.clone();
        Ok(Self { model, before: AsOf { generation, lsn }, state, schema })
    }
}

/// Whether the base table lacks changes from before this time.
pub fn holds_back(state: &TableState, horizon: i64) -> bool {
    let compaction = &state.compaction;
    compaction.base.as_ref().is_some_and(|base| {
        Some(base.generation) != state.generation
            || compaction.backlog.commits.is_some_and(|commits| commits.oldest <= horizon)
    })
}

pub fn claim(state: &mut TableState, sql: &str, now_ms: u64) {
    state.compaction.claim =
        Some(Claim { digest: digest(sql), started_ms: now_ms, forgets: true, ..Claim::default() });
}

/// Claims the job of `retain`, and gives its statements. `has_deleted_rows` is about the base table.
pub fn claim_trimming(
    table: &Table,
    bounds: &Bounds,
    (retain_s, horizon): (u64, i64),
    has_deleted_rows: bool,
    now_ms: u64,
) -> String {
    let base = has_deleted_rows.then(|| base_table(table));
    let sql = bounds.model.trimming(bounds.before, (retain_s, horizon), base.as_ref());
    table.edit(|state| {
        if let Some(former) = state.forgetting.former_horizon(Some(retain_s)) {
            state.note_break(former);
        }
        state.forgetting.trimming = Some(Trimming { retain_s, horizon, has_succeeded: false });
        claim(state, &sql, now_ms);
    });
    sql
}

pub fn finish_trimming(table: &Table) {
    table.edit(|state| state.forgetting.trimming.iter_mut().for_each(|last| last.has_succeeded = true));
}

/// Records how a round has ended.
pub fn conclude(table: &Table, chore: Chore, problem: Option<Problem>) {
    let (event, what) = match chore {
        Chore::Retention => ("retention_failed", "its old versions cannot be deleted"),
        Chore::Erasure => ("erasure_failed", "an erasure is not done"),
    };
    let problem =
        problem.map(|problem| Problem { message: format!("{what}: {}", problem.message), ..problem });
    let before = table.edit(|state| {
        let Forgetting { retention_failure, erasure_failure, .. } = &mut state.forgetting;
        std::mem::replace(
            if chore == Chore::Retention { retention_failure } else { erasure_failure },
            problem.clone(),
        )
    });
    match (before, problem) {
        (None, Some(problem)) => table.log(event, problem.message),
        (Some(_), Some(problem)) => warn!(error = ?problem.message, "cannot forget"),
        (_, None) => {}
    }
}
