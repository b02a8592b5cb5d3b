//! How a generation's copy is cut into ranges, and which of them to read next.
//!
//! Each range has a lane set, so a copy resumes at the last row that BigQuery has. A history's readers
//! tell a complete copy by its marker, a row of its own that is written when all the ranges are done.
//! A repair reads its scope by such a plan too, and has no marker.

use std::collections::BTreeMap;

use bq_cdc_protocol::message::LaneState;
use bq_cdc_protocol::position::{Ctid, Lsn, Position, Snapshot};
use bq_cdc_protocol::scan::{Began, Export};
use bq_cdc_protocol::schema::Leaf;
use serde::{Deserialize, Serialize};

use crate::encode::Anchor;
use crate::lanes::lane_set::{self, LaneSetId};

/// Ranges grow beyond `bq_cdc.copy_range_size` to stay near this many, since each is stored.
const MAX_RANGES: u64 = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CopyPlan {
    pub snapshot: Snapshot,
    /// Set for a history, and for a mirror that numbers rows.
    pub export: Option<String>,
    /// Set for a history's generation: until when, before the snapshot, the earlier ones are right.
    /// Zero if that is only known of their last row. Also set for a history's repair that reads partitions. If those have no
    /// rows by then, it writes a delete without values, so that the gap before its snapshot shows in the history.
    pub marker: Option<i64>,
    /// The last description of the generation before it does not lead to its own without a change of rows.
    #[serde(default)]
    pub(super) follows_drift: bool,
    /// Set for a repair.
    pub anchor: Option<Anchor>,
    #[serde(rename = "first_lane")]
    first_set: i64,
    ranges: Vec<Range>,
    /// No copied row is newer than this.
    #[serde(rename = "horizon")]
    pub end_lsn: Lsn,
}

/// Blocks of one relation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub leaf: Leaf,
    pub start: u32,
    pub end: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Copy {
        set: LaneSetId,
        range: Range,
    },
    /// Write the marker. It takes no copier, and neither does the next.
    Mark(LaneSetId),
    /// Take the rows of the first repair out.
    Remove(LaneSetId),
}

impl Range {
    /// The position before all the rows of a block.
    pub fn position(&self, block: u32) -> Position {
        Position::copied(self.leaf.oid, Ctid::new(block, 0))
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
    /// For the rows of `began.leaves`.
    pub(super) fn new(began: &Began, first_set: i64) -> Self {
        let blocks: u64 = began.leaves.iter().map(|leaf| u64::from(leaf.blocks)).sum();
        let step = u32::try_from(blocks / MAX_RANGES).unwrap_or(u32::MAX).max(began.range_blocks).max(1);
        let cut = |&leaf: &Leaf| {
            let starts = (0..leaf.blocks).step_by(step as usize);
            starts.map(move |start| Range { leaf, start, end: start.saturating_add(step).min(leaf.blocks) })
        };
        Self {
            snapshot: began.snapshot.clone(),
            export: began.export.clone(),
            marker: None,
            follows_drift: false,
            anchor: None,
            first_set,
            ranges: began.leaves.iter().flat_map(cut).collect(),
            end_lsn: began.snapshot.wal_end,
        }
    }

    /// The first lane set that is not this copy's.
    pub fn sets_end(&self) -> i64 {
        self.first_set + self.ranges.len() as i64 + 1
    }

    pub fn has_set(&self, set: LaneSetId) -> bool {
        (self.first_set..self.sets_end()).contains(&set.0)
    }

    pub fn under(&self) -> Option<Export> {
        self.export.clone().map(|name| Export { name, snapshot: self.snapshot.clone() })
    }

    fn ranges(&self) -> impl Iterator<Item = (LaneSetId, Range)> {
        (self.first_set..).map(LaneSetId).zip(self.ranges.iter().copied())
    }

    /// The ranges that BigQuery lacks rows of.
    pub fn jobs(&self, lanes: &BTreeMap<i64, LaneState>) -> Vec<Job> {
        let open = self.ranges().filter(|&(set, _)| !is_done(lanes, set));
        open.map(|(set, range)| Job::Copy { set, range }).collect()
    }

    /// What is left to do once there are no other jobs, and the stream has reached [`Self::end_lsn`].
    pub fn last_job(&self, lanes: &BTreeMap<i64, LaneState>) -> Option<Job> {
        let set = LaneSetId(self.sets_end() - 1);
        let is_due = self.marker.is_some() && (self.anchor.is_none() || self.progress(lanes).0 == 0);
        (is_due && !is_done(lanes, set)).then_some(Job::Mark(set))
    }

    /// The rows that BigQuery has, and their share of the blocks.
    pub fn progress(&self, lanes: &BTreeMap<i64, LaneState>) -> (u64, f64) {
        let (mut rows, mut passed, mut blocks) = (0, 0, 0);
        for (set, range) in self.ranges() {
            let reached = if is_done(lanes, set) { range.end } else { range.resume(lanes, set).block() };
            blocks += u64::from(range.end - range.start);
            passed += u64::from(reached - range.start);
            rows += lane_set::lanes(lanes, set).map(|lane| lane.row_count).sum::<u64>();
        }
        (rows, passed as f64 / blocks.max(1) as f64)
    }
}
