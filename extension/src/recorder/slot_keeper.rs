//! Decides whether the slot can still be trusted, and whether the primary can still afford it.
//!
//! The slot is confirmed only up to a position that is already stored. So a slot that is further,
//! or missing, or from another server, has skipped changes, and is never read again.

use std::time::{Duration, Instant};

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::position::Lsn;

use crate::pg::{slot, wal};
use crate::settings;
use crate::store::SlotState;

/// How long the slot may stay over its limit while only the lagging tables are let go.
const GRACE: Duration = Duration::from_secs(30);
const SLOW_CREATION: Duration = Duration::from_secs(3);
const PRESS_EVERY: Duration = Duration::from_secs(1);

pub enum Verdict {
    Keep,
    /// Tables that need WAL from before this position must be copied again.
    LetGo(Lsn),
    /// With the reason, if changes are lost by it.
    GiveUp(Option<String>),
}

#[derive(Default)]
pub struct SlotKeeper {
    warning: Option<String>,
    warned: bool,
    unfinished_since: Option<Instant>,
    over_since: Option<Instant>,
    pressed_at: Option<Instant>,
}

impl SlotKeeper {
    pub fn judge(&mut self, state: &SlotState, is_away: bool, has_sidecar: bool) -> Verdict {
        let gap = |reason: &str| Verdict::GiveUp(Some(reason.into()));
        match slot::inspect() {
            _ if is_away || state.home != wal::home() => gap("the database was restored, cloned or promoted"),
            None => gap("the replication slot was dropped"),
            Some(slot) if !slot.ours => gap("the replication slot was replaced"),
            Some(slot) if slot.invalidated => gap("Postgres invalidated the replication slot"),
            Some(slot) if slot.confirmed > state.confirmed => gap("someone advanced the replication slot"),
            Some(slot) => self.weigh(wal::flushed(), slot.restart, has_sidecar),
        }
    }

    /// For a slot that is still waiting for running transactions. It retains WAL like any other,
    /// but nothing is lost if it starts over.
    pub fn judge_unfinished(&mut self) -> Verdict {
        let Some(slot) = slot::inspect().filter(|slot| !slot.invalidated && slot.restart.0 != 0) else {
            return Verdict::Keep;
        };
        self.unfinished_since.get_or_insert_with(Instant::now);
        let retained = wal::flushed().since(slot.restart);
        if retained > limit(retained) { Verdict::GiveUp(None) } else { Verdict::Keep }
    }

    /// Something that needs no mending yet, but may.
    pub fn warning(&self) -> Option<Problem> {
        if self.unfinished_since.is_some_and(|since| since.elapsed() > SLOW_CREATION) {
            return Some(Problem::new(
                "the replication slot cannot be created until the transactions that were writing have ended",
                "Look for an old one in pg_stat_activity and pg_prepared_xacts.",
            ));
        }
        let hint =
            "Mend or resume the lagging tables, end any long transaction, or raise bq_cdc.max_retained_wal.";
        self.warning.as_ref().map(|warning| Problem::new(warning, hint))
    }

    /// The warning, if it is yet to be logged.
    pub fn take_news(&mut self) -> Option<String> {
        self.warning.clone().filter(|_| !std::mem::replace(&mut self.warned, true))
    }

    fn weigh(&mut self, flushed: Lsn, restart: Lsn, has_sidecar: bool) -> Verdict {
        let retained = flushed.since(restart);
        let limit = limit(retained);
        let megabytes = limit >> 20;
        if retained <= limit / 2 {
            *self = Self::default();
            return Verdict::Keep;
        }
        self.unfinished_since = None;
        self.warning.get_or_insert_with(|| {
            format!("the slot retains over half of bq_cdc.max_retained_wal ({megabytes} MB)")
        });
        self.over_since = (retained > limit).then(|| self.over_since.unwrap_or_else(Instant::now));
        if self.over_since.is_some_and(|since| !has_sidecar || since.elapsed() > GRACE) {
            return Verdict::GiveUp(Some(format!(
                "the slot retained more than bq_cdc.max_retained_wal ({megabytes} MB)"
            )));
        }
        if !has_sidecar || self.pressed_at.is_some_and(|at| at.elapsed() < PRESS_EVERY) {
            return Verdict::Keep;
        }
        self.pressed_at = Some(Instant::now());
        wal::log_running_transactions();
        match self.over_since {
            Some(_) => Verdict::LetGo(Lsn(flushed.0 - limit / 2)),
            None => Verdict::Keep,
        }
    }
}

/// By default, half of what the WAL's disk would have free without the slot.
fn limit(retained: u64) -> u64 {
    settings::max_retained_wal()
        .or_else(|| wal::free_space().map(|free| (free + retained) / 2))
        .unwrap_or(u64::MAX)
}
