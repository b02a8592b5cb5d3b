//! What can be said of one table now.

use std::time::Duration;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::Phase;

use crate::scheduler::{Scheduler, Table};
use crate::state::TableState;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Known {
    /// Whatever was said last still holds.
    Nothing,
    /// BigQuery has no complete copy.
    Void,
    /// BigQuery has acknowledged every commit up to this time, in microseconds since 2000.
    Through(i64),
}

#[derive(Clone, Debug)]
pub struct Reading {
    pub(super) id: TableId,
    pub(super) name: String,
    /// Of two tables that have had one name, on whatever server, the one that began later has it.
    pub(super) began_at: i64,
    pub(super) state: &'static str,
    pub(super) known: Known,
    /// No time before this may be given: a copy or a repair had yet to read the source then.
    pub(super) whole_since: i64,
    /// For how long queries may not show what has been acknowledged.
    pub(super) staleness: Duration,
    /// Rises with whatever is sent.
    pub(super) sent: u64,
}

pub(super) const REMOVED: &str = "removed";

impl Reading {
    /// `serves` says whether a history's views and functions are as this state needs them.
    pub fn of(scheduler: &Scheduler, table: &Table, serves: impl FnOnce(&TableState) -> bool) -> Self {
        // In this order: a commit that calls for a copy, a repair or another view has done so before it is acknowledged.
        let (reached, intent, status) = (scheduler.moment_reached(table), table.intent(), table.status());
        let state = match status.phase {
            _ if intent.departure.is_some() => REMOVED,
            _ if intent.paused || table.is_forked() => "paused",
            _ if status.problem.is_some() || intent.is_dropped => "error",
            Phase::Pending => "pending",
            Phase::Copying => "copying",
            Phase::Streaming => "streaming",
        };
        let (is_going, sent) = (state == "streaming" && !table.orders().paused, table.totals().0.bytes);
        let reading = table.state(|stored| {
            let time = match intent.polling {
                // Only a read of the whole source finds its deletes.
                Some(_) => stored.poll.reconciled_at,
                None => {
                    reached.map(|moment| moment.time).filter(|&time| is_going && time >= stored.whole_since)
                }
            };
            let is_whole = stored.complete_generation().is_some() && (table.is_mirror() || serves(stored));
            let known = match time.filter(|_| is_whole) {
                _ if stored.is_lost || stored.generation == Some(0) && !stored.is_whole() => Known::Void,
                time => time.map_or(Known::Nothing, Known::Through),
            };
            let set = stored.physical.as_ref().and_then(|physical| physical.max_staleness_s);
            // While a statement changes it, it is stored as longer than any that can be set.
            let staleness_s = set.max(intent.placement.max_staleness_s).unwrap_or(0).min(86_400);
            Self {
                id: table.id,
                name: intent.bq_name,
                began_at: stored.began_at,
                state,
                known,
                whole_since: stored.whole_since,
                staleness: Duration::from_secs(staleness_s),
                sent,
            }
        });
        if let (Known::Through(_), Some(moment)) = (reading.known, reached) {
            table.vouch(moment);
        }
        reading
    }
}
