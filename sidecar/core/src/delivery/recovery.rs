//! Finds out where a lane stands after a stop that was not clean.

use bq_cdc_bigquery_types::{Error, TableRef, quote_identifier};
use bq_cdc_protocol::message::LaneState;
use bq_cdc_protocol::position::Position;

use crate::encode::{Anchor, Tally};
use crate::failure::{Failure, is_closed};
use crate::lanes::{Lane, lane_set};
use crate::layout::{SEQUENCE_NUMBER, SORT_KEYS};
use crate::scheduler::Table;

/// A stream that may hold more than its lane's state says.
pub struct Recovery {
    pub(super) lane: usize,
    /// To finalize, which shuts out any writer that is still alive and tells its number of rows.
    pub stream: String,
    /// If that has failed: a query to run instead, whose one value is a number of rows.
    pub query: Option<String>,
}

/// Which of a history's rows belong to a lane set.
#[derive(Clone, Copy)]
pub enum Scope {
    /// The changes of this generation and all later ones.
    Changes { first_generation: u64 },
    /// The rows of a generation's copy, or of one pass of a repair, from `first` on and before `end`.
    Copy { generation: u64, anchor: Option<Anchor>, first: Position, end: Position },
}

impl Scope {
    pub(super) fn is_copy(self) -> bool {
        matches!(self, Scope::Copy { .. })
    }

    pub(super) fn anchor(self) -> Option<Anchor> {
        match self {
            Scope::Copy { anchor, .. } => anchor,
            Scope::Changes { .. } => None,
        }
    }

    /// Counts the lane's rows after its watermark.
    pub(super) fn count(self, table: &TableRef, lane: &LaneState) -> String {
        let key = |index| format!("{}[OFFSET({index})]", quote_identifier(SORT_KEYS));
        let (generation_key, part_key) = (key(0), key(2));
        let after = lane.watermark.map(|watermark| watermark.to_string()).unwrap_or_default();
        let class = self.anchor().map_or_else(|| "copy/".into(), Anchor::prefix);
        let place = format!("SUBSTR({part_key}, {}, 50)", class.len() + 1);
        let condition = match self {
            Scope::Changes { first_generation } => format!(
                "{generation_key} >= '{first_generation:016x}' AND STRPOS({part_key}, '/') = 0 \
                 AND {SEQUENCE_NUMBER} > '{after}'"
            ),
            Scope::Copy { generation, first, end, .. } => format!(
                "{generation_key} = '{generation:016x}' AND {part_key} >= '{class}{first}' AND {part_key} < '{class}{end}' \
                 AND {place} > '{after}'"
            ),
        };
        let position = match self {
            Scope::Changes { .. } => SEQUENCE_NUMBER.into(),
            Scope::Copy { .. } => place,
        };
        // IF, because only the set's own rows have a position there.
        let is_in_lane = lane_set::condition(&position, lane);
        format!("SELECT COUNT(*) FROM {} WHERE IF({condition}, {is_in_lane}, FALSE)", table.quoted())
    }
}

/// Accounts for the rows that were stored but not recorded. False if only a query can count them.
pub(super) fn apply<R>(
    table: &Table,
    lane: &mut Lane<R>,
    recovery: &Recovery,
    rows: Result<u64, Error>,
) -> Result<bool, Failure> {
    let how = match (rows, &recovery.query) {
        (Ok(rows), None) if lane.handle_finalized(rows) => "Finalized",
        (Ok(_), None) => return Ok(false),
        // Neither its expiry nor an earlier finalization says that nothing was written.
        (Err(error), None) if is_closed(&error.kind) => return Ok(false),
        (Err(error), None) => return Err(error.into()),
        (Ok(rows), Some(_)) => {
            lane.handle_found(rows);
            "Asked the table about"
        }
        (Err(error), Some(_)) => {
            return Err(error
                .during("a stream could not be finalized, and its rows cannot be counted")
                .into());
        }
    };
    let (stream, skip) = (&recovery.stream, lane.state().skip);
    table.log("stream_recovered", format!("{how} {stream}: {skip} rows were stored but not recorded."));
    table.put_lane(lane.state(), Tally::default());
    // The count may be impossible to get a second time, so it is reported at once.
    table.unstored();
    Ok(true)
}
