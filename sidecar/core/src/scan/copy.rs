//! Begins a table's generations and its repairs, and shares each among the copiers that the recorder sends.
//!
//! ```text
//! due ─ Begin ─► Snapshotted ─ InspectGeneration ─► Begun ─ Reconcile ─► copying ─ Run, Run, … ─┐
//!  ▲                                                                                            ▼
//!  └─ a new copy is called for  complete ◄─ Reconcile ─ Completing ◄─ the stream is past ─ catching up
//! ```
//!
//! The states in lower case are read from the table's stored state, so a new attempt goes on in them.
//! Say that a history of two ranges is added.
//!
//! 1. Once the decoder follows the table, it asks for a copier, which takes a snapshot. Generation 0 begins.
//! 2. That copier keeps the snapshot for any others, and the ranges are read. The table's changes stream all the while.
//! 3. When those have passed the newest row of the copy, the marker is written, and the copy is complete.
//!
//! The table applies none of its changes between `Begin` and `Reconcile`, and that is the whole handover:
//! what it has applied was visible before the snapshot, and the rest is judged by the snapshot.
//!
//! Once the copy is complete, the generation's [repairs](crate::state::Repair) take their turns.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::scan::{Began, Order, SNAPSHOT_TOO_OLD};

use super::answer::Setback;
use super::range::Assignment;
use crate::scheduler::{Orders, Table};
use crate::state::{Beginning, Job, Repair, Run, Stage, TableState};
use crate::time::{Backoff, Time};

/// Before asking again for a snapshot that another transaction was in the way of.
const BUSY_RETRY: Duration = Duration::from_millis(100);
const KEEPALIVE_EVERY: Duration = Duration::from_millis(250);
const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));

pub struct Copier<L> {
    pub link: L,
    /// The snapshot that it keeps alive.
    pub export: Option<String>,
}

pub enum Instruction<L> {
    /// End the running jobs where they are, without [`Copy::handle_job`].
    AbortJobs,
    /// Send the order, for [`Copy::handle_began`].
    Begin(Copier<L>, Order),
    /// Read [`crate::objects::Objects::seen_generation`] afresh, for [`Copy::handle_generation`].
    InspectGeneration,
    /// Run [`crate::objects::Objects::reconcile`].
    Reconcile,
    /// Run the job beside everything else, for [`Copy::handle_job`].
    Run(Option<Copier<L>>, Box<Assignment>),
    /// Send [`Order::Leave`].
    Dismiss(Copier<L>),
    /// Send [`Order::Stay`] to the [`Copy::snapshot_exporter`].
    Keepalive,
    /// Close the connections that the copy's lanes have left.
    HangUp,
}

enum State {
    /// The stored state says what is next.
    Steady,
    Snapshotted(Box<Began>),
    Begun,
    /// The physical table is marked complete. The views follow, and then the copy ends.
    Completing {
        is_reconciled: bool,
    },
}

/// What the stored state calls for.
enum Need {
    Generation,
    /// The first repair begins once the stream has reached this.
    Repair(Lsn),
    /// The first repair needs one.
    Snapshot,
    /// One that takes no copier, and may run once the stream has reached this.
    Job(Job, Lsn),
    /// With the snapshot that they are read under, if they share one.
    Jobs(Vec<Job>, Option<String>),
    /// Every row is in BigQuery. The copy or the repair is complete once the stream has reached this.
    CatchUp(Lsn),
    Nothing,
}

pub struct Copy<L> {
    table: Arc<Table>,
    state: State,
    /// The decoder sends this table's changes, so a generation may begin.
    is_followed: bool,
    /// [`Orders::claims`] when the attempt began.
    claims: u64,
    idle: Vec<Copier<L>>,
    running: Vec<Job>,
    /// Nothing is tried before this.
    not_before: Time,
    backoff: Backoff,
    /// The copy's progress when a keepalive was last considered, and when that was.
    kept_alive: ((u64, f64), Time),
}

impl<L> Copy<L> {
    /// The table's objects have been looked at under these orders.
    pub fn new(table: &Arc<Table>, orders: Orders, now: Time) -> Self {
        Self {
            table: Arc::clone(table),
            state: State::Steady,
            is_followed: false,
            claims: orders.claims,
            idle: Vec::new(),
            running: Vec::new(),
            not_before: now,
            backoff: RETRIES,
            kept_alive: ((0, 0.0), now),
        }
    }

    pub fn handle_following(&mut self) {
        self.is_followed = true;
    }

    pub fn handle_copier(&mut self, copier: Copier<L>) {
        self.idle.push(copier);
    }

    fn need(&self) -> Need {
        self.table.read(|state, lanes| match (state.sound_run(), state.copy()) {
            (None, _) => Need::Generation,
            (_, None) => state.repair().map_or(Need::Nothing, |repair| match repair.stage {
                Stage::Due => Need::Repair(Lsn(repair.at.major + 1)),
                Stage::Removing(set) => Need::Job(Job::Remove(set), Lsn(0)),
                Stage::Removed if repair.damage.needs_source() => Need::Snapshot,
                Stage::Removed => Need::CatchUp(Lsn(0)),
            }),
            (_, Some(copy)) => match copy.jobs(lanes) {
                jobs if jobs.is_empty() => copy
                    .last_job(lanes)
                    .map_or(Need::CatchUp(copy.end_lsn), |job| Need::Job(job, copy.end_lsn)),
                jobs => Need::Jobs(jobs, copy.export.clone()),
            },
        })
    }

    /// The rows of the running copy that BigQuery has, and their share.
    fn progress(&self) -> (u64, f64) {
        self.table.read(|state, lanes| state.copy().map_or((0, 0.0), |copy| copy.progress(lanes)))
    }

    /// The repair that is under way, and not waiting for its generation's copy.
    fn repair(&self) -> Option<Repair> {
        self.table.state(|state| {
            state.repair().filter(|_| state.copy().is_none_or(|copy| copy.anchor.is_some())).cloned()
        })
    }

    /// What can be done now. Call it until there is nothing, before applying any more changes.
    pub fn poll(&mut self, now: Time) -> Option<Instruction<L>> {
        match self.state {
            State::Steady => {}
            State::Snapshotted(_) => return Some(Instruction::InspectGeneration),
            State::Begun => {
                self.state = State::Steady;
                return Some(Instruction::Reconcile);
            }
            State::Completing { is_reconciled: false } => {
                self.state = State::Completing { is_reconciled: true };
                return Some(Instruction::Reconcile);
            }
            State::Completing { is_reconciled: true } => {
                let (rows, _) = self.progress();
                self.table.edit(|state| state.finish_copy(rows));
                self.table.log("copy_complete", format!("{rows} rows were copied."));
                self.state = State::Steady;
            }
        }
        let is_due = self.not_before <= now;
        let (wanted, export) = match self.need() {
            Need::Generation | Need::Snapshot => return self.begin(is_due),
            Need::Repair(lsn) if self.table.acknowledged_lsn() >= lsn => {
                self.table.log("repair_started", self.repair()?.damage.describe());
                self.table.edit(|state| state.begin_removal(0));
                return self.poll(now);
            }
            Need::Job(job, lsn)
                if is_due && self.running.is_empty() && self.table.acknowledged_lsn() >= lsn =>
            {
                let assignment = Assignment::new(&self.table, job)?;
                self.running.push(job);
                return Some(Instruction::Run(None, Box::new(assignment)));
            }
            Need::Jobs(jobs, export) if is_due => match self.assign(&jobs) {
                None => (jobs.len(), export),
                run => return run,
            },
            Need::Jobs(_, export) => (0, export),
            Need::CatchUp(lsn) if self.running.is_empty() && self.table.acknowledged_lsn() >= lsn => {
                if let Some(Repair { removed_rows, .. }) = self.repair() {
                    let (rows, _) = self.progress();
                    self.table.edit(TableState::finish_repair);
                    self.table.log(
                        "repair_complete",
                        format!("{removed_rows} rows were removed, and {rows} were sent."),
                    );
                } else {
                    self.table.edit(TableState::complete_physical);
                    self.state = State::Completing { is_reconciled: false };
                }
                return Some(Instruction::HangUp);
            }
            Need::Repair(_) | Need::Job(..) | Need::CatchUp(_) | Need::Nothing => (0, None),
        };
        self.table.want_copiers(wanted);
        match self.idle.iter().position(|copier| export.is_none() || copier.export != export) {
            Some(unneeded) => Some(Instruction::Dismiss(self.idle.swap_remove(unneeded))),
            None => self.keep_alive(now),
        }
    }

    /// When [`Self::poll`] wants to be called again, whatever else happens.
    pub fn wake_at(&self, now: Time) -> Option<Time> {
        let holds_snapshot = !self.idle.is_empty() && self.table.state(|state| state.copy().is_some());
        let keepalive = holds_snapshot.then(|| self.kept_alive.1 + KEEPALIVE_EVERY);
        keepalive.into_iter().chain(Some(self.not_before).filter(|&at| at > now)).min()
    }

    /// It also wants to be called once the table's acknowledged LSN is here.
    pub fn awaited_lsn(&self, now: Time) -> Option<Lsn> {
        match self.running.is_empty().then(|| self.need())? {
            Need::Repair(lsn) | Need::CatchUp(lsn) => Some(lsn),
            Need::Job(_, lsn) if self.not_before <= now => Some(lsn),
            _ => None,
        }
    }

    /// The idle copier that holds a history's snapshot drops it after `max_copy_stall`, unless it hears
    /// that the others make progress.
    fn keep_alive(&mut self, now: Time) -> Option<Instruction<L>> {
        if self.idle.is_empty() || now.since(self.kept_alive.1) < KEEPALIVE_EVERY {
            return None;
        }
        let progress = self.progress();
        (std::mem::replace(&mut self.kept_alive, (progress, now)).0 != progress)
            .then_some(Instruction::Keepalive)
    }

    pub fn snapshot_exporter(&mut self) -> Option<&mut L> {
        self.idle.first_mut().map(|copier| &mut copier.link)
    }

    /// A takeover has come since this attempt looked at BigQuery, and is about to end it. A generation that it
    /// began now could have the number of one of the former owner's.
    fn is_overtaken(&self) -> bool {
        self.table.orders().claims != self.claims
    }

    fn begin(&mut self, is_due: bool) -> Option<Instruction<L>> {
        if !std::mem::take(&mut self.running).is_empty() {
            return Some(Instruction::AbortJobs);
        }
        // Each try at a blocking commit ends the attempt, and would cut the copy short.
        let may_begin = self.is_followed
            && !self.is_overtaken()
            && self.table.blocking_commit().is_none()
            && self.table.server().slot_incarnation.is_some();
        let Some(copier) = self.idle.pop_if(|_| may_begin && is_due) else {
            self.table.want_copiers((may_begin && (is_due || !self.idle.is_empty())).into());
            return None;
        };
        let order = Order::Begin(self.table.state(TableState::predecessor));
        Some(Instruction::Begin(Copier { export: None, ..copier }, order))
    }

    /// The copier's answer, or how the conversation ended without one.
    pub fn handle_began(&mut self, copier: Copier<L>, answer: Result<Began, Setback>, now: Time) {
        match answer {
            Ok(began) => {
                self.conclude(Some(Copier { export: began.export.clone(), ..copier }), Ok(()), now);
                if self.repair().is_none() {
                    self.state = State::Snapshotted(Box::new(began));
                } else if let Err(reason) =
                    self.table.edit(|state| state.begin_reading(self.table.choices.mode, began))
                {
                    self.table.recopy(&reason);
                }
            }
            Err(setback) => self.conclude(Some(copier), Err(setback), now),
        }
    }

    /// `seen` is the highest generation that BigQuery has.
    pub fn handle_generation(&mut self, seen: Option<u64>) {
        if self.is_overtaken() {
            self.state = State::Steady;
            return;
        }
        let (table, state) = (&self.table, std::mem::replace(&mut self.state, State::Begun));
        let (State::Snapshotted(began), Some(slot_incarnation)) = (state, table.server().slot_incarnation)
        else {
            return;
        };
        let has_left = |run: &Run| {
            run.relation_info
                .leaves
                .iter()
                .any(|leaf| began.relation_info.leaves.binary_search(leaf).is_err())
        };
        if table.choices.keep_detached
            && table.is_mirror()
            && table.state(|state| state.run.as_ref().is_some_and(has_left))
        {
            table.log(
                "gap",
                "A partition left while a new copy was due, so its last changes may not be kept.",
            );
        }
        let is_emptied = |repair: &Repair| {
            let is_gone = |leaf| began.relation_info.leaves.binary_search(leaf).is_err();
            repair.damage.left.iter().any(is_gone)
        };
        if table.choices.keep_detached
            && table.state(|state| state.run.as_ref().is_some_and(|run| run.repairs.iter().any(is_emptied)))
        {
            table.log(
                "gap",
                "A partition was truncated and left while a new copy was due, so its earlier rows are kept.",
            );
        }
        if !table.is_mirror() && seen.is_some() && table.state(|state| state.generation.is_none()) {
            table.log("gap", "Its history goes on after a time in which this server did not replicate it.");
        }
        // Where nothing is left, the first marker tells `<name>_changes` that there was a history before.
        let known_until =
            table.intent().ending.filter(|&(last, _)| seen.is_none() || seen == last).map(|(_, time)| time);
        let at = Beginning {
            known_until,
            owner: &table.server().owner,
            slot_incarnation,
            seen,
            delivered: table.slot_lsn(),
        };
        let generation = table.edit(|state| state.begin(&table.choices, *began, &at));
        table.log("copy_started", format!("Generation {generation} began."));
    }

    fn assign(&mut self, jobs: &[Job]) -> Option<Instruction<L>> {
        let job = *jobs.iter().find(|job| !self.running.contains(job)).filter(|_| !self.idle.is_empty())?;
        let (assignment, export) =
            (Assignment::new(&self.table, job)?, self.table.state(|state| state.copy()?.export.clone()));
        // The exporter first, since a newcomer would have to import its snapshot.
        self.idle.sort_by_key(|copier| copier.export == export);
        self.running.push(job);
        Some(Instruction::Run(self.idle.pop(), Box::new(assignment)))
    }

    pub fn handle_job(
        &mut self,
        copier: Option<Copier<L>>,
        job: Job,
        ending: Result<(), Setback>,
        now: Time,
    ) {
        self.running.retain(|running| *running != job);
        match ending {
            Err(Setback::Void(reason)) if matches!(job, Job::Remove(_)) => self.table.recopy(&reason),
            ending => self.conclude(copier, ending, now),
        }
    }

    fn conclude(&mut self, copier: Option<Copier<L>>, ending: Result<(), Setback>, now: Time) {
        match ending {
            Ok(()) => {
                self.idle.extend(copier);
                self.backoff.reset();
                self.table.set_problem(None);
            }
            Err(Setback::Busy(problem)) => {
                if problem.is_some() {
                    self.table.set_problem(problem);
                }
                self.not_before = now + BUSY_RETRY;
                self.idle.extend(copier);
            }
            // Another copier can go on from the lanes' watermarks.
            Err(Setback::Interrupted) => {}
            Err(Setback::Void(reason)) if reason != SNAPSHOT_TOO_OLD && self.repair().is_some() => {
                self.table.edit(TableState::abandon_reading);
                self.not_before = now + self.backoff.delay();
            }
            Err(Setback::Void(reason)) => self.table.recopy(&reason),
            Err(Setback::Failed(mut problem)) => {
                problem.message.insert_str(
                    0,
                    if self.repair().is_some() {
                        "cannot repair the table: "
                    } else {
                        "cannot copy the table: "
                    },
                );
                self.table.set_problem(Some(problem));
                self.not_before = now + self.backoff.delay();
            }
        }
    }
}

impl<L> Drop for Copy<L> {
    fn drop(&mut self) {
        self.table.want_copiers(0);
    }
}
