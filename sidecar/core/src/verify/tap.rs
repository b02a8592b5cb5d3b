//! Lets a check watch a table's changes on their way to BigQuery. It never holds them up.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// A check that is this far behind gets no further changes, and knows it.
const MAX_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Caught {
    /// Each is a whole number of [`bq_cdc_protocol::rows`] entries.
    pub segments: Vec<Vec<u8>>,
    pub has_overflowed: bool,
    bytes: usize,
}

/// Those who watch one table.
#[derive(Default)]
pub struct Taps(Mutex<Vec<Weak<Mutex<Caught>>>>);

impl Taps {
    pub fn open(&self) -> Tap {
        let caught = Arc::default();
        self.0.lock().push(Arc::downgrade(&caught));
        Tap(caught)
    }

    /// Must see entries before any row of theirs is sent.
    pub fn offer(&self, entries: &[u8]) {
        self.0.lock().retain(|tap| {
            let Some(tap) = tap.upgrade() else { return false };
            let mut caught = tap.lock();
            caught.bytes += entries.len();
            caught.has_overflowed = caught.bytes > MAX_BYTES;
            if !caught.has_overflowed {
                // A copy, since a part of a frame would keep all of it past the memory budget.
                caught.segments.push(entries.to_vec());
            }
            !caught.has_overflowed
        });
    }
}

/// Watches until it is dropped.
pub struct Tap(Arc<Mutex<Caught>>);

impl Tap {
    /// What has passed since the last call.
    pub fn take(&self) -> Caught {
        std::mem::take(&mut self.0.lock())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tap_that_is_not_emptied_says_that_it_missed_changes() {
        let taps = Taps::default();
        let (slow, quick) = (taps.open(), taps.open());
        for _ in 0..3 {
            taps.offer(&vec![0; MAX_BYTES / 2]);
            assert!(!quick.take().has_overflowed);
        }
        let caught = slow.take();
        assert_eq!((caught.segments.len(), caught.has_overflowed), (2, true));
    }
}
