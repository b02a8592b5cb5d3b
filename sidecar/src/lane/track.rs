//! Which lane a row takes, and when the number of lanes may change. No I/O.
//!
//! A row's lane depends only on its position and the track's *width*, so a replay deals the rows
//! out as before and each lane's count stays true. The width changes only at a *cut*: a position
//! with every row up to it in BigQuery and none after it. All the lanes then get that watermark and
//! the new width in one commit, and so no replay ever meets a row that went by an earlier width.

use std::collections::BTreeMap;

use bq_cdc_protocol::message::LaneState;
use bq_cdc_protocol::position::Position;

pub const MAX_WIDTH: u16 = 64;
/// So that lane 302 reads as the third lane of track 3.
const IDS_PER_TRACK: i64 = 100;
/// Commits lie at multiples of eight, and tables take turns in a transaction. A prime evens both out.
const PRIME: u64 = 251;

pub fn track_of(lane: i64) -> i64 {
    lane.div_euclid(IDS_PER_TRACK)
}

/// The stored lanes of a track, in order.
pub fn lanes(stored: &BTreeMap<i64, LaneState>, track: i64) -> impl Iterator<Item = &LaneState> + Clone {
    stored.range(track * IDS_PER_TRACK..(track + 1) * IDS_PER_TRACK).map(|(_, lane)| lane)
}

/// Whether these are all the lanes that the track had when they were stored.
pub fn is_whole(lanes: &[LaneState]) -> bool {
    let is_in_place = |(index, lane): (i64, &LaneState)| {
        lane.lane % IDS_PER_TRACK == index && usize::from(lane.width) == lanes.len()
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
    let (major, ordinal, index) = (low_half(9), low_half(26), lane.lane % IDS_PER_TRACK);
    format!("MOD(MOD({major} + {ordinal}, {PRIME}), {}) = {index}", lane.width)
}

/// Whether `last`, the furthest row that has come by, is a cut once the lanes are drained.
/// During a replay it is not: BigQuery has rows that are yet to come by.
pub fn is_cut<'a>(mut lanes: impl Iterator<Item = &'a LaneState>, last: Option<Position>) -> bool {
    lanes.all(|lane| lane.skip == 0 && lane.watermark <= last)
}

/// The lanes of a track that has `width` from the cut on. A new track has no lanes and no cut.
pub fn recut(track: i64, old: &[LaneState], cut: Option<Position>, width: u16) -> Vec<LaneState> {
    let lane = |index: u16| LaneState {
        lane: track * IDS_PER_TRACK + i64::from(index),
        width,
        watermark: cut,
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
    fn a_track_that_lacks_a_lane_is_not_whole() {
        let lanes = recut(3, &[], None, 3);
        assert!(is_whole(&lanes) && lanes.iter().all(|lane| track_of(lane.lane) == 3));
        assert!(!is_whole(&lanes[..2]) && !is_whole(&lanes[1..]));
    }
}
