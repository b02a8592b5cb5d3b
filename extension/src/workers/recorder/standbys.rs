//! The recorder's wait for the standbys. See [`crate::workers::failover`].

use std::time::{Duration, Instant};

use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::position::Lsn;

use crate::pg::{slot, wal};
use crate::workers::failover;

/// A standby that reconnects within this is no fault.
const ABSENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Standbys {
    pub listed: Vec<String>,
    /// The WAL that is waited for, and since when.
    awaited: Option<(Lsn, Instant)>,
    /// A listed slot that nobody streams from, and since when.
    absent: Option<(String, Instant)>,
}

impl Standbys {
    /// Takes up the setting. True if it has changed.
    pub fn refresh(&mut self) -> bool {
        let before = std::mem::replace(&mut self.listed, failover::listed());
        let since = self.absent.take().map_or_else(Instant::now, |(_, since)| since);
        let is_absent = |name: &&String| slot::inspect_standby(name).is_none_or(|slot| slot.user.is_none());
        self.absent = self.listed.iter().find(is_absent).map(|name| (name.clone(), since));
        before != self.listed
    }

    /// Whether they have all that was committed when this was first asked.
    pub fn have_caught_up(&mut self) -> bool {
        self.awaited.get_or_insert_with(|| (wal::flushed(), Instant::now()));
        self.awaited.take_if(|(wal, _)| failover::replicated(&self.listed) >= *wal).is_some()
    }

    /// How long [`Self::have_caught_up`] has been false.
    pub fn waited(&self) -> Option<Duration> {
        self.awaited.map(|(_, since)| since.elapsed())
    }

    /// Names the timeline and the list, if there is one.
    pub fn standby_set(&self) -> String {
        match self.listed.is_empty() {
            true => String::new(),
            false => format!("{}:{}", wal::timeline(), self.listed.join(",")),
        }
    }

    pub fn problem(&self) -> Option<Problem> {
        let (name, _) = self.absent.as_ref().filter(|(_, since)| since.elapsed() > ABSENCE)?;
        Some(Problem::new(
            format!("no standby streams from the slot \"{name}\", which synchronized_standby_slots lists"),
            "Start that standby, or take its slot out of synchronized_standby_slots and reload.",
        ))
    }
}
