//! Which lane a row takes, and when the number of lanes may change.
//!
//! A row's lane depends only on its position and the number of lanes, so a replay deals the rows out
//! as before and each lane's count stays true. That number changes only at a *resize point*: a position
//! with every row up to it in BigQuery and none after it. All the lanes then get that watermark and the
//! new number in one commit, and so no replay ever meets a row that was dealt by an earlier number.

use std::collections::BTreeMap;

use bq_cdc_protocol::message::LaneState;
use bq_cdc_protocol::position::Position;
use serde::{Deserialize, Serialize};

pub const MAX_LANES: u16 = 64;
/// So that lane 302 reads as the third lane of set 3.
const IDS_PER_SET: i64 = 100;
/// Commits lie at multiples of eight, and tables take turns in a transaction. A prime evens both out.
const PRIME: u64 = 251;

/// A lane's own id is that of its set, followed by two digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaneSetId(pub i64);

pub fn of(lane: i64) -> LaneSetId {
    LaneSetId(lane.div_euclid(IDS_PER_SET))
}

/// The stored lanes of a set, in order.
pub fn lanes(
    stored: &BTreeMap<i64, LaneState>,
    LaneSetId(set): LaneSetId,
) -> impl Iterator<Item = &LaneState> + Clone {
    stored.range(set * IDS_PER_SET..(set + 1) * IDS_PER_SET).map(|(_, lane)| lane)
}

/// Whether these are all the lanes that the set had when they were stored.
pub fn is_whole(lanes: &[LaneState]) -> bool {
    let is_in_place = |(index, lane): (i64, &LaneState)| {
        lane.lane % IDS_PER_SET == index && usize::from(lane.width) == lanes.len()
    };
    (0..).zip(lanes).all(is_in_place)
}

#[inline]
pub fn lane_of(position: Position, width: usize) -> usize {
    let sum = u64::from(position.major as u32) + u64::from(position.ordinal as u32);
    if width == 1 { 0 } else { usize::from((sum % PRIME) as u8 % width as u8) }
}

/// [`lane_of`] in GoogleSQL, as a condition on the text of a position.
pub fn condition(position: &str, lane: &LaneState) -> String {
    let low_half = |start| format!("CAST(CONCAT('0x', SUBSTR({position}, {start}, 8)) AS INT64)");
    let (major, ordinal, index) = (low_half(9), low_half(26), lane.lane % IDS_PER_SET);
    format!("MOD(MOD({major} + {ordinal}, {PRIME}), {}) = {index}", lane.width)
}

/// Whether `last`, the furthest row that has come by, is a resize point once the lanes are drained.
/// During a replay it is not: BigQuery has rows that are yet to come by.
pub fn is_resize_point<'a>(mut lanes: impl Iterator<Item = &'a LaneState>, last: Option<Position>) -> bool {
    lanes.all(|lane| lane.skip == 0 && lane.watermark <= last)
}

/// The lanes of a set that has `width` lanes from the resize point on. A new set has no lanes and no such point.
pub fn resize(
    LaneSetId(set): LaneSetId,
    old: &[LaneState],
    at: Option<Position>,
    width: u16,
) -> Vec<LaneState> {
    let lane = |index: u16| LaneState {
        lane: set * IDS_PER_SET + i64::from(index),
        width,
        watermark: at,
        row_count: if index == 0 { old.iter().map(|lane| lane.row_count).sum() } else { 0 },
        ..old.get(usize::from(index)).cloned().unwrap_or_default()
    };
    (0..width).map(lane).collect()
}

#[cfg(test)]
mod tests {
    use bq_cdc_protocol::position::{Ctid, Lsn};

    use super::*;

    #[test]
    fn common_patterns_of_positions_fill_the_lanes_evenly() {
        let patterns: [fn(u64) -> Position; 4] = [
            |n| Position::change(Lsn(1 << 40), n, Position::NEW),
            |n| Position::change(Lsn(1 << 40), n * 16, Position::NEW),
            |n| Position::change(Lsn(n * 256), 0, Position::NEW),
            |n| Position::copied(16_384, Ctid::new(n as u32, 1)),
        ];
        for pattern in patterns {
            let mut counts = [0; 16];
            (0..16_000).for_each(|n| counts[lane_of(pattern(n), 16)] += 1);
            assert!(counts.iter().all(|count| (900..1100).contains(count)), "{counts:?}");
        }
    }

    #[test]
    fn a_set_that_lacks_a_lane_is_not_whole() {
        let lanes = resize(LaneSetId(3), &[], None, 3);
        assert!(is_whole(&lanes) && lanes.iter().all(|lane| of(lane.lane) == LaneSetId(3)));
        assert!(!is_whole(&lanes[..2]) && !is_whole(&lanes[1..]));
    }
}
