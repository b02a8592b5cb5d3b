//! Decides a table's next compaction, and records what becomes of it.

use bq_cdc_bigquery_types::Table as Object;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::position::Lsn;
use sha2::{Digest, Sha256};
use tracing::warn;

use super::statements::Statements;
use super::step::{self, Action, Situation};
use crate::layout::key_prefix;
use crate::objects::definition::{self, History, Owner, base_table};
use crate::scheduler::Table;
use crate::state::TableState;
use crate::state::compaction::{Base, Claim, Event};
use crate::state::shortcut::{Shortcut, Shortcuts, day_of};

/// A label on the base table: a recent job's number, for a server that has none stored. BigQuery
/// forgets jobs after six months, so counting from zero might find a free id while a later job runs.
const RECENT_JOB: &str = "bq_cdc_job";
/// The label moves in steps, since a table may change only so often.
const RECENT_JOB_STEP: u64 = 16;

/// What is to be done, as of one moment of the table's state.
pub struct Plan {
    pub goal: Base,
    pub wanted: Object,
    /// Its job is claimed, and has yet to be [worded](Event::Worded).
    pub work: Option<Statements>,
}

pub fn digest(text: &str) -> String {
    const_hex::encode(&Sha256::digest(text)[..16])
}

pub fn handle(table: &Table, event: Event) {
    table.edit(|state| state.compaction.handle(event));
}

pub fn check_running(table: &Table) -> Result<(), Problem> {
    let intent = table.intent();
    if intent.paused || table.is_forked() {
        Err(Problem::new("the table is paused", "Call bq_cdc.resume."))
    } else if intent.polling.is_some() {
        Err(Problem::new("a polled table cannot be compacted", "Add it with write_mode => 'current_state'."))
    } else {
        Ok(())
    }
}

/// The generation to compact, and the time of its copy.
pub(super) fn complete_generation(state: &TableState, needs_key: bool) -> Result<(u64, i64), Problem> {
    let run = state.complete_generation().and(state.sound_run());
    match run.and_then(|run| Some((run.handovers.last()?, &run.schema.key))) {
        None => Err(Problem::new(
            "the table is being copied again or repaired",
            "Call bq_cdc.compact, which waits for that.",
        )),
        Some((_, key)) if needs_key && key.is_empty() => Err(Problem::new(
            "the table has no key that its replica identity covers",
            "Give it a primary key, and REPLICA IDENTITY DEFAULT or FULL.",
        )),
        Some(((generation, snapshot), _)) => Ok((*generation, snapshot.time)),
    }
}

/// Claims the next job, if one is needed. `history` and `actual` are the history and the base table as
/// BigQuery has them. `None` while the table's delivery has yet to give the history a column.
/// The history has every commit up to the time `reached`.
pub fn plan(
    table: &Table,
    history: Option<&Object>,
    actual: Option<&Object>,
    (reached, now_ms): (Option<i64>, u64),
) -> Result<Option<Plan>, Problem> {
    // No commit is noted between here and the claim. The state is read after the acknowledged LSN, so
    // it knows all the DDL before that.
    let in_flight = table.in_flight.lock();
    let (acknowledged, state) = (table.acknowledged_lsn(), table.state(TableState::clone));
    let (generation, snapshot_time) = complete_generation(&state, true)?;
    if let Some(history) = history {
        definition::check(table, &table.public_table(), history)?;
    }
    if history.and_then(definition::generation) > Some(generation) {
        return Err(table.report_other_owner(&table.public_table()));
    }
    let has = |name: &String| history.is_some_and(|it| it.fields.iter().any(|field| field.name == *name));
    let model = History::of(table, &state).map(|history| history.model);
    let model = model.filter(|_| state.layout.fields.iter().all(|field| has(&field.name)));
    let Some((mut model, run)) = model.zip(state.run.as_ref()) else { return Ok(None) };
    let mut wanted = Owner::of(table).compacted(run, &model, &table.placement());
    let goal = model.as_base(generation);

    let mut next = state.compaction.clone();
    next.note_names();
    next.backlog.enter(generation);
    let recent = actual.and_then(|actual| actual.labels.get(RECENT_JOB)?.parse::<u32>().ok());
    if let Some(recent) = recent.map(u64::from).filter(|&recent| recent > next.next_job) {
        next.handle(Event::Overtaken(recent));
    }
    wanted.labels.insert(RECENT_JOB.into(), (next.next_job - next.next_job % RECENT_JOB_STEP).to_string());
    let now = Situation { goal: &goal, snapshot_time, acknowledged, wanted: &wanted, actual };
    let (step, before) = (step::next(&next, &now), acknowledged.max(next.backlog.watermark));
    // Later commits are expected to be no older than these, and widen the tail if they are.
    let reached = reached.max(table.totals().0.last_commit.map(|(_, time)| time));
    let expected = reached.unwrap_or(next.backlog.oldest.unwrap_or(i64::MAX).min(snapshot_time));
    let shortcut = Shortcut {
        generation,
        since: before.max(Lsn(1)),
        day: day_of(
            next.backlog.oldest_from(before, &in_flight).map_or(expected, |oldest| oldest.min(expected)),
        ),
        shape: key_prefix(table.choices.mode, &run.schema, &state.layout).unwrap_or_default(),
        follows_restarts: !goal.has_soft_deletes && !table.choices.keep_detached,
    };
    let (held, watermark) = (next.base.clone(), next.backlog.watermark);
    match step {
        Some(step) => {
            let is_aside = step.action == Action::Rebuild;
            next.claim =
                Some(Claim { started_ms: now_ms, goal: Some(goal.clone()), is_aside, ..Claim::default() });
            next.backlog.claim(step.before, &in_flight);
            next.shortcuts.claimed = Some(shortcut);
            // What calls for a rebuild may be patched away before the job fails.
            next.base.take_if(|_| step.starts_over());
        }
        // An idle table must cause no commit at each turn.
        None if state.best_shortcut().is_some_and(|best| best.day >= shortcut.day) => {}
        None if state.has_whole_rows(generation, shortcut.since) => next.shortcuts.latest = Some(shortcut),
        None => {}
    }
    table.edit(|state| {
        // The rest of those changes without the lock.
        let Shortcuts { latest, claimed, .. } =
            std::mem::replace(&mut next.shortcuts, state.compaction.shortcuts.clone());
        (next.shortcuts.latest, next.shortcuts.claimed) = (latest, claimed);
        state.compaction = next;
    });
    let work = step.map(|step| {
        model.may_lack_values = step.action != Action::Merge || !state.has_whole_rows(generation, watermark);
        Statements { model, base: base_table(table), held, generation, wanted: wanted.clone(), step }
    });
    Ok(Some(Plan { goal, wanted, work }))
}

/// Records how a round has ended.
pub fn conclude(table: &Table, problem: Option<&Problem>) {
    // A pause or a new copy that came in between is no failure, and the schedule waits for its end.
    if problem.is_some()
        && (table.state(TableState::complete_generation).is_none() || check_running(table).is_err())
    {
        return;
    }
    match (table.state(|state| state.compaction.failure.is_some()), problem) {
        (false, Some(problem)) => table.log("compaction_failed", &problem.message),
        (true, Some(problem)) => warn!(error = ?problem.message, "cannot compact"),
        (true, None) => table.log("compaction_recovered", "The last error is over."),
        (false, None) => {}
    }
    handle(table, Event::Concluded(problem.cloned()));
}
