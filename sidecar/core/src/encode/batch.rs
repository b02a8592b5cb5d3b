//! Rows that wait to be encoded.

use std::collections::VecDeque;

use bq_cdc_protocol::position::Position;
use bytes::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// A row of a copy.
    Copied,
    /// Says that a history has all of a copy. It is written last, and sorts first.
    Resync,
    /// A row that a repair has read from the source.
    Repaired,
    /// A row that a repair takes out. Its cells are made by [`super::Plan::removal`].
    Removed,
    Insert,
    UpdateDelete,
    UpdateInsert,
    Delete,
    Truncate,
}

/// What a row of BigQuery says besides its cells.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub change: Change,
    pub position: Position,
    pub generation: u64,
    /// Of the commit or the snapshot, in microseconds since 2000.
    pub time: i64,
}

/// Rows of one schema, in order. Their cells stay in the frames that brought them.
#[derive(Default)]
pub struct Batch {
    frames: Vec<Bytes>,
    rows: VecDeque<(Stamp, Cells)>,
    bytes: usize,
}

#[derive(Clone, Copy)]
struct Cells {
    frame: u32,
    start: u32,
    length: u32,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Of the cells.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// `cells` is a part of `frame`, or empty for a row without values.
    #[inline]
    pub fn push(&mut self, stamp: Stamp, frame: &Bytes, cells: &[u8]) {
        if self.frames.last().is_none_or(|last| last.as_ptr_range() != frame.as_ptr_range()) {
            self.frames.push(frame.clone());
        }
        let start = if cells.is_empty() { 0 } else { cells.as_ptr().addr() - frame.as_ptr().addr() };
        let cells =
            Cells { frame: self.frames.len() as u32 - 1, start: start as u32, length: cells.len() as u32 };
        self.bytes += cells.length as usize;
        self.rows.push_back((stamp, cells));
    }

    #[inline]
    pub(super) fn first(&self) -> Option<(&Stamp, &[u8])> {
        let (stamp, cells) = self.rows.front()?;
        Some((stamp, &self.frames[cells.frame as usize][cells.start as usize..][..cells.length as usize]))
    }

    #[inline]
    pub(super) fn advance(&mut self) {
        self.bytes -= self.rows.pop_front().map_or(0, |(_, cells)| cells.length as usize);
        if self.rows.is_empty() {
            *self = Self::default();
        }
    }
}
