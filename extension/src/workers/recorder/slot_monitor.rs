//! Decides whether the slot can still be trusted, and what to do as it nears its limits.
//!
//! The slot is confirmed only up to a position that is already stored. So a slot that is further,
//! or missing, or from another server, has skipped changes, and is never read again.

use std::time::{Duration, Instant};

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::position::Lsn;

use crate::pg::slot::{self, Slot};
use crate::pg::{shared, wal};
use crate::store::SlotState;
use crate::workers::limits;

const SLOW_CREATION: Duration = Duration::from_secs(3);
const PRESS_EVERY: Duration = Duration::from_secs(1);
/// So many decoders in a row must fail at one record before it counts as beyond decoding.
const DECODING_TRIES: u32 = 3;

pub enum SlotAction {
    Keep,
    /// Tables that need WAL from before this position must be copied again.
    Evict(Lsn),
    /// With the reason, if changes are lost by it.
    GiveUp(Option<String>),
}

#[derive(Default)]
pub struct SlotMonitor {
    warning: Option<String>,
    warned: bool,
    unfinished_since: Option<Instant>,
    pressed_at: Option<Instant>,
}

impl SlotMonitor {
    pub fn inspect(&mut self, state: &SlotState, is_away: bool, entry: &shared::Database) -> SlotAction {
        let gap = |reason: &str| SlotAction::GiveUp(Some(reason.into()));
        // A later slot starts past the position that the launcher has noted.
        let loss = entry.slot_loss.1.get().filter(|_| state.confirmed <= entry.slot_loss.0);
        let failure = entry.decoder_problem.get().filter(|_| entry.undecodable.1 >= DECODING_TRIES);
        match (slot::inspect(), loss, failure) {
            _ if is_away || state.home != wal::server_identity() => {
                gap("the database was restored, cloned or promoted")
            }
            (_, Some(loss), _) => gap(&loss.message),
            (None, ..) => gap("the replication slot was dropped"),
            (Some(slot), ..) if !slot.ours => gap("the replication slot was replaced"),
            (Some(slot), ..) if slot.invalidated => gap("Postgres invalidated the replication slot"),
            (Some(slot), ..) if slot.confirmed > state.confirmed => {
                gap("someone advanced the replication slot")
            }
            (.., Some(failure)) => {
                gap(&format!("the WAL at {} cannot be decoded: {}", entry.undecodable.0, failure.message))
            }
            (Some(slot), ..) => self.weigh(&slot, entry),
        }
    }

    /// For a slot that is still waiting for running transactions.
    pub fn inspect_unfinished(&mut self) -> SlotAction {
        if slot::inspect().is_some_and(|slot| !slot.invalidated) {
            self.unfinished_since.get_or_insert_with(Instant::now);
        }
        SlotAction::Keep
    }

    /// Something that needs no mending yet, but may.
    pub fn warning(&self) -> Option<Problem> {
        if self.unfinished_since.is_some_and(|since| since.elapsed() > SLOW_CREATION) {
            return Some(Problem::new(
                "the replication slot cannot be created until the transactions that were writing have ended",
                "Look for an old one in pg_stat_activity and pg_prepared_xacts.",
            ));
        }
        let hint = "Mend or resume the lagging tables, end any long transaction, or raise that limit.";
        self.warning.as_ref().map(|warning| Problem::new(warning, hint))
    }

    /// The warning, if it is yet to be logged.
    pub fn take_news(&mut self) -> Option<String> {
        self.warning.clone().filter(|_| !std::mem::replace(&mut self.warned, true))
    }

    fn weigh(&mut self, slot: &Slot, entry: &shared::Database) -> SlotAction {
        let Some(usage) = limits::usage(slot, entry.spilled).filter(|usage| usage.share > 0.5) else {
            *self = Self::default();
            return SlotAction::Keep;
        };
        self.unfinished_since = None;
        self.warning.get_or_insert_with(|| format!("the slot retains over half of {}", usage.limit));
        if entry.session == 0 || self.pressed_at.is_some_and(|at| at.elapsed() < PRESS_EVERY) {
            return SlotAction::Keep;
        }
        self.pressed_at = Some(Instant::now());
        wal::log_running_transactions();
        let flushed = wal::flushed();
        // Enough to bring it back to half of the limit.
        let kept = (flushed.since(slot.restart) as f64 * 0.5 / usage.share) as u64;
        if usage.share > 1.0 { SlotAction::Evict(Lsn(flushed.0 - kept)) } else { SlotAction::Keep }
    }
}
