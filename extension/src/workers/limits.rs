//! What a slot costs the server, against the limits on that.
//!
//! The recorder warns at half of a limit, and past it evicts the lagging tables. The launcher gives
//! the slot up if that does not help, since it needs no database, no table and no further worker.

use crate::pg::slot::Slot;
use crate::pg::{settings, transaction, wal};

/// How a slot stands with the limit that it is closest to.
pub struct Usage {
    /// One at the limit.
    pub share: f64,
    /// The setting, and its value.
    pub limit: String,
}

/// `spilled` is the size of the slot's spill files. `None` for a slot that holds nothing.
pub fn usage(slot: &Slot, spilled: u64) -> Option<Usage> {
    if slot.invalidated {
        return None;
    }
    let bytes = wal::flushed().since(slot.restart) + spilled;
    // By default, half of what a disk would have free without the slot. The two may be on different ones.
    let half = |directory, own| wal::free_space(directory).map_or(u64::MAX, |free| (free + own) / 2);
    let spill_limit = || half("pg_replslot", bytes).saturating_add(bytes - spilled);
    let max_bytes = settings::max_retained_wal().unwrap_or_else(|| half("pg_wal", bytes).min(spill_limit()));
    let (age, max_age) = (slot.catalog_xmin.map_or(0, transaction::age), settings::max_catalog_xmin_age());
    let (of_bytes, of_age) = (bytes as f64 / max_bytes.max(1) as f64, f64::from(age) / f64::from(max_age));
    Some(match of_bytes >= of_age {
        true => Usage { share: of_bytes, limit: format!("bq_cdc.max_retained_wal ({} MB)", max_bytes >> 20) },
        false => {
            Usage { share: of_age, limit: format!("bq_cdc.max_catalog_xmin_age ({max_age} transactions)") }
        }
    })
}
