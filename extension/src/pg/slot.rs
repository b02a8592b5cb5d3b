//! The database's replication slot, and those of the standbys.

use std::ffi::{CStr, CString};

use bq_cdc_protocol::position::Lsn;
use pgrx::{PgSqlErrorCode, pg_sys};

use super::{compat, error, process, text};

#[derive(Clone, Copy)]
pub struct Slot {
    /// The WAL from here on is retained.
    pub restart: Lsn,
    pub confirmed: Lsn,
    pub invalidated: bool,
    /// Whether it belongs to the database in its name and to our plugin.
    pub ours: bool,
    /// The process that has acquired it.
    pub user: Option<i32>,
    /// Vacuum keeps the catalog rows that this transaction could see.
    pub catalog_xmin: Option<u32>,
    /// Whether this server copied it from a primary.
    pub synced: bool,
}

pub fn name() -> String {
    name_in(process::database())
}

pub fn name_in(database: u32) -> String {
    format!("bq_cdc_{database}")
}

/// That of the replayer's temporary copy.
pub fn replay_name() -> String {
    replay_name_in(process::database())
}

fn replay_name_in(database: u32) -> String {
    format!("{}_replay", name_in(database))
}

pub(super) fn c_name() -> CString {
    text::c_string(&name())
}

pub fn inspect() -> Option<Slot> {
    inspect_in(process::database())
}

pub fn inspect_replay() -> Option<Slot> {
    find(&text::c_string(&replay_name()), process::database()).map(|(slot, _)| slot)
}

pub fn inspect_in(database: u32) -> Option<Slot> {
    find(&text::c_string(&name_in(database)), database).map(|(slot, _)| slot)
}

/// The bytes that decoding has written to disk for the database's large transactions.
pub fn spilled_bytes(database: u32) -> u64 {
    // Files come and go meanwhile, and one that has gone takes no room.
    let list = |name| std::fs::read_dir(format!("pg_replslot/{name}"));
    let files = [name_in(database), replay_name_in(database)].into_iter().flat_map(list).flatten().flatten();
    let files = files.inspect(|_| process::check_interrupts());
    files
        .filter(|file| file.path().extension().is_some_and(|kind| kind == "spill"))
        .filter_map(|file| file.metadata().ok())
        .map(|file| file.len())
        .sum()
}

/// A physical slot that is valid. Its `restart` is how far the standby has flushed.
pub fn inspect_standby(name: &str) -> Option<Slot> {
    let (slot, is_physical) = find(&CString::new(name).ok()?, 0)?;
    (is_physical && !slot.invalidated).then_some(slot)
}

/// Also says whether the slot is physical.
fn find(name: &CStr, database: u32) -> Option<(Slot, bool)> {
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
        ours: data.database.to_u32() == database && text::name(&data.plugin) == "bq_cdc",
        user: Some(user).filter(|&pid| pid != 0),
        catalog_xmin: Some(data.catalog_xmin.into()).filter(|&xid| xid != 0),
        synced: compat::slot_is_synced(&data),
    };
    Some((slot, data.database == pg_sys::InvalidOid))
}

/// Drops whatever slot has the name of the database's. False if it is still there.
pub fn discard(database: u32) -> bool {
    if inspect_in(database).is_some_and(|slot| slot.user.is_none()) {
        let name = text::c_string(&name_in(database));
        // SAFETY: if another process has dropped or taken the slot since, this raises an error
        // before it has acquired anything. Looking again then tells which it was.
        if let Err(raised) = error::catch(|| unsafe { pg_sys::ReplicationSlotDrop(name.as_ptr(), true) })
            && !matches!(
                raised.code,
                PgSqlErrorCode::ERRCODE_UNDEFINED_OBJECT | PgSqlErrorCode::ERRCODE_OBJECT_IN_USE
            )
        {
            pgrx::ereport!(ERROR, raised.code, raised.message);
        }
    }
    inspect_in(database).is_none()
}

/// As [`discard`], but leaves a slot that someone else has made under that name.
pub fn discard_own(database: u32) -> bool {
    !inspect_in(database).is_some_and(|slot| slot.ours) || discard(database)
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
