//! Where the next read of a polled source starts.
//!
//! A row can commit up to the look-back after it got its cursor, so a read may miss rows below the
//! highest cursor that it sees. The next read starts low enough to find them, and includes its
//! starting value, which more rows may come to share.
//!
//! - A time is its own clock: what a read missed lies within the look-back of its highest value.
//! - A number says nothing of time. What a read missed was given out within the look-back before
//!   it, and so lies above all that had been seen by then.

use bq_cdc_protocol::poll::{Mark, Scale};
use serde::{Deserialize, Serialize};

/// A number's marks are thinned to about this many in a look-back. Leaving one out only reads more.
const MARKS: i64 = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The highest time seen, or the highest number that no late row can be below.
    base: Option<i64>,
    /// Numbers that are not yet as old as the look-back, oldest first.
    marks: Vec<Mark>,
}

impl Cursor {
    /// `None` means every row. `look_back` is in microseconds.
    pub fn from(&self, scale: Scale, look_back: i64) -> Option<i64> {
        self.base.map(|base| if scale == Scale::Time { base.saturating_sub(look_back) } else { base })
    }

    /// Takes in a read that began at `began`, and that BigQuery has all of.
    /// False if the source has to be read again from its first row.
    pub fn advance(&mut self, scale: Scale, look_back: i64, began: i64, highest: Option<Mark>) -> bool {
        match (scale, highest) {
            (Scale::Time, _) => self.base = self.base.max(highest.map(|mark| mark.cursor)),
            // The rows that it had reached are gone, so its numbers may have started over.
            (Scale::Number, None) => return std::mem::take(self).base.is_none(),
            (Scale::Number, Some(mark)) => {
                let is_new = |last: &Mark| {
                    last.cursor != mark.cursor && mark.time.saturating_sub(last.time) >= look_back / MARKS
                };
                if self.base != Some(mark.cursor) && self.marks.last().is_none_or(is_new) {
                    self.marks.push(mark);
                }
                let is_old = |mark: &Mark| look_back == 0 || mark.time <= began.saturating_sub(look_back);
                let old = self.marks.iter().take_while(|mark| is_old(mark)).count();
                self.base = self.marks.drain(..old).next_back().map(|mark| mark.cursor).or(self.base);
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each tick gives out a cursor whose row commits up to the look-back later.
    #[test]
    fn no_row_that_commits_within_the_look_back_is_skipped() {
        let mut random = fastrand::Rng::with_seed(7);
        for scale in [Scale::Time, Scale::Number].repeat(100) {
            let (look_back, step) = (random.i64(0..60), random.i64(1..4));
            let value = |tick: i64| if scale == Scale::Time { tick } else { tick / step * 1000 };
            let mut rows: Vec<_> =
                (0..300).map(|tick| (value(tick), tick + random.i64(0..=look_back), false)).collect();
            let (mut cursor, mut time) = (Cursor::default(), 0);
            while time < 600 {
                time += random.i64(1..20);
                let from = cursor.from(scale, look_back);
                let mut highest = None;
                for row in rows.iter_mut().filter(|row| row.1 <= time && Some(row.0) >= from) {
                    (row.2, highest) = (true, highest.max(Some(row.0)));
                }
                assert!(cursor.advance(scale, look_back, time, highest.map(|cursor| Mark { cursor, time })));
                assert!(cursor.marks.len() <= 2 * MARKS as usize);
            }
            assert!(rows.iter().all(|row| row.2), "{scale:?} with a look-back of {look_back}");
            let at_rest = if scale == Scale::Time { 299 - look_back } else { value(299) };
            assert_eq!(cursor.from(scale, look_back), Some(at_rest));
        }
    }

    #[test]
    fn numbers_that_start_over_call_for_every_row() {
        let mut cursor = Cursor::default();
        assert!(cursor.advance(Scale::Number, 0, 1, Some(Mark { cursor: 90, time: 2 })));
        assert_eq!(cursor.from(Scale::Number, 0), Some(90));
        assert!(!cursor.advance(Scale::Number, 0, 3, None));
        assert_eq!(cursor.from(Scale::Number, 0), None);
        assert!(cursor.advance(Scale::Number, 0, 4, None), "an empty source is read once");
    }
}
