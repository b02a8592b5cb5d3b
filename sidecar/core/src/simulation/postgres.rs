//! A model of one database: its WAL, the extension's tables, and what the SQL functions do to them.

use std::collections::BTreeMap;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::intent::{Destination, Errand, ErrandKind, Intent, Placement, TableIntent, WriteMode};
use bq_cdc_protocol::message::{Phase, Report, Start, StoredTable, TableStatus};
use bq_cdc_protocol::position::{Commit, Lsn, Snapshot};
use bq_cdc_protocol::rows::{Action, EntryWriter};
use bq_cdc_protocol::scan::Began;
use bq_cdc_protocol::schema::{Kind, Leaf, RelationInfo, Schema};
use serde::Deserialize;

use super::runtime::{Runtime, Sabotage};

pub const PROJECT: &str = "project";
/// By relation, its dataset and its name. Two tenants have a table of one name.
pub const PLACES: [(&str, &str); 3] = [("a", "orders"), ("b", "orders"), ("a", "events")];
/// Each key has a block of its own.
pub const KEYS: u32 = 4;
pub const LEAF: Leaf = Leaf { oid: 7, file: 7, blocks: KEYS };
/// So that a few commits make a backlog which does not share a replay.
const COMMIT_BYTES: u64 = (4 << 20) + 8;

pub type Rows = BTreeMap<i64, i64>;

/// An upsert or a delete of a key, with a value that no other change has. `None` is a TRUNCATE.
pub type Change = Option<(Action, i64, i64)>;

/// What the model reads of a table's stored state.
#[derive(Deserialize)]
struct State {
    resyncs: i64,
    generation: Option<u64>,
    run: Option<Run>,
}

#[derive(Deserialize)]
struct Run {
    first_generation: u64,
    handovers: Vec<(u64, Snapshot)>,
}

/// A table as it was added once, also after its removal.
#[derive(Clone)]
pub struct Entry {
    pub intent: TableIntent,
    pub relation: usize,
    /// The numbers of the commits that added and removed it.
    pub from: usize,
    pub until: Option<usize>,
    pub is_listed: bool,
    pub stored: Option<StoredTable>,
    pub status: TableStatus,
    /// The calls of `resync` that the stored state has taken up.
    pub resyncs: i64,
    pub has_run: bool,
    /// BigQuery owes its commits from here on, since no gap has been recorded after that.
    pub owed_from: Option<Lsn>,
    generation: Option<u64>,
}

impl Entry {
    pub fn is_streaming(&self) -> bool {
        self.status.phase == Phase::Streaming
            && self.status.problem.is_none()
            && self.resyncs == self.intent.resyncs
    }

    pub fn is_live(&self) -> bool {
        self.until.is_none()
    }
}

#[derive(Clone)]
pub struct Postgres {
    pub modes: [WriteMode; 3],
    /// Each commit's changes, by relation.
    pub wal: Vec<Vec<(usize, Change)>>,
    pub entries: Vec<Entry>,
    pub errands: Vec<Errand>,
    pub confirmed: Lsn,
    pub epoch: u64,
    pub owner: String,
    /// A copy that nobody has resumed.
    pub is_away: bool,
    pub wanted_copiers: Vec<(TableId, usize)>,
    slot_incarnation: i64,
    next_id: TableId,
}

pub fn lsn(commit: usize) -> Lsn {
    Lsn((commit as u64 + 1) * COMMIT_BYTES)
}

pub fn number(position: Lsn) -> usize {
    (position.0 / COMMIT_BYTES) as usize - 1
}

pub fn commit(number: usize) -> Commit {
    Commit { lsn: lsn(number), xid: number as u32 + 100, time: 0 }
}

pub fn schema() -> Schema {
    crate::layout::tests::schema(&[(1, "id", Kind::Int8), (2, "v", Kind::Int8)])
}

pub fn write_row(entries: &mut EntryWriter, (action, key, value): (Action, i64, i64), ordinal: u64) {
    entries.row(action, ordinal);
    for has_cells in [action == Action::Delete, action != Action::Delete] {
        entries.image(|cells| {
            [key, value].iter().filter(|_| has_cells).for_each(|cell| cells.fixed(cell.to_le_bytes()))
        });
    }
}

impl Postgres {
    pub fn new(modes: [WriteMode; 3]) -> Self {
        Self {
            modes,
            wal: Vec::new(),
            entries: Vec::new(),
            errands: Vec::new(),
            confirmed: lsn(0),
            epoch: 0,
            owner: "first".into(),
            is_away: false,
            wanted_copiers: Vec::new(),
            slot_incarnation: 1,
            next_id: 1,
        }
    }

    pub fn end(&self) -> Lsn {
        lsn(self.wal.len())
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot { xmax: commit(self.wal.len()).xid, running: Vec::new(), wal_end: self.end(), time: 0 }
    }

    /// What a copier answers when it is asked for a snapshot.
    pub fn begin_copy(&self, mode: WriteMode) -> Began {
        Began {
            snapshot: self.snapshot(),
            export: (mode == WriteMode::AppendOnly).then(String::new),
            schema: schema(),
            relation_info: RelationInfo::default(),
            leaves: vec![LEAF],
            range_blocks: KEYS / 2,
            resyncs: 0,
            polled: None,
        }
    }

    /// As the commits before this one leave it.
    pub fn rows(&self, relation: usize, before: usize) -> Rows {
        let mut rows = Rows::new();
        for (_, change) in self.wal[..before].iter().flatten().filter(|change| change.0 == relation) {
            match *change {
                None => rows.clear(),
                Some((Action::Delete, key, _)) => drop(rows.remove(&key)),
                Some((_, key, value)) => drop(rows.insert(key, value)),
            }
        }
        rows
    }

    pub fn listed(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.is_listed)
    }

    pub fn intent(&self, sabotage: Sabotage) -> Intent {
        let is_skipped = |table: &TableIntent| {
            sabotage == Sabotage::SkipTheSameName
                && self.errands.iter().any(|errand| errand.bq_name == table.bq_name)
        };
        let tables = self.listed().map(|entry| entry.intent.clone()).filter(|table| !is_skipped(table));
        Intent {
            epoch: self.epoch,
            tables: tables.collect(),
            errands: self.errands.clone(),
            erasures: Vec::new(),
        }
    }

    pub fn start(&self, sabotage: Sabotage) -> Start {
        Start {
            database: String::new(),
            destination: Some(destination("a")),
            slot_incarnation: Some(self.slot_incarnation),
            confirmed: self.confirmed,
            booted: lsn(0),
            standby_set: String::new(),
            owner: self.owner.clone(),
            catalog: String::new(),
            intent: self.intent(sabotage),
            stored: self.listed().filter_map(|entry| entry.stored.clone()).collect(),
        }
    }

    /// What `bq_cdc._record` does.
    pub fn record(&mut self, report: Report, runtime: &Runtime) -> Result<(), String> {
        for table in report.tables {
            runtime.trace(format_args!(
                "{} records table {}: {:?} {:?}",
                self.owner, table.id, table.status, table.events
            ));
            let Some(entry) =
                self.entries.iter_mut().find(|entry| entry.intent.id == table.id && entry.is_listed)
            else {
                continue;
            };
            let stored =
                entry.stored.get_or_insert(StoredTable { id: table.id, state: None, lanes: Vec::new() });
            for lane in table.lanes {
                let old = stored.lanes.extract_if(.., |old| old.lane == lane.lane).next().unwrap_or_default();
                if lane.watermark < old.watermark
                    || lane.stream_name == old.stream_name && lane.next_offset < old.next_offset
                {
                    return Err(format!("lane {} moved back", lane.lane));
                }
                if lane.skip > old.skip {
                    runtime.count("rows skipped after a recovery");
                }
                if old.width != 0 && lane.width != old.width {
                    runtime.count("lane sets resized");
                }
                stored.lanes.push(lane);
            }
            stored.lanes.retain(|lane| !table.retired_lanes.contains(&lane.lane));
            if table.events.iter().any(|event| event.event == "gap") {
                runtime.count("gaps");
                entry.owed_from = None;
            }
            if let Some(json) = table.state {
                let state: State = serde_json::from_str(&json).map_err(|error| error.to_string())?;
                if let Some(run) =
                    state.run.as_ref().filter(|run| Some(run.first_generation) > entry.generation)
                {
                    entry.owed_from = run.handovers.first().map(|(_, snapshot)| snapshot.wal_end);
                }
                (entry.generation, entry.resyncs, entry.has_run) =
                    (state.generation, state.resyncs, state.run.is_some());
                stored.state = Some(json);
            }
            entry.status = table.status.unwrap_or_else(|| entry.status.clone());
        }
        for entry in self.entries.iter_mut().filter(|entry| report.departed.contains(&entry.intent.id)) {
            entry.is_listed = false;
        }
        self.errands.retain(|errand| !report.done.contains(&errand.id));
        self.epoch += u64::from(!report.done.is_empty() || !report.departed.is_empty());
        (self.confirmed, self.wanted_copiers) = (self.confirmed.max(report.delivered), report.copiers);
        if report.forked { Err("a server took itself for a restored one".into()) } else { Ok(()) }
    }

    /// A transaction that changes the configuration. Returns the number of its commit.
    fn configure(&mut self) -> usize {
        self.wal.push(Vec::new());
        self.epoch += 1;
        self.wal.len() - 1
    }

    fn new_id(&mut self) -> TableId {
        self.next_id += 1;
        self.next_id
    }

    pub fn live(&mut self, relation: usize) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.relation == relation && entry.is_live())
    }

    pub fn add(&mut self, relation: usize) {
        let (dataset, bq_name) = PLACES[relation];
        let intent = TableIntent {
            id: self.new_id(),
            write_mode: self.modes[relation],
            bq_name: bq_name.into(),
            source: relation.to_string(),
            keep_detached: false,
            paused: false,
            resyncs: 0,
            resynced_at: Lsn(0),
            placement: Placement { dataset: Some(dataset.into()), ..Placement::default() },
            polling: None,
            compact_every_s: None,
            retain_s: None,
            departure: None,
            is_dropped: false,
            ending: None,
            protections: None,
        };
        let (from, status) = (self.configure(), TableStatus::default());
        self.entries.push(Entry {
            intent,
            relation,
            from,
            until: None,
            is_listed: true,
            stored: None,
            status,
            resyncs: 0,
            has_run: false,
            owed_from: None,
            generation: None,
        });
    }

    pub fn remove(&mut self, relation: usize, sabotage: Sabotage) {
        let until = self.configure();
        if let Some(entry) = self.live(relation) {
            (entry.until, entry.is_listed) = (Some(until), sabotage != Sabotage::DiscardAtRemoval);
            (entry.intent.departure, entry.intent.paused) = (Some(destination(PLACES[relation].0)), false);
        }
    }

    /// Ends its departures, and with `drop_data` also all that it was owed before.
    pub fn give_up(&mut self, relation: usize, drop_data: bool) {
        for entry in self
            .entries
            .iter_mut()
            .filter(|entry| entry.relation == relation && (entry.is_listed || drop_data))
        {
            (entry.is_listed, entry.owed_from) = (false, None);
        }
        if drop_data {
            self.send_on(ErrandKind::Delete, relation);
        }
    }

    fn send_on(&mut self, kind: ErrandKind, relation: usize) {
        let (id, (dataset, bq_name), write_mode) = (self.new_id(), PLACES[relation], self.modes[relation]);
        let (bq_name, source, dataset) = (bq_name.into(), relation.to_string(), dataset.into());
        self.errands.push(Errand { id, kind, write_mode, bq_name, source, project: PROJECT.into(), dataset });
    }

    pub fn alter(&mut self, relation: usize, change: impl FnOnce(&mut TableIntent)) {
        self.configure();
        if let Some(entry) = self.live(relation) {
            change(&mut entry.intent);
        }
    }

    /// What a base backup of it holds.
    pub fn cloned(&self) -> Self {
        Self { is_away: true, ..self.clone() }
    }

    /// `resume` or `take_over` on a copy: it gets a name and a slot of its own.
    pub fn become_own_server(&mut self) {
        self.configure();
        (self.is_away, self.owner, self.slot_incarnation) = (false, "second".into(), 2);
        self.confirmed = self.end();
        self.errands.clear();
        for entry in &mut self.entries {
            (entry.is_listed, entry.owed_from, entry.has_run) = (entry.is_live(), None, false);
            entry.intent.resyncs += 1;
        }
    }

    pub fn take_over(&mut self, relation: usize) {
        self.alter(relation, |intent| intent.resyncs += 1);
        self.send_on(ErrandKind::Adopt, relation);
    }
}

fn destination(dataset: &str) -> Destination {
    Destination { project: PROJECT.into(), dataset: dataset.into(), location: None }
}
