//! Lets a promoted standby go on where its primary stopped, on Postgres 17 and later.
//!
//! To a standby in `synchronized_standby_slots`, a failover is a crash of the primary. No row is
//! sent, no progress counts as stored and the slot does not move until that standby has the WAL
//! that it rests on. So after a promotion the usual recovery is all that is needed.
//!
//! One list holds for a whole session of the recorder. The sidecar marks each new list in BigQuery
//! before it writes, which is how a standby that was dropped from the list learns that it was.

use std::hash::BuildHasher;

use bq_cdc_protocol::position::Lsn;
use rustc_hash::FxBuildHasher;

use crate::pg::settings;
use crate::pg::{process, shared, slot, wal};
use crate::store::SlotState;

/// The slots of the standbys that BigQuery must not get ahead of.
pub fn listed() -> Vec<String> {
    let setting = process::setting(c"synchronized_standby_slots");
    let names = setting.split(',').map(|name| name.trim().trim_matches('"').to_ascii_lowercase());
    let mut names: Vec<_> = names.filter(|name| !name.is_empty()).collect();
    names.sort_unstable();
    names
}

pub fn fingerprint(listed: &[String]) -> u64 {
    FxBuildHasher.hash_one(listed)
}

/// How far every one of these standbys has the WAL on its disk.
pub fn replicated(listed: &[String]) -> Lsn {
    let position = |name: &String| slot::inspect_standby(name).map(|slot| slot.restart).unwrap_or_default();
    listed.iter().map(position).min().unwrap_or(Lsn(u64::MAX))
}

/// How far the decoder and the copiers may send. Nowhere, while their list is not the session's.
pub fn standby_flush_lsn() -> Lsn {
    let listed = listed();
    match shared::read(process::database()).standbys == fingerprint(&listed) {
        true => replicated(&listed),
        false => Lsn(0),
    }
}

/// Whether this server was a standby of the one that stored the state, and was waited for.
pub fn is_successor(state: &SlotState) -> bool {
    wal::descends_from(&state.home)
        && slot::inspect().is_some_and(|slot| slot.synced)
        && settings::primary_slot_name().is_some_and(|name| state.standbys.contains(&name))
}
