//! Reads records from the WAL's files.

use std::ffi::{CStr, c_char};
use std::ptr::{null, null_mut};

use bq_cdc_protocol::position::Lsn;
use pgrx::pg_sys::{self, XLogReaderState as Reader};

use super::compat::{self, Record};
use super::process;

/// A check for interrupts reads the clock.
const RECORDS_PER_CHECK: u64 = 64;

// Without pgrx's boundary for errors: callers of the first give it one, and the reader calls the others from C.
unsafe extern "C-unwind" {
    pub(super) fn XLogReadRecord(reader: *mut Reader, error: *mut *mut c_char) -> *mut pg_sys::XLogRecord;
    fn read_local_xlog_page(
        reader: *mut Reader,
        page: u64,
        length: i32,
        record: u64,
        buffer: *mut c_char,
    ) -> i32;
    fn wal_segment_open(reader: *mut Reader, segment: pg_sys::XLogSegNo, timeline: *mut u32);
    fn wal_segment_close(reader: *mut Reader);
}

pub(super) fn routine(page_read: pg_sys::XLogPageReadCB) -> pg_sys::XLogReaderRoutine {
    pg_sys::XLogReaderRoutine {
        page_read,
        segment_open: Some(wal_segment_open),
        segment_close: Some(wal_segment_close),
    }
}

/// # Safety
/// The reader has just returned no record, and this error.
#[cold]
pub(super) unsafe fn fail(reader: *mut Reader, error: *mut c_char) -> ! {
    // SAFETY: the caller's promise.
    let (position, cause) = unsafe {
        (Lsn((*reader).EndRecPtr), if error.is_null() { c"no record" } else { CStr::from_ptr(error) })
    };
    pgrx::error!("bq_cdc could not read the WAL at {position}: {}", cause.to_string_lossy())
}

/// Visits the wanted records from the one at `first` to the one at `last`. A slot must hold them.
#[inline]
pub(super) fn each(
    [first, last]: [Lsn; 2],
    is_wanted: impl Fn(&Record) -> bool,
    mut visit: impl FnMut(&Record),
) {
    // SAFETY: the reader and its buffers are in the current memory context, which outlives this call. A record is
    // used only until the next is read. An error ends the process, and with it the reader's open file.
    unsafe {
        let mut routine = routine(Some(read_local_xlog_page));
        let reader = pg_sys::XLogReaderAllocate(pg_sys::wal_segment_size, null(), &mut routine, null_mut());
        if reader.is_null() {
            pgrx::ereport!(ERROR, pgrx::PgSqlErrorCode::ERRCODE_OUT_OF_MEMORY, "out of memory");
        }
        pg_sys::XLogBeginRead(reader, first.0);
        for count in 0_u64.. {
            if count % RECORDS_PER_CHECK == 0 {
                process::check_interrupts();
            }
            let mut error = null_mut();
            // A boundary costs as much as a small record.
            let found = pg_sys::ffi::pg_guard_ffi_boundary(|| {
                while !XLogReadRecord(reader, &mut error).is_null() {
                    let record = compat::record(reader);
                    if is_wanted(&record) || record.position >= last {
                        return true;
                    }
                }
                false
            });
            if !found {
                fail(reader, error);
            }
            let record = compat::record(reader);
            if is_wanted(&record) {
                visit(&record);
            }
            if record.position >= last {
                break;
            }
        }
        pg_sys::XLogReaderFree(reader);
    }
}
