//! How a generation's copy is cut into ranges, and which of them to read next.
//!
//! Each range has a lane set, so a copy resumes at the last row that BigQuery has. A history's readers
//! tell a complete copy by its last row, which carries a mark. So its ranges end at that row, and
//! the last range is read only when all the others are done.

use std::collections::BTreeMap;

use bq_cdc_protocol::message::LaneState;
use bq_cdc_protocol::position::{Ctid, Lsn, Position, Snapshot};
use bq_cdc_protocol::scan::{Began, Export};
use bq_cdc_protocol::schema::Leaf;
use serde::{Deserialize, Serialize};

use crate::lanes::lane_set::{self, LaneSetId};

/// Ranges grow beyond `bq_cdc.copy_range_size` to stay near this many, since each is stored.
const MAX_RANGES: u64 = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CopyPlan {
    pub snapshot: Snapshot,
    /// Set for a history.
    pub export: Option<String>,
    /// A history's later generation opens with a `RESYNC` row, in the first range's lane.
    opens_with_marker: bool,
    pub leaves: Vec<Leaf>,
    range_blocks: u32,
    #[serde(rename = "first_lane")]
    first_set: i64,
    /// `None` while a history's last row is not known.
    ranges: Option<Vec<Range>>,
    pub last_row: Option<Position>,
    /// No copied row is newer than this.
    #[serde(rename = "horizon")]
    pub end_lsn: Lsn,
}

/// Blocks of one relation. `leaf` is `None` for the one range of a copy without rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub leaf: Option<Leaf>,
    pub start: u32,
    pub end: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    FindLastRow,
    Copy { set: LaneSetId, range: Range, with_marker: bool },
}

impl Range {
    /// The position before all the rows of a block.
    pub fn position(&self, block: u32) -> Position {
        Position::copied(self.leaf.map_or(0, |leaf| leaf.oid), Ctid::new(block, 0))
    }

    /// The row that the range's copier goes on after: where its slowest lane is.
    pub fn resume(&self, lanes: &BTreeMap<i64, LaneState>, set: LaneSetId) -> Ctid {
        let slowest = lane_set::lanes(lanes, set).map(|lane| lane.watermark).min().flatten();
        Ctid(slowest.unwrap_or_default().max(self.position(self.start)).ordinal)
    }
}

fn is_done(lanes: &BTreeMap<i64, LaneState>, set: LaneSetId) -> bool {
    lane_set::lanes(lanes, set).any(|lane| lane.done)
}

impl CopyPlan {
    pub fn new(began: &Began, generation: u64, first_set: i64) -> Self {
        let blocks: u64 = began.leaves.iter().map(|leaf| u64::from(leaf.blocks)).sum();
        let mut plan = Self {
            snapshot: began.snapshot.clone(),
            export: began.export.clone(),
            opens_with_marker: began.export.is_some() && generation > 0,
            leaves: began.leaves.clone(),
            range_blocks: u32::try_from(blocks / MAX_RANGES)
                .unwrap_or(u32::MAX)
                .max(began.range_blocks)
                .max(1),
            first_set,
            ranges: None,
            last_row: None,
            end_lsn: began.snapshot.wal_end,
        };
        if plan.export.is_none() {
            plan.ranges = Some(plan.cut(plan.leaves.iter().map(|&leaf| (leaf, leaf.blocks))));
        }
        plan
    }

    fn cut(&self, extents: impl Iterator<Item = (Leaf, u32)>) -> Vec<Range> {
        let cut = |(leaf, blocks): (Leaf, u32)| {
            let starts = (0..blocks).step_by(self.range_blocks as usize);
            starts.map(move |start| Range {
                leaf: Some(leaf),
                start,
                end: start.saturating_add(self.range_blocks).min(blocks),
            })
        };
        extents.flat_map(cut).collect()
    }

    /// Plans a history's ranges, given its last row's relation and place.
    pub(super) fn end_at(&mut self, last_row: Option<(u32, Ctid)>) {
        let (oid, end) = last_row.map_or((0, 0), |(oid, ctid)| (oid, ctid.block().saturating_add(1)));
        let extents = self.leaves.iter().filter(|leaf| leaf.oid <= oid);
        let mut ranges = self.cut(
            extents.map(|&leaf| (leaf, if leaf.oid == oid { end.min(leaf.blocks) } else { leaf.blocks })),
        );
        match ranges.as_mut_slice() {
            [] => ranges.push(Range { leaf: None, start: 0, end: 1 }),
            // Nothing can be read beside the last range, so it is kept short.
            [_, .., last] if last.end - last.start > 1 => {
                last.end -= 1;
                let closing = Range { start: last.end, end: last.end + 1, ..*last };
                ranges.push(closing);
            }
            _ => {}
        }
        (self.ranges, self.last_row) =
            (Some(ranges), last_row.map(|(oid, ctid)| Position::copied(oid, ctid)));
    }

    /// The first lane set that is not this copy's, however its ranges turn out.
    pub fn sets_end(&self) -> i64 {
        let ranges = self.leaves.iter().map(|leaf| i64::from(leaf.blocks.div_ceil(self.range_blocks)));
        self.first_set + ranges.sum::<i64>() + 1
    }

    pub fn has_set(&self, set: LaneSetId) -> bool {
        (self.first_set..self.first_set + self.ranges.as_ref().map_or(0, Vec::len) as i64).contains(&set.0)
    }

    pub fn under(&self) -> Option<Export> {
        self.export.clone().map(|name| Export { name, snapshot: self.snapshot.clone() })
    }

    fn ranges(&self) -> impl Iterator<Item = (LaneSetId, Range)> {
        (self.first_set..).map(LaneSetId).zip(self.ranges.iter().flatten().copied())
    }

    /// What is left to do and may be done now. Empty once every row is in BigQuery.
    pub fn jobs(&self, lanes: &BTreeMap<i64, LaneState>) -> Vec<Job> {
        if self.ranges.is_none() {
            return vec![Job::FindLastRow];
        }
        let open = self.ranges().filter(|&(set, _)| !is_done(lanes, set));
        let mut jobs: Vec<_> = open
            .map(|(set, range)| Job::Copy {
                set,
                range,
                with_marker: self.opens_with_marker && set.0 == self.first_set,
            })
            .collect();
        if self.export.is_some() && jobs.len() > 1 {
            jobs.pop();
        }
        jobs
    }

    /// The rows that BigQuery has, and their share of the blocks.
    pub fn progress(&self, lanes: &BTreeMap<i64, LaneState>) -> (u64, f64) {
        let (mut rows, mut passed, mut blocks) = (0, 0, 0);
        let row_count = |set| lane_set::lanes(lanes, set).map(|lane| lane.row_count);
        for (set, range) in self.ranges() {
            let reached = if is_done(lanes, set) { range.end } else { range.resume(lanes, set).block() };
            blocks += u64::from(range.end - range.start);
            passed += u64::from(reached - range.start);
            rows += row_count(set).sum::<u64>();
        }
        // The marker takes the first lane.
        let opened = self.opens_with_marker && row_count(LaneSetId(self.first_set)).next() > Some(0);
        (rows - u64::from(opened), passed as f64 / blocks.max(1) as f64)
    }
}
