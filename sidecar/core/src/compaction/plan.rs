//! Decides a table's next compaction, and records what becomes of it.

use bq_cdc_bigquery_types::{Table as Object, TableRef};
use bq_cdc_protocol::message::Problem;
use sha2::{Digest, Sha256};
use tracing::warn;

use super::statements::Statements;
use super::step::{self, Action, Situation};
use crate::googlesql::history::{self, COMPACTED};
use crate::objects::definition::{self, History, Owner};
use crate::scheduler::Table;
use crate::state::TableState;
use crate::state::compaction::{Base, Claim, Column, Event};

/// A label on the base table: a recent job's number, for a server that has none stored. BigQuery
/// forgets jobs after six months, so counting from zero might find a free id while a later job runs.
const RECENT_JOB: &str = "bq_cdc_job";
/// The label moves in steps, since a table may change only so often.
const RECENT_JOB_STEP: u64 = 16;

/// What is to be done, as of one moment of the table's state.
pub struct Plan {
    pub goal: Base,
    pub wanted: Object,
    pub work: Option<Work>,
}

pub struct Work {
    pub action: Action,
    pub count_partitions: Option<String>,
    pub sql: String,
}

pub fn digest(text: &str) -> String {
    const_hex::encode(&Sha256::digest(text)[..16])
}

pub fn base_table(table: &Table) -> TableRef {
    table.object(&format!("{}{COMPACTED}", table.choices.bq_name))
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
fn complete_generation(state: &TableState) -> Result<(u64, i64), Problem> {
    let run = state.complete_generation().and(state.sound_run());
    match run.and_then(|run| Some((run.handovers.last()?, &run.schema.key))) {
        None => Err(Problem::new(
            "the table is being copied again or repaired",
            "Call bq_cdc.compact, which waits for that.",
        )),
        Some((_, key)) if key.is_empty() => Err(Problem::new(
            "the table has no key that its replica identity covers",
            "Give it a primary key, and REPLICA IDENTITY DEFAULT or FULL.",
        )),
        Some(((generation, snapshot), _)) => Ok((*generation, snapshot.time)),
    }
}

/// Claims the next job, if one is needed. `history` and `actual` are the history and the base table as
/// BigQuery has them. `None` while the table's delivery has yet to give the history a column.
pub fn plan(
    table: &Table,
    history: Option<&Object>,
    actual: Option<&Object>,
    now_ms: u64,
) -> Result<Option<Plan>, Problem> {
    // No commit is noted between here and the claim. The state is read after the acknowledged LSN, so
    // it knows all the DDL before that.
    let in_flight = table.in_flight.lock();
    let (acknowledged, state) = (table.acknowledged_lsn(), table.state(TableState::clone));
    let (generation, snapshot_time) = complete_generation(&state)?;
    if let Some(history) = history {
        definition::check(table, &table.public_table(), history)?;
    }
    if history.and_then(definition::generation) > Some(generation) {
        return Err(table.report_other_owner(&table.public_table()));
    }
    let has = |name: &String| history.is_some_and(|it| it.fields.iter().any(|field| field.name == *name));
    let model = History::of(table, &state).map(|history| history.model);
    let model = model.filter(|_| state.layout.fields.iter().all(|field| has(&field.name)));
    let Some((model, run)) = model.zip(state.run.as_ref()) else { return Ok(None) };
    let mut wanted = Owner::of(table).compacted(run, &model, &table.placement());
    let column = |column: &history::Column| Column {
        attnum: column.attnum,
        name: column.name.clone(),
        bq_type: column.bq_type,
        default: column.default.as_ref().map(|fill| fill.literal.clone()),
        native: column.native,
    };
    let goal = Base {
        generation,
        columns: model.columns.iter().map(column).collect(),
        has_soft_deletes: model.has_soft_deletes,
    };

    let mut next = state.compaction;
    next.note_names();
    next.backlog.enter(generation);
    let recent = actual.and_then(|actual| actual.labels.get(RECENT_JOB)?.parse::<u32>().ok());
    if let Some(recent) = recent.map(u64::from).filter(|&recent| recent > next.next_job) {
        next.handle(Event::Overtaken(recent));
    }
    wanted.labels.insert(RECENT_JOB.into(), (next.next_job - next.next_job % RECENT_JOB_STEP).to_string());
    let (held, base) = (next.base.clone(), base_table(table));
    let now = Situation { goal: &goal, snapshot_time, acknowledged, wanted: &wanted, actual };
    let work = step::next(&next, &now).map(|step| {
        let statements = Statements {
            model: &model,
            base: &base,
            held: held.as_ref(),
            goal: &goal,
            wanted: &wanted,
            step,
        };
        let (sql, is_aside) = (statements.job(), step.action == Action::Rebuild);
        next.claim =
            Some(Claim { digest: digest(&sql), started_ms: now_ms, goal: Some(goal.clone()), is_aside });
        next.backlog.claim(step.before, &in_flight);
        // What calls for a rebuild may be patched away before the job fails.
        next.base.take_if(|_| step.starts_over());
        Work { action: step.action, count_partitions: statements.count_partitions(), sql }
    });
    table.edit(|state| state.compaction = next);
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
