//! What is stored about a table, and how it may change. No I/O.
//!
//! A *generation* is one copy of the table and the commits that its snapshot does not contain.
//! Beginning one is the only repair there is. A *run* is a stretch of the stream without a gap,
//! and may span generations.

use std::collections::BTreeMap;

use bq_cdc_protocol::message::{Began, LaneState, Phase, Problem, TableStatus, WriteMode};
use bq_cdc_protocol::position::{Commit, Lsn, Position, Snapshot};
use bq_cdc_protocol::schema::{Makeup, Schema};
use serde::{Deserialize, Serialize};

use super::copy_plan::CopyPlan;
use super::drift;
use crate::layout::Layout;

/// Raised when a release stores what an earlier one would misread.
const FORMAT: u32 = 1;

/// Stored as JSON in `bq_cdc.table_state`, where the views read some of it by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableState {
    /// The calls of `bq_cdc.resync` that have been taken up.
    pub resyncs: i64,
    /// A user has asked for the next generation, which may therefore overrule another server's.
    pub takes_over: bool,
    /// The last that began.
    pub generation: Option<u64>,
    pub physical: Option<Physical>,
    /// A mirror's earlier physical tables, to delete once the view has left them.
    pub retired: Vec<String>,
    pub layout: Layout,
    pub run: Option<Run>,
    /// Of the last complete copy.
    pub copied_rows: u64,
    next_lane: i64,
}

#[derive(Serialize, Deserialize)]
struct Document<T> {
    format: u32,
    #[serde(flatten)]
    state: T,
}

/// The BigQuery table that rows are appended to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Physical {
    pub name: String,
    /// The TRUNCATE that it dates from.
    pub since: Position,
    /// If it is missing while this is set, someone has deleted it.
    pub created: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub life: i64,
    /// The lane of the changes.
    pub lane: i64,
    pub first_generation: u64,
    /// The generations that a replay may still meet, oldest first.
    pub handovers: Vec<(u64, Snapshot)>,
    /// The table as of `described_at` in the newest generation.
    pub schema: Schema,
    makeup: Makeup,
    described_at: Position,
    /// Why the newest generation no longer matches the source.
    pub stale: Option<String>,
    /// Until the newest generation's copy is complete.
    pub copy: Option<CopyPlan>,
}

/// Who is beginning a generation.
pub struct Beginning<'a> {
    pub mode: WriteMode,
    pub bq_name: &'a str,
    pub life: i64,
    /// The highest generation that BigQuery has seen. Ours can be behind, after a restore.
    pub seen: Option<u64>,
    /// No replay starts before this.
    pub delivered: Lsn,
}

/// The generation that a commit belongs to: the newest whose copy lacks it.
pub fn generation_of(handovers: &[(u64, Snapshot)], commit: &Commit) -> Option<u64> {
    handovers.iter().rev().find(|(_, snapshot)| !snapshot.contains(commit)).map(|&(generation, _)| generation)
}

/// BigQuery loses rows that are sent to a table soon after its name is reused, so names hold a
/// position. A replay comes to the same name.
fn physical_name(bq_name: &str, generation: u64, lsn: u64, ordinal: Option<u64>) -> String {
    let ordinal = ordinal.map(|ordinal| format!("_{ordinal:x}")).unwrap_or_default();
    format!("{bq_name}__g{generation}_{lsn:x}{ordinal}")
}

impl TableState {
    pub fn to_json(&self) -> String {
        serde_json::to_string(&Document { format: FORMAT, state: self }).unwrap_or_default()
    }

    /// State that cannot be read is an error. Starting afresh instead could write rows twice.
    pub fn from_json(json: Option<&str>, lanes: &[LaneState]) -> Result<Self, Problem> {
        let cause = match json.map(serde_json::from_str::<Document<Self>>) {
            None if lanes.is_empty() => return Ok(Self::default()),
            Some(Ok(Document { format: FORMAT, state })) => return Ok(state),
            None => "it is missing, though the table has lanes".into(),
            Some(Ok(Document { format, .. })) => {
                format!("it has format {format}, and this sidecar knows {FORMAT}")
            }
            Some(Err(error)) => format!("it is malformed at column {}", error.column()),
        };
        let hint = "Run a sidecar of the release that wrote it, or remove the table and add it again for a new copy.";
        Err(Problem::new(format!("cannot read the table's row of bq_cdc.table_state: {cause}"), hint))
    }

    /// The run, if its newest generation is sound.
    pub fn sound_run(&self) -> Option<&Run> {
        self.run.as_ref().filter(|run| run.stale.is_none())
    }

    pub fn copy(&self) -> Option<&CopyPlan> {
        self.sound_run()?.copy.as_ref()
    }

    pub fn copy_mut(&mut self) -> Option<&mut CopyPlan> {
        self.run.as_mut()?.copy.as_mut()
    }

    pub fn has_lane(&self, lane: i64) -> bool {
        self.run
            .as_ref()
            .is_some_and(|run| run.lane == lane || run.copy.as_ref().is_some_and(|copy| copy.has_lane(lane)))
    }

    pub fn status(&self, lanes: &BTreeMap<i64, LaneState>, problem: Option<Problem>) -> TableStatus {
        let (phase, (copied_rows, copied_share)) = match (self.sound_run(), self.copy()) {
            (None, _) => (Phase::Pending, (0, 0.0)),
            (_, Some(copy)) => (Phase::Copying, copy.progress(lanes)),
            (_, None) => (Phase::Streaming, (self.copied_rows, 1.0)),
        };
        TableStatus { phase, problem, copied_rows, copied_share }
    }

    /// Calls for a new generation. False if one was called for already.
    pub fn mark_stale(&mut self, reason: &str) -> bool {
        self.run
            .as_mut()
            .filter(|run| run.stale.is_none())
            .map(|run| run.stale = Some(reason.into()))
            .is_some()
    }

    /// Returns the new generation's number.
    pub fn begin(&mut self, began: Began, by: &Beginning) -> u64 {
        let generation = self.generation.max(by.seen).map_or(0, |last| last + 1);
        let earlier = self.run.take();
        let (lane, first_generation) = match &earlier {
            Some(run) => (run.lane, run.first_generation),
            None => (self.next_lane, generation),
        };
        let copy = CopyPlan::new(&began, generation, self.next_lane + 1);
        self.next_lane = copy.lanes_end();

        let mut handovers = earlier.map(|run| run.handovers).unwrap_or_default();
        match by.mode {
            WriteMode::AppendOnly => {
                let behind_us = handovers.iter().rposition(|(_, snapshot)| snapshot.wal_end <= by.delivered);
                handovers.drain(..behind_us.unwrap_or_default());
                self.physical.get_or_insert(Physical {
                    name: by.bq_name.into(),
                    since: Position::default(),
                    created: false,
                });
            }
            WriteMode::CurrentState => {
                handovers.clear();
                self.layout.fields.clear();
                self.replace_physical(
                    physical_name(by.bq_name, generation, began.snapshot.wal_end.0, None),
                    Position::default(),
                );
                self.layout.show(&began.schema);
            }
        }
        handovers.push((generation, began.snapshot));
        self.layout.defaults.clear();
        self.run = Some(Run {
            life: by.life,
            lane,
            first_generation,
            handovers,
            schema: began.schema,
            makeup: began.makeup,
            described_at: Position::default(),
            stale: None,
            copy: Some(copy),
        });
        (self.generation, self.takes_over) = (Some(generation), false);
        generation
    }

    fn replace_physical(&mut self, name: String, since: Position) {
        self.retired
            .extend(self.physical.replace(Physical { name, since, created: false }).map(|old| old.name));
    }

    /// A mirror's source was truncated in the newest generation. Gives the reason if it needs another.
    pub fn truncate(&mut self, bq_name: &str, at: Position) -> Result<(), String> {
        let Some(generation) =
            self.generation.filter(|_| self.physical.as_ref().is_some_and(|now| now.since < at))
        else {
            return Ok(());
        };
        if self.copy().is_some() {
            return Err("It was truncated during the copy.".into());
        }
        self.replace_physical(physical_name(bq_name, generation, at.major, Some(at.ordinal)), at);
        Ok(())
    }

    /// The source looked like this at a position of the newest generation. Gives the reason if it needs another.
    pub fn describe(
        &mut self,
        mode: WriteMode,
        at: Position,
        schema: &Schema,
        makeup: Option<&Makeup>,
    ) -> Result<(), String> {
        let Some(run) = self.run.as_mut().filter(|run| run.stale.is_none() && run.described_at <= at) else {
            return Ok(());
        };
        drift::check_schema(&run.schema, schema)?;
        makeup.map_or(Ok(()), |makeup| drift::check_makeup(&run.makeup, makeup))?;
        if run.schema == *schema && makeup.is_none_or(|makeup| run.makeup == *makeup) {
            return Ok(());
        }
        if mode == WriteMode::CurrentState {
            self.layout.defaults.extend(drift::new_defaults(&run.schema, schema)?);
            self.layout.show(schema);
        }
        (run.schema, run.described_at) = (schema.clone(), at);
        run.makeup = makeup.unwrap_or(&run.makeup).clone();
        Ok(())
    }
}
