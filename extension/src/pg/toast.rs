//! Fetches a large value that an update left alone, while decoding.
//!
//! A TOASTed value never changes, so whatever is found under its id is exact, however late we
//! look. Two things make Postgres's own detoasting useless here. It raises an error once a
//! reader has pruned the chunks; here the value is simply gone, because a later change has
//! replaced it. And it opens the file that the catalog named at the time, which VACUUM FULL has since
//! emptied; here the old cache entries are pointed at today's files, where the ids are the same.
//! That rewrite may also have moved the value into its row, and then no later change need come.

use std::cell::{Cell, RefCell};
use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use pgrx::pg_sys::{self, Datum};
use pgrx::{PgTryBuilder, varlena};
use rustc_hash::FxHashSet;

use super::compat::{self, FileId};
use super::relation::{Lock, Relation};
use super::{catalog, process};

const LOCK_LIMIT: Duration = Duration::from_millis(200);

/// The value's place in its TOAST table, if that is all the tuple holds.
///
/// # Safety
/// The Datum is a varlena.
pub(super) unsafe fn pointer(value: Datum) -> Option<pg_sys::varatt_external> {
    let value = value.cast_mut_ptr::<pg_sys::varlena>();
    // SAFETY: an external datum with this tag holds an unaligned pointer struct.
    unsafe {
        let on_disk = varlena::varatt_is_1b_e(value)
            && u32::from(varlena::vartag_external(value)) == pg_sys::vartag_external::VARTAG_ONDISK;
        on_disk.then(|| varlena::vardata_1b_e(value).cast::<pg_sys::varatt_external>().read_unaligned())
    }
}

thread_local!(static LOST: Cell<bool> = const { Cell::new(false) });

/// Whether, since the last call, a value was missing from a table that has been rewritten.
#[inline]
pub fn take_lost() -> bool {
    LOST.take()
}

/// The value as it was stored, perhaps compressed, in the current memory context. The error is a
/// relation that someone keeps locked. This belongs in a subtransaction, since it may raise errors too.
pub(super) fn fetch(pointer: &pg_sys::varatt_external) -> Result<Option<Datum>, u32> {
    let table = pointer.va_toastrelid.to_u32();
    let _table_lock = lock(table)?;
    let found = match catalog::present_index(table) {
        Some(index) => lock(index).map(|_index_lock| find(pointer, index))?,
        None => None,
    };
    let file_now = || catalog::present_file(table).map(|file| compat::file_number(&file));
    if found.is_none() && file_now() != Relation::open(table).map(|then| then.file()) {
        LOST.set(true);
    }
    Ok(found)
}

/// Every table waits meanwhile, so this waits briefly, and only once for each spell of another's lock.
fn lock(relation: u32) -> Result<Lock, u32> {
    thread_local!(static BLOCKED: RefCell<FxHashSet<u32>> = RefCell::default());
    let (started, was_blocked) =
        (Instant::now(), BLOCKED.with_borrow_mut(|blocked| blocked.remove(&relation)));
    loop {
        if let Some(lock) = Lock::attempt(relation) {
            return Ok(lock);
        } else if was_blocked || started.elapsed() >= LOCK_LIMIT {
            BLOCKED.with_borrow_mut(|blocked| blocked.insert(relation));
            return Err(relation);
        }
        process::sleep(Duration::from_millis(10));
    }
}

/// The caller has locked the TOAST table, and the index that it has today.
fn find(pointer: &pg_sys::varatt_external, index_oid: u32) -> Option<Datum> {
    let table_oid = pointer.va_toastrelid.to_u32();
    let files = [catalog::present_file(table_oid)?, catalog::present_file(index_oid)?];
    // Every TOAST index has the same shape, so the entry of an earlier one can read today's.
    let index = Relation::open(catalog::index_then(table_oid)?)?;
    let table = Relation::open(table_oid)?;
    let mut key = catalog::oid_key(1, pointer.va_valueid.to_u32());
    let size = (pointer.va_extinfo & pg_sys::VARLENA_EXTSIZE_MASK) as usize;

    // SAFETY: both relations are open and today's files are locked. No lock is taken between the
    // two redirections, so nothing rebuilds the entries. `read` fills at most `size` bytes.
    unsafe {
        let value = pg_sys::palloc(pg_sys::VARHDRSZ + size).cast::<u8>();
        let before = [redirect(&table, files[0]), redirect(&index, files[1])];
        let room = std::slice::from_raw_parts_mut(value.add(pg_sys::VARHDRSZ), size);
        let restore = AssertUnwindSafe(|| {
            redirect(&table, before[0]);
            redirect(&index, before[1]);
        });
        let complete = PgTryBuilder::new(AssertUnwindSafe(|| read(&table, &index, &mut key, room)))
            .finally(move || (*restore)())
            .execute();

        varlena::set_varsize_4b(value.cast(), (pg_sys::VARHDRSZ + size) as i32);
        if size + pg_sys::VARHDRSZ < pointer.va_rawsize as usize {
            *value |= if cfg!(target_endian = "little") { 0x02 } else { 0x40 };
        }
        complete.then(|| value.into())
    }
}

/// Points the cache entry at another file, and returns the one it had.
///
/// # Safety
/// The file is of the same kind of relation, and the old one is put back before any other use.
unsafe fn redirect(relation: &Relation, file: FileId) -> FileId {
    // SAFETY: the entry is open. `rd_amcache` is one allocation that an index fills again on demand.
    unsafe {
        let entry = relation.raw();
        let before = std::mem::replace(compat::file_of(&mut *entry), file);
        if compat::file_number(&before) != compat::file_number(&file) {
            compat::close_files(entry);
            let cache = std::mem::take(&mut (*entry).rd_amcache);
            if !cache.is_null() {
                pg_sys::pfree(cache);
            }
        }
        before
    }
}

/// Whether the chunks under `key` filled `room` exactly, with none missing.
///
/// # Safety
/// `table` is a TOAST table, `index` is its index, and their files are locked.
unsafe fn read(
    table: &Relation,
    index: &Relation,
    key: &mut pg_sys::ScanKeyData,
    mut room: &mut [u8],
) -> bool {
    let mut snapshot = compat::toast_snapshot();
    let (mut values, mut nulls) = ([Datum::null(); 3], [false; 3]);
    // SAFETY: a TOAST row is (id, sequence number, bytes), never NULL and never TOASTed itself.
    unsafe {
        let scan = pg_sys::systable_beginscan_ordered(table.raw(), index.raw(), &mut snapshot, 1, key);
        for expected in 0.. {
            let tuple = pg_sys::systable_getnext_ordered(scan, pg_sys::ScanDirection::ForwardScanDirection);
            if tuple.is_null() {
                break;
            }
            pg_sys::heap_deform_tuple(tuple, table.descriptor(), values.as_mut_ptr(), nulls.as_mut_ptr());
            let chunk = varlena::varlena_to_byte_slice(values[2].cast_mut_ptr());
            if values[1].value() as u32 != expected {
                break;
            }
            let Some(part) = room.split_off_mut(..chunk.len()) else { break };
            part.copy_from_slice(chunk);
        }
        pg_sys::systable_endscan_ordered(scan);
    }
    room.is_empty()
}
