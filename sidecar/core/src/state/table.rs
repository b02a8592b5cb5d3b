//! What is stored about a table, and how it may change.
//!
//! A *generation* is one copy of the table and the commits that its snapshot does not contain.
//! Beginning one mends whatever a [repair](super::repairs) cannot. A *run* is a stretch of the stream without a gap,
//! and may span generations.

use std::collections::BTreeMap;

use bq_cdc_bigquery_types::Table as Object;
use bq_cdc_protocol::intent::{Granularity, Partition, WriteMode};
use bq_cdc_protocol::message::{LaneState, Phase, Problem, TableStatus};
use bq_cdc_protocol::position::{Commit, Lsn, Position, Snapshot};
use bq_cdc_protocol::scan::{Began, Predecessor, SNAPSHOT_TOO_OLD};
use bq_cdc_protocol::schema::{RelationInfo, Schema, TABLEOID, TYPES_CHANGED};
use serde::{Deserialize, Serialize};

use super::carrying::{Carrying, Donor, opaque};
use super::copy_plan::CopyPlan;
use super::fencing::FencingEpoch;
use super::forgetting::Forgetting;
use super::kept::{self, Kept};
use super::physical::{Archive, Physical, Predecessors};
use super::polled::Polled;
use super::protections::{Protections, Relation};
use super::refusals::Refusals;
use super::repairs::{Damage, Repairs, Stage};
use super::{compaction, drift, format_1};
use crate::encode::literal;
use crate::lanes::lane_set::LaneSetId;
use crate::layout::{Fill, Layout};

/// Raised when a release stores what an earlier one would misread.
const FORMAT: u32 = 2;
/// Each new [`TableState::plain_since`] changes a function, which BigQuery allows five times in ten seconds.
const BREAK_MICROS: i64 = 3_000_000;
/// A view's whole query may have 256K characters.
const MAX_DEFAULTS_BYTES: usize = 16 << 10;

/// Stored as JSON in `bq_cdc.table_state`, where the views read some of it by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableState {
    /// The requests for a new copy that have been taken up.
    pub resyncs: i64,
    /// `bq_cdc.take_over` has asked for the next generation, which may therefore follow another server's.
    pub takes_over: bool,
    /// Whose the objects were when the last generation began.
    #[serde(default)]
    pub owner: String,
    /// The last that began.
    pub generation: Option<u64>,
    pub physical: Option<Physical>,
    pub predecessors: Predecessors,
    #[serde(default)]
    pub kept: Kept,
    pub layout: Layout,
    pub run: Option<Run>,
    /// The last run ended at a change that did not say which row it meant.
    #[serde(default)]
    pub lacks_identity: bool,
    /// Set from when a history's source changed in ways that its rows do not show, until its next complete copy.
    /// See [`CopyPlan::marker`].
    pub unknown_since: Option<i64>,
    /// When a history last began a new run, having missed changes. `bq_cdc.problems` reads it.
    pub gap_ended: Option<i64>,
    /// A history's generation that is complete although it has no marker, since release 0.1.0 copied it.
    pub unmarked_generation: Option<u64>,
    /// When the last generation's snapshot was taken.
    pub began_at: i64,
    /// When the source was last read by a copy or a repair that is complete.
    pub whole_since: i64,
    /// Someone has deleted the table that rows were appended to, and no new copy is complete yet.
    #[serde(default)]
    pub is_lost: bool,
    /// What a history got after this time can be read without its earlier rows. `None` if that is not known.
    pub plain_since: Option<i64>,
    /// By attnum, the keys of its earlier generations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_keys: Vec<Vec<i16>>,
    /// A digest of the keys that were last repaired, until `bq_cdc.verify` finds no difference.
    #[serde(default)]
    pub repaired_keys: u64,
    /// Of the last complete copy.
    pub copied_rows: u64,
    /// The last start of the server after which changes were sent, by its WAL position.
    pub sent_since: Lsn,
    #[serde(rename = "term")]
    pub epoch: FencingEpoch,
    #[serde(rename = "next_lane")]
    pub(super) next_set: i64,
    /// Of all a history's generations.
    pub kinds: Kinds,
    #[serde(rename = "upkeep")]
    pub views: Views,
    /// Why placement options are not followed, as last logged.
    #[serde(rename = "lapses")]
    pub ignored_options: Vec<String>,
    pub poll: Polled,
    pub compaction: compaction::State,
    #[serde(default)]
    pub forgetting: Forgetting,
    #[serde(default)]
    pub carrying: Carrying,
    #[serde(default, with = "opaque", skip_serializing_if = "Option::is_none")]
    pub protections: Option<Protections>,
    /// The fields of a history that have a collation, as release 0.1.0 made them under a dataset's default.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub collated: Vec<String>,
    #[serde(default)]
    pub refusals: Refusals,
    /// A `partition_by` that takes more partitions than BigQuery allows, and what is used in its place.
    pub coarsened: Option<(Partition, Granularity)>,
    /// By what they are about, the warnings that `bq_cdc.problems` shows.
    #[serde(default)]
    pub cautions: BTreeMap<String, Vec<Problem>>,
}

/// Which kinds of generation a history may have. Each kind adds steps to its queries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kinds {
    pub keyed: bool,
    pub keyless: bool,
}

/// How it stands with what no row depends on: a history's views, and a mirror's `max_staleness`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Views {
    /// A new history's queries have yet to be made.
    pub pending: bool,
    pub problem: Option<Problem>,
}

#[derive(Serialize, Deserialize)]
struct Document<T> {
    format: u32,
    #[serde(flatten)]
    state: T,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    #[serde(rename = "life")]
    pub slot_incarnation: i64,
    /// That of the changes.
    #[serde(rename = "lane")]
    pub lane_set: LaneSetId,
    pub first_generation: u64,
    /// The generations that a replay may still meet, oldest first.
    pub handovers: Vec<(u64, Snapshot)>,
    /// The table as of `described_at` in the newest generation.
    pub schema: Schema,
    #[serde(rename = "makeup")]
    pub relation_info: RelationInfo,
    pub(super) described_at: Position,
    /// Why the newest generation no longer matches the source.
    pub stale: Option<String>,
    /// Until the newest generation's copy is complete, and while a repair reads the source.
    pub copy: Option<CopyPlan>,
    /// Every row of the newest generation says which partition it is from.
    #[serde(default)]
    pub names_partitions: bool,
    #[serde(default)]
    pub repairs: Repairs,
}

/// What a user has chosen for a table.
pub struct Choices {
    pub mode: WriteMode,
    pub bq_name: String,
    pub keep_detached: bool,
}

/// When a generation begins.
pub struct Beginning<'a> {
    pub owner: &'a str,
    pub slot_incarnation: i64,
    /// The highest generation that BigQuery has seen. Ours can be behind, after a restore.
    pub seen: Option<u64>,
    /// Until when that generation knows its source, if an earlier state wrote it and ended in good order.
    pub known_until: Option<i64>,
    /// No replay starts before this.
    pub delivered: Lsn,
}

/// The generation that a commit belongs to: the newest whose copy lacks it.
pub fn generation_of(handovers: &[(u64, Snapshot)], commit: &Commit) -> Option<u64> {
    handovers.iter().rev().find(|(_, snapshot)| !snapshot.contains(commit)).map(|&(generation, _)| generation)
}

impl TableState {
    pub fn to_json(&self) -> String {
        serde_json::to_string(&Document { format: FORMAT, state: self }).unwrap_or_default()
    }

    /// State that cannot be read is an error. Starting afresh instead could write rows twice.
    /// A new table begins with the `protections` that an earlier state of its source has left.
    pub fn from_json(
        json: Option<&str>,
        lanes: &[LaneState],
        protections: Option<&str>,
    ) -> Result<Self, Problem> {
        let read = |json| serde_json::from_str(json).map(format_1::upgrade).and_then(serde_json::from_value);
        let cause = match json.map(read) {
            None if lanes.is_empty() => {
                match protections.map(|text| opaque::deserialize(serde_json::Value::from(text))).transpose() {
                    Ok(protections) => return Ok(Self { protections, ..Self::default() }),
                    Err(_) => "its row of bq_cdc.protections is malformed".into(),
                }
            }
            Some(Ok(Document { format: FORMAT, state })) => return Ok(state),
            None => "it is missing, though the table has lanes".into(),
            Some(Ok(Document { format, .. })) => {
                format!("it has format {format}, and this sidecar knows {FORMAT}")
            }
            Some(Err(_)) => "it is malformed".into(),
        };
        let hint = "Run a sidecar of the release that wrote it. Or remove the table with force => true, and add it again for a new copy.";
        Err(Problem::new(format!("cannot read the table's row of bq_cdc.table_state: {cause}"), hint))
    }

    /// The run, if its newest generation is sound.
    pub fn sound_run(&self) -> Option<&Run> {
        self.run.as_ref().filter(|run| run.stale.is_none())
    }

    /// The run, if its changes are written. A stale mirror waits for its new copy instead.
    pub fn written_run(&self, mode: WriteMode) -> Option<&Run> {
        match mode {
            WriteMode::CurrentState => self.sound_run(),
            WriteMode::AppendOnly => self.run.as_ref(),
        }
    }

    /// The source that the layout's attnums are of.
    pub fn relation(&self, catalog: &str) -> Relation {
        (catalog.into(), self.run.as_ref().map_or(0, |run| run.relation_info.root))
    }

    pub fn copy(&self) -> Option<&CopyPlan> {
        self.sound_run()?.copy.as_ref()
    }

    /// The newest generation, if its copy is complete, and neither another nor a repair is due.
    pub fn complete_generation(&self) -> Option<u64> {
        self.generation
            .filter(|_| self.sound_run().is_some_and(|run| run.copy.is_none()) && self.repair().is_none())
    }

    /// Whether the table that rows are appended to has a complete copy.
    pub fn is_whole(&self) -> bool {
        self.physical.as_ref().is_some_and(|physical| physical.complete)
    }

    /// Whether a polled table's newest generation is complete, and nobody has called for another.
    pub fn is_polled_up_to_date(&self) -> bool {
        self.complete_generation().is_some() && self.poll.resyncs >= self.resyncs
    }

    /// Whether this object has been written from a later state of this server, or by one that replaced it.
    pub fn is_behind(&self, object: Option<&Object>) -> bool {
        self.generation.is_some() && !self.takes_over && self.epoch.is_behind(object)
    }

    /// Whether a mirror's present table has the rows of a partition that has left, which `keep_detached` keeps.
    pub fn has_detached_rows(&self) -> bool {
        let tables = self.physical.as_ref().zip(self.run.as_ref());
        tables.is_some_and(|(now, run)| !kept::without(&now.leaves, &run.relation_info.leaves).is_empty())
    }

    /// What a copier has to know before it begins the next generation.
    pub fn predecessor(&self) -> Predecessor {
        let run = self.run.as_ref();
        let reason = run.and_then(|run| run.stale.as_deref());
        Predecessor {
            fingerprints: run.map(|run| run.relation_info.type_fingerprints.clone()).unwrap_or_default(),
            have_changed: reason == Some(TYPES_CHANGED),
            outlived_snapshot: reason == Some(SNAPSHOT_TOO_OLD),
            lacked_identity: self.lacks_identity,
        }
    }

    pub fn has_set(&self, set: LaneSetId) -> bool {
        let has = |run: &Run| run.lane_set == set || run.copy.as_ref().is_some_and(|copy| copy.has_set(set));
        let removes =
            |run: &Run| run.repairs.first().is_some_and(|repair| repair.stage == Stage::Removing(set));
        self.run.as_ref().is_some_and(|run| has(run) || removes(run))
    }

    pub fn status(&self, lanes: &BTreeMap<i64, LaneState>, problem: Option<Problem>) -> TableStatus {
        let (phase, (copied_rows, copied_share)) = match (self.sound_run(), self.copy()) {
            (None, _) => (Phase::Pending, (0, 0.0)),
            (_, Some(copy)) => (Phase::Copying, copy.progress(lanes)),
            (_, None) if self.repair().is_some() => (Phase::Copying, (0, 0.0)),
            (_, None) if self.views.pending => (Phase::Copying, (self.copied_rows, 1.0)),
            (_, None) => (Phase::Streaming, (self.copied_rows, 1.0)),
        };
        TableStatus {
            phase,
            problem: problem.or_else(|| self.views.problem.clone()),
            copied_rows,
            copied_share,
        }
    }

    /// Calls for a new generation. False if one was called for already.
    pub fn mark_stale(&mut self, reason: &str) -> bool {
        self.run
            .as_mut()
            .filter(|run| run.stale.is_none())
            .map(|run| run.stale = Some(reason.into()))
            .is_some()
    }

    /// A history has a row of this time whose meaning depends on earlier ones: a TRUNCATE, a copy, or a value left out.
    pub fn note_break(&mut self, time: i64) {
        if self.plain_since < Some(time) {
            self.plain_since = Some(time + BREAK_MICROS);
        }
    }

    /// All the keys that its rows may have been written with.
    pub fn keys(&self) -> impl Iterator<Item = &Vec<i16>> {
        self.former_keys.iter().chain(self.run.as_ref().map(|run| &run.schema.key))
    }

    /// The source has changed at this time in a way that no row shows.
    pub fn diverge(&mut self, time: i64) {
        self.unknown_since = Some(self.unknown_since.map_or(time, |earlier| earlier.min(time)));
    }

    /// The source may have changed so at this commit, which no repair will see to since a newer copy has it or is due.
    /// `described` is the table at that commit, if only that can tell.
    pub fn pass_over(&mut self, commit: &Commit, described: Option<(&Schema, &RelationInfo)>) {
        let Some(run) = &mut self.run else { return };
        let is_newest = run.handovers.last().is_some_and(|(_, snapshot)| !snapshot.contains(commit));
        let known = (&run.schema, &run.relation_info);
        let is_harmless = |then| match is_newest {
            true => drift::is_harmless(known, then),
            false => {
                drift::is_harmless(then, known) && run.copy.as_ref().is_some_and(|copy| !copy.follows_drift)
            }
        };
        if described.is_some_and(is_harmless) {
            return;
        }
        match run.copy.as_mut().filter(|copy| copy.anchor.is_none()) {
            _ if is_newest && run.stale.is_none() => return,
            _ if is_newest => {}
            Some(copy) => copy.marker = copy.marker.map(|time| time.min(commit.time)),
            // This is a replay.
            None => return,
        }
        self.diverge(commit.time);
    }

    /// The repairs that were due are left to the next generation.
    fn take_run(&mut self) -> Option<Run> {
        let run = self.run.take()?;
        if !self.former_keys.contains(&run.schema.key) {
            self.former_keys.push(run.schema.key.clone());
        }
        run.repairs.iter().for_each(|repair| self.diverge(repair.time));
        Some(run)
    }

    /// The objects are being taken from another server, which may have written anything. True if that ends a run.
    pub fn take_over(&mut self) -> bool {
        self.takes_over = true;
        self.end_run()
    }

    /// The stream has a gap, so the next generation begins a new run. False if there was none.
    pub fn end_run(&mut self) -> bool {
        self.take_run().is_some()
    }

    /// A history has met a change that it cannot apply to any row. A copy that is due already goes ahead.
    pub fn lose_identity(&mut self) {
        self.lacks_identity = self.take_run().is_some_and(|run| run.stale.is_none());
    }

    /// Takes up a call of `bq_cdc.resync`, which also asks for another try at a copy that is being refused.
    pub fn take_resyncs(&mut self, resyncs: i64, reason: &str) {
        (self.resyncs, self.lacks_identity, self.coarsened) = (resyncs, false, None);
        if let Some(run) = self.run.as_mut().filter(|run| run.stale.as_deref() == Some(SNAPSHOT_TOO_OLD)) {
            run.stale = Some(reason.into());
        }
    }

    /// Someone has deleted the table that rows were appended to.
    pub fn lose_physical(&mut self) {
        (self.run, self.physical, self.is_lost) = (None, None, true);
        self.former_keys.clear();
        self.kept.sealed.clear();
        self.carrying.vacant.clear();
        self.collated.clear();
        self.compaction.shortcuts.latest = None;
    }

    /// Takes in a table with kept rows that an earlier state wrote.
    pub fn keep_archive(&mut self, archive: Archive, catalog: &str) {
        self.predecessors.archives.push(archive);
        self.kept.catalog = catalog.into();
    }

    /// The copy has rows that are as new as this.
    pub fn extend_copy_to(&mut self, end_lsn: Lsn) {
        if let Some(copy) = self.run.as_mut().and_then(|run| run.copy.as_mut()) {
            copy.end_lsn = copy.end_lsn.max(end_lsn);
        }
    }

    /// Readers see the whole copy.
    pub fn finish_copy(&mut self, rows: u64) {
        (self.copied_rows, self.unknown_since, self.refusals) = (rows, None, self.refusals.proven());
        (self.whole_since, self.is_lost) = (self.began_at, false);
        if let Some(run) = &mut self.run {
            run.copy = None;
        }
    }

    /// The physical table exists, with all that it takes over from its predecessor.
    pub fn mark_created(&mut self) {
        if let Some(physical) = &mut self.physical {
            physical.created = true;
        }
    }

    /// Notes the `max_staleness` that this table has in BigQuery, unless it has been replaced since.
    pub fn set_staleness(&mut self, name: &str, seconds: Option<u64>) {
        if let Some(physical) = self.physical.as_mut().filter(|physical| physical.name == name) {
            physical.max_staleness_s = seconds;
        }
    }

    /// Returns the new generation's number.
    pub fn begin(&mut self, choices: &Choices, mut began: Began, at: &Beginning) -> u64 {
        let generation = self.generation.max(at.seen).map_or(0, |last| last + 1);
        let earlier = self.take_run();
        let (lane_set, first_generation) = match &earlier {
            Some(run) => (run.lane_set, run.first_generation),
            None => (LaneSetId(self.next_set), generation),
        };
        let mut copy = CopyPlan::new(&began, self.next_set + 1);
        self.next_set = copy.sets_end();
        match &earlier {
            Some(run) => {
                blank_removed_comments(&run.relation_info, &mut began.relation_info);
                copy.follows_drift = !drift::is_harmless(
                    (&run.schema, &run.relation_info),
                    (&began.schema, &began.relation_info),
                );
                // The stream may yet have rows of that generation from after a key was widened.
                self.layout.keep_key_widths(&run.schema, &began.schema);
            }
            None => self.unknown_since = self.unknown_since.or(at.known_until).or(Some(0)),
        }

        self.began_at = began.snapshot.time;
        let mut handovers = earlier.map(|run| run.handovers).unwrap_or_default();
        match choices.mode {
            WriteMode::AppendOnly => {
                let behind_us = handovers.iter().rposition(|(_, snapshot)| snapshot.wal_end <= at.delivered);
                handovers.drain(..behind_us.unwrap_or_default());
                if first_generation == generation && generation > 0 {
                    self.gap_ended = Some(began.snapshot.time);
                }
                copy.marker = Some(self.unknown_since.unwrap_or(began.snapshot.time));
                self.note_break(began.snapshot.time);
                self.compaction.shortcuts.note_snapshot(began.snapshot.time);
                self.views.pending |= self.physical.is_none();
                let present = if choices.keep_detached { &began.relation_info.leaves[..] } else { &[] };
                match self.generation.filter(|_| choices.keep_detached && self.physical.is_some()) {
                    Some(last) => self.seal((last, Lsn(u64::MAX), 0), present),
                    None => self.kept.leaves = Some(present.to_vec()),
                }
                self.physical.get_or_insert(Physical { name: choices.bq_name.clone(), ..Default::default() });
                self.kinds.keyed |= !began.schema.key.is_empty();
                self.kinds.keyless |= began.schema.key.is_empty();
                if generation > 0 {
                    self.keep_defaults(&began.schema);
                }
            }
            WriteMode::CurrentState => {
                handovers.clear();
                self.former_keys.clear();
                let name = Physical::mirror_name(
                    &choices.bq_name,
                    generation,
                    at.owner,
                    began.snapshot.wal_end.0,
                    None,
                );
                self.replace_physical(Physical { name, ..Default::default() });
                self.layout.fields.clear();
                self.layout.defaults.clear();
            }
        }
        handovers.push((generation, began.snapshot));
        self.run = Some(Run {
            slot_incarnation: at.slot_incarnation,
            lane_set,
            first_generation,
            handovers,
            names_partitions: began.schema.column(TABLEOID).is_some(),
            repairs: Repairs::default(),
            schema: began.schema,
            relation_info: began.relation_info,
            described_at: Position::default(),
            stale: None,
            copy: Some(copy),
        });
        (self.generation, self.takes_over, self.owner) = (Some(generation), false, at.owner.into());
        (self.lacks_identity, self.repaired_keys, self.refusals) = (false, 0, Refusals::UNPROVEN);
        self.follow_run(choices);
        generation
    }

    /// A history's earlier generations go on needing their defaults. Postgres may still know those
    /// of the columns that were added while nobody followed the table.
    fn keep_defaults(&mut self, schema: &Schema) {
        self.layout.defaults.retain(|fill| schema.column(fill.attnum).is_some());
        for column in &schema.columns {
            let is_new = self.layout.defaults.iter().all(|fill| fill.attnum != column.attnum);
            let literal = literal(column).filter(|_| is_new && has_room_for_default(&self.layout));
            let fill = |literal| Fill { attnum: column.attnum, bq_type: column.bq_type, literal };
            self.layout.defaults.extend(literal.map(fill));
        }
    }

    /// Brings what derives from the run's description up to date.
    fn follow_run(&mut self, choices: &Choices) {
        let Some(run) = &self.run else { return };
        self.layout.show(&run.schema);
        let leaves = match choices.mode {
            WriteMode::AppendOnly => {
                self.layout.follow_names(&run.schema);
                self.kept.leaves.as_mut()
            }
            WriteMode::CurrentState => self.physical.as_mut().map(|physical| &mut physical.leaves),
        };
        if let Some(leaves) = leaves.filter(|_| choices.keep_detached) {
            kept::merge(leaves, &run.relation_info.leaves);
        }
    }

    fn seal(&mut self, at: (u64, Lsn, u64), present: &[u32]) {
        let field = self.layout.fields.iter().find(|field| field.attnum == TABLEOID);
        self.kept.seal(at, field.map(|field| field.name.as_str()), present);
    }

    /// The source of a history with `keep_detached` was truncated in the newest generation.
    pub fn truncate_history(&mut self, at: Position) {
        let run = self.run.as_ref().filter(|run| run.described_at <= at);
        if let Some((run, generation)) = run.zip(self.generation) {
            self.seal((generation, Lsn(at.major), at.ordinal), &run.relation_info.leaves.clone());
        }
    }

    fn replace_physical(&mut self, new: Physical) {
        if let Some(old) = self.physical.replace(new) {
            if old.created && self.carrying.donor.is_none() {
                self.carrying.donor =
                    Some(Donor { name: old.name.clone(), fields: self.layout.field_names() });
            }
            self.predecessors.add(old, &self.layout);
        }
    }

    /// The physical table has all the rows that its copy or its TRUNCATE gave it.
    pub fn complete_physical(&mut self) {
        if let Some(physical) = &mut self.physical {
            physical.complete = true;
            let mut leaves = physical.leaves.clone();
            kept::merge(&mut leaves, self.run.as_ref().map_or(&[], |run| &run.relation_info.leaves));
            self.predecessors.supersede(&leaves);
            self.kept.supersede(&leaves);
        }
    }

    /// A mirror's source was truncated in the newest generation. Gives the reason if it needs another.
    pub fn truncate(&mut self, choices: &Choices, at: Position) -> Result<(), String> {
        let is_new = self.physical.as_ref().is_some_and(|now| now.since < at);
        let Some(generation) = self.generation.filter(|_| is_new) else { return Ok(()) };
        if self.complete_generation().is_none() {
            return Err("It was truncated during a copy or a repair.".into());
        }
        let name =
            Physical::mirror_name(&choices.bq_name, generation, &self.owner, at.major, Some(at.ordinal));
        self.replace_physical(Physical { name, since: at, ..Default::default() });
        self.follow_run(choices);
        self.complete_physical();
        Ok(())
    }

    /// The source looked like this at a position of the newest generation. Gives the reason if it
    /// needs another, and otherwise the partitions whose rows have come or gone.
    /// `settled` is known only at a commit: its description, and its fresh partitions.
    pub fn describe(
        &mut self,
        choices: &Choices,
        at: Position,
        schema: &Schema,
        settled: Option<(RelationInfo, &[u32])>,
    ) -> Result<Damage, String> {
        if let Some(run) = &self.run {
            self.layout.keep_key_widths(&run.schema, schema);
        }
        let Some(run) = self.run.as_mut().filter(|run| run.stale.is_none() && run.described_at <= at) else {
            return Ok(Damage::default());
        };
        let (mut relation_info, fresh) = settled.unwrap_or_else(|| (run.relation_info.clone(), &[]));
        drift::check_schema(&run.schema, schema)?;
        let damage = drift::check_relation(&run.relation_info, &relation_info, fresh, choices.keep_detached)?;
        let has_had = |leaf: &u32| {
            self.physical.as_ref().is_some_and(|physical| physical.leaves.contains(leaf))
                || self.predecessors.archives.iter().any(|archive| archive.leaves.contains(leaf))
                || self.kept.may_have(*leaf)
        };
        if choices.keep_detached && damage.came.iter().any(has_had) {
            return Err("A partition was attached again, and replaces its kept rows.".into());
        }
        blank_removed_comments(&run.relation_info, &mut relation_info);
        if (&run.schema, &run.relation_info) == (schema, &relation_info) {
            return Ok(damage);
        }
        for (column, literal) in drift::new_defaults(&run.schema, schema) {
            let literal = literal.filter(|_| has_room_for_default(&self.layout)).ok_or_else(|| {
                format!("Column \"{}\" was added with a default that a view cannot show.", column.name)
            })?;
            let fill = Fill { attnum: column.attnum, bq_type: column.bq_type, literal };
            let archives = self.predecessors.archives.iter_mut().map(|archive| &mut archive.layout);
            archives.chain([&mut self.layout]).for_each(|layout| layout.defaults.push(fill.clone()));
        }
        (run.schema, run.relation_info, run.described_at) = (schema.clone(), relation_info, at);
        self.follow_run(choices);
        Ok(damage)
    }
}

fn has_room_for_default(layout: &Layout) -> bool {
    layout.defaults.iter().map(|fill| fill.literal.len()).sum::<usize>() < MAX_DEFAULTS_BYTES
}

/// A comment that is removed must clear its description. Descriptions that were never ours stay.
fn blank_removed_comments(old: &RelationInfo, new: &mut RelationInfo) {
    for &(attnum, _) in &old.comments {
        if let Err(place) = new.comments.binary_search_by_key(&attnum, |comment| comment.0) {
            new.comments.insert(place, (attnum, String::new()));
        }
    }
}
