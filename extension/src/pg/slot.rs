//! The database's replication slot, and those of the standbys.

use std::ffi::{CStr, CString};

use bq_cdc_protocol::position::Lsn;
use pgrx::pg_sys;

use super::{compat, process};

#[derive(Clone, Copy)]
pub struct Slot {
    /// The WAL from here on is retained.
    pub restart: Lsn,
    pub confirmed: Lsn,
    pub invalidated: bool,
    /// Whether it belongs to this database and to our plugin.
    pub ours: bool,
    pub in_use: bool,
    /// Whether this server copied it from a primary.
    pub synced: bool,
}

pub fn name() -> String {
    format!("bq_cdc_{}", process::database())
}

pub(super) fn c_name() -> CString {
    CString::new(name()).unwrap_or_default()
}

pub fn inspect() -> Option<Slot> {
    find(&c_name()).map(|(slot, _)| slot)
}

/// A physical slot that is valid. Its `restart` is how far the standby has flushed.
pub fn inspect_standby(name: &str) -> Option<Slot> {
    let (slot, is_physical) = find(&CString::new(name).ok()?)?;
    (is_physical && !slot.invalidated).then_some(slot)
}

/// Also says whether the slot is physical.
fn find(name: &CStr) -> Option<(Slot, bool)> {
    // SAFETY: slots live in shared memory for good. pgrx offers no spinlock, so each field that
    // others change is read in one piece; callers do not need them to be of the same instant.
    let (data, user) = unsafe {
        if pg_sys::max_replication_slots == 0 {
            return None;
        }
        let slot = pg_sys::SearchNamedReplicationSlot(name.as_ptr(), true);
        if slot.is_null() {
            return None;
        }
        let data = pg_sys::ReplicationSlotPersistentData {
            restart_lsn: (&raw const (*slot).data.restart_lsn).read_volatile(),
            confirmed_flush: (&raw const (*slot).data.confirmed_flush).read_volatile(),
            ..(&raw const (*slot).data).read_volatile()
        };
        (data, (&raw const (*slot).active_pid).read_volatile())
    };
    let slot = Slot {
        restart: Lsn(data.restart_lsn),
        confirmed: Lsn(data.confirmed_flush),
        invalidated: compat::slot_is_invalidated(&data),
        ours: data.database.to_u32() == process::database() && super::text::name(&data.plugin) == "bq_cdc",
        in_use: user != 0,
        synced: compat::slot_is_synced(&data),
    };
    Some((slot, data.database == pg_sys::InvalidOid))
}

/// Drops the slot if it exists. False if someone is using it.
pub fn discard() -> bool {
    match inspect() {
        Some(slot) if slot.in_use => return false,
        // SAFETY: raises an error if the slot has gone or been taken since.
        Some(_) => unsafe { pg_sys::ReplicationSlotDrop(c_name().as_ptr(), true) },
        None => {}
    }
    true
}

/// Lets the slot that this process has acquired forget everything before `lsn`.
pub fn confirm(lsn: Lsn) {
    // SAFETY: checked to be acquired. Some minor versions would move it backwards.
    unsafe {
        if pg_sys::MyReplicationSlot.as_ref().is_some_and(|slot| slot.data.confirmed_flush < lsn.0) {
            pg_sys::LogicalConfirmReceivedLocation(lsn.0);
            pg_sys::ReplicationSlotMarkDirty();
        }
    }
}
