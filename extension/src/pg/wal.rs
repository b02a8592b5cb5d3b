//! The server's WAL and its identity.

use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use bq_cdc_protocol::position::Lsn;
use pgrx::pg_sys;

use super::{compat, process};

const PAGE_HEADER_BYTES: u64 = size_of::<pg_sys::XLogPageHeaderData>().next_multiple_of(8) as u64;
const SEGMENT_HEADER_BYTES: u64 = size_of::<pg_sys::XLogLongPageHeaderData>().next_multiple_of(8) as u64;

pub fn in_recovery() -> bool {
    // SAFETY: reads shared memory.
    unsafe { pg_sys::RecoveryInProgress() }
}

pub fn flushed() -> Lsn {
    Lsn(compat::flushed().0)
}

/// Zero on a standby.
pub fn timeline() -> u32 {
    if in_recovery() { 0 } else { compat::flushed().1 }
}

/// Just after recovery, where this server's own writing began: at a checkpoint, or at a promotion.
pub fn own_start() -> Lsn {
    // SAFETY: both read shared memory.
    Lsn(unsafe { pg_sys::GetRedoRecPtr().max(pg_sys::GetXLogReplayRecPtr(std::ptr::null_mut())) })
}

/// Flushes all that has been written so far, and returns where it ends.
pub fn flush_all() -> Lsn {
    // SAFETY: reads shared memory and a setting; recovery is over wherever this is called.
    let (next, segment_bytes) = unsafe { (pg_sys::GetXLogInsertRecPtr(), pg_sys::wal_segment_size as u64) };
    // After a full page, the next record goes behind a header that does not exist yet.
    let end = match next {
        next if next % segment_bytes == SEGMENT_HEADER_BYTES => next - SEGMENT_HEADER_BYTES,
        next if next % u64::from(pg_sys::XLOG_BLCKSZ) == PAGE_HEADER_BYTES => next - PAGE_HEADER_BYTES,
        next => next,
    };
    // SAFETY: `end` is the end of a record.
    unsafe { pg_sys::XLogFlush(end) };
    Lsn(end)
}

/// Writes a list of the running transactions. A slot frees WAL only when it passes one.
pub fn log_running_transactions() {
    // SAFETY: takes its own locks; recovery is over.
    unsafe { pg_sys::LogStandbySnapshot() };
}

/// Tells this database on this server from any restored, cloned or promoted copy of it.
///
/// A dump changes the system identifier or the database's OID; a promotion or a point-in-time
/// restore changes the timeline; a copy of the files changes their inodes and birth times.
/// A snapshot of the whole disk changes none of them.
pub fn server_identity() -> String {
    // The server's processes run in the data directory.
    let file = std::fs::metadata("PG_VERSION")
        .unwrap_or_else(|error| pgrx::error!("could not stat file \"PG_VERSION\": {error}"));
    // Some file systems keep no birth time.
    let born = file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    format!("{}{}/{}/{}", lineage(), timeline(), file.ino(), born.unwrap_or_default().as_millis())
}

/// Whether `home` is this database on an earlier timeline.
pub fn descends_from(home: &str) -> bool {
    let then = home.strip_prefix(&lineage()).and_then(|rest| rest.split('/').next()?.parse::<u32>().ok());
    then.is_some_and(|then| then < timeline())
}

/// The part of [`server_identity`] that a standby shares with its primary, as it shares its OIDs.
pub fn lineage() -> String {
    // SAFETY: reads the control file's copy in shared memory.
    format!("{}/{}/", unsafe { pg_sys::GetSystemIdentifier() }, process::database())
}

/// Free bytes on the disk that has this directory of the server's.
pub fn free_space(directory: &str) -> Option<u64> {
    let disk = nix::sys::statvfs::statvfs(directory).ok()?;
    Some(disk.blocks_available().saturating_mul(disk.fragment_size()))
}
