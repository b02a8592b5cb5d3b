//! Reads a table block by block. A copy unlocks the table between chunks, which a scan could not survive.

use std::ops::ControlFlow;

use bq_cdc_protocol::position::Ctid;
use pgrx::pg_sys;

use super::relation::Relation;
use super::row::Tuple;
use super::transaction::Reading;
use super::{compat, memory};

const ROWS_AHEAD: usize = 4;

/// A page's rows run backwards and each row's columns forwards, which the processor does not foresee.
#[inline]
fn prefetch(tuple: &pg_sys::HeapTupleData) {
    for offset in (0..tuple.t_len.min(512) as usize).step_by(64) {
        let _line = tuple.t_data.cast::<i8>().wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch is only a hint, whatever its address.
        unsafe {
            std::arch::x86_64::_mm_prefetch(_line, std::arch::x86_64::_MM_HINT_T0)
        };
    }
}

/// Under `old_snapshot_threshold`, the block may have lost rows that the snapshot sees.
pub struct TooOld;

/// Whether this server can have that happen.
pub fn ages_snapshots() -> bool {
    compat::old_snapshot_limit().is_some()
}

pub struct Scanner {
    /// A small ring of buffers, so that a copy does not push the application's pages out.
    ring: pg_sys::BufferAccessStrategy,
    visible: Vec<(u16, pg_sys::HeapTupleData)>,
}

impl Scanner {
    /// Make one for a worker or for a user's call: its ring is freed only with their memory.
    pub fn new() -> Self {
        // SAFETY: allocated in a context that outlives the scanner.
        let ring = unsafe {
            pgrx::PgMemoryContexts::For(memory::lasting())
                .switch_to(|_| pg_sys::GetAccessStrategy(pg_sys::BufferAccessStrategyType::BAS_BULKREAD))
        };
        Self { ring, visible: Vec::new() }
    }

    /// Visits the rows of a block that the snapshot sees, until `visit` breaks.
    /// The caller has locked the relation, a heap that has this block.
    #[inline]
    pub fn block(
        &mut self,
        relation: &Relation,
        reading: &Reading,
        block: u32,
        mut visit: impl FnMut(Ctid, Option<Tuple>) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, TooOld> {
        self.visible.clear();
        // SAFETY: as a sequential scan does it. Visibility is judged under the page's lock, and the
        // pin then keeps the visible tuples in place until the buffer is released.
        unsafe {
            let (fork, mode) = (pg_sys::ForkNumber::MAIN_FORKNUM, pg_sys::ReadBufferMode::RBM_NORMAL);
            let buffer = pg_sys::ReadBufferExtended(relation.raw(), fork, block, mode, self.ring);
            pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
            let page = pg_sys::BufferGetPage(buffer);
            let header = &*page.cast::<pg_sys::PageHeaderData>();
            let changed_at = u64::from(header.pd_lsn.xlogid) << 32 | u64::from(header.pd_lsn.xrecoff);
            if changed_at > reading.snapshot.wal_end.0
                && compat::old_snapshot_limit() > Some(reading.snapshot.time)
            {
                pg_sys::UnlockReleaseBuffer(buffer);
                return Err(TooOld);
            }
            let all_visible = u32::from(header.pd_flags) & pg_sys::PD_ALL_VISIBLE != 0;
            // Postgres's accessors for a page are inline functions, which pgrx cannot call.
            let item_bytes = usize::from(header.pd_lower).saturating_sub(size_of::<pg_sys::PageHeaderData>());
            for (offset, item) in
                (1..).zip(header.pd_linp.as_slice(item_bytes / size_of::<pg_sys::ItemIdData>()))
            {
                if item.lp_flags() != pg_sys::LP_NORMAL {
                    continue;
                }
                let mut tuple = pg_sys::HeapTupleData {
                    t_len: item.lp_len(),
                    t_data: page.add(item.lp_off() as usize).cast(),
                    t_tableOid: relation.oid().into(),
                    ..Default::default()
                };
                pgrx::itemptr::item_pointer_set_all(&mut tuple.t_self, block, offset);
                if all_visible || pg_sys::HeapTupleSatisfiesVisibility(&mut tuple, reading.data, buffer) {
                    self.visible.push((offset, tuple));
                }
            }
            pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_UNLOCK as i32);
            self.visible.iter().take(ROWS_AHEAD).for_each(|(_, tuple)| prefetch(tuple));
            let flow = (0..self.visible.len()).try_for_each(|index| {
                self.visible.get(index + ROWS_AHEAD).inspect(|(_, tuple)| prefetch(tuple));
                let (offset, tuple) = &mut self.visible[index];
                visit(Ctid::new(block, *offset), Tuple::new(tuple))
            });
            pg_sys::ReleaseBuffer(buffer);
            Ok(flow)
        }
    }
}
