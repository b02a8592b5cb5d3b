//! The tables' state, and what of it Postgres has yet to store.
//!
//! Changes go to Postgres in the order they were made, each report in one transaction. So whatever
//! is stored was true at some moment, and anything that must be known before BigQuery is touched
//! is followed by [`TableJournal::flush`].

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::{Event, LaneState, Problem, Report, TableReport, TableStatus, Totals};
use bq_cdc_protocol::position::Lsn;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::encode::Tally;
use crate::lane::track::{self, track_of};
use crate::table::TableState;

#[derive(Default)]
struct Record {
    state: TableState,
    lanes: BTreeMap<i64, LaneState>,
    problem: Option<Problem>,
    /// The commit that the problem is about, if it is about one.
    obstacle: Option<Lsn>,
    /// The status that Postgres has.
    reported: Option<TableStatus>,
    state_changed: bool,
    changed_lanes: BTreeSet<i64>,
    pending: TableReport,
    /// Since the session began.
    totals: Totals,
    flagged: u64,
}

impl Record {
    fn count(&mut self, Tally { flagged, totals }: Tally) {
        self.flagged += flagged.iter().map(|flagged| flagged.count).sum::<u64>();
        self.totals += totals;
        self.pending.flagged.extend(flagged);
        self.pending.totals += totals;
    }

    fn put(&mut self, lane: &LaneState) {
        if self.state.has_lane(track_of(lane.lane)) && self.lanes.get(&lane.lane) != Some(lane) {
            self.changed_lanes.insert(lane.lane);
            self.lanes.insert(lane.lane, lane.clone());
            self.pending.retired_lanes.retain(|&retired| retired != lane.lane);
        }
    }

    fn report(&mut self, id: TableId) -> TableReport {
        let status = self.state.status(&self.lanes, self.problem.clone());
        let changed_lanes = std::mem::take(&mut self.changed_lanes);
        TableReport {
            id,
            state: std::mem::take(&mut self.state_changed).then(|| self.state.to_json()),
            status: (self.reported.replace(status.clone()).as_ref() != Some(&status)).then_some(status),
            lanes: changed_lanes.iter().filter_map(|lane| self.lanes.get(lane).cloned()).collect(),
            ..std::mem::take(&mut self.pending)
        }
    }
}

#[derive(Default)]
struct Records {
    tables: HashMap<TableId, Record>,
    changed: BTreeSet<TableId>,
    copiers: BTreeMap<TableId, usize>,
    removed: Vec<TableId>,
    events: Vec<Event>,
    /// Someone is waiting for the next report.
    urgent: bool,
    taken: u64,
}

#[derive(Default)]
pub struct Journal {
    records: Mutex<Records>,
    stored: watch::Sender<u64>,
    /// Notified when there may be something to report.
    pub news: Arc<Notify>,
}

impl Journal {
    pub fn open(self: &Arc<Self>, id: TableId, state: TableState, lanes: Vec<LaneState>) -> TableJournal {
        let lanes = lanes.into_iter().map(|lane| (lane.lane, lane)).collect();
        self.records.lock().tables.insert(id, Record { state, lanes, ..Default::default() });
        TableJournal { journal: Arc::clone(self), id }
    }

    pub fn close(&self, id: TableId) {
        let mut records = self.records.lock();
        records.tables.remove(&id);
        records.copiers.remove(&id);
    }

    pub fn is_urgent(&self) -> bool {
        self.records.lock().urgent
    }

    pub fn has_changes(&self) -> bool {
        !self.records.lock().changed.is_empty()
    }

    /// An event that belongs to no table.
    pub fn log(&self, event: &str, detail: impl Into<String>) {
        let detail = detail.into();
        tracing::info!(event, detail);
        self.announce(|records| records.events.push(Event { event: event.into(), detail }));
    }

    /// A removed table's objects are gone from BigQuery.
    pub fn removed(&self, id: TableId) {
        self.announce(|records| records.removed.push(id));
    }

    fn announce(&self, change: impl FnOnce(&mut Records)) {
        let mut records = self.records.lock();
        change(&mut records);
        records.urgent = true;
        self.news.notify_one();
    }

    /// The changes since the last call, and the copiers that each table wants.
    pub fn take(&self) -> Report {
        let records = &mut *self.records.lock();
        (records.urgent, records.taken) = (false, records.taken + 1);
        let changed = std::mem::take(&mut records.changed).into_iter();
        let reports = changed.filter_map(|id| Some(records.tables.get_mut(&id)?.report(id)));
        let has_news = |report: &TableReport| *report != TableReport { id: report.id, ..Default::default() };
        Report {
            tables: reports.filter(has_news).collect(),
            copiers: records.copiers.iter().map(|(&id, &wanted)| (id, wanted)).collect(),
            removed: std::mem::take(&mut records.removed),
            events: std::mem::take(&mut records.events),
            ..Default::default()
        }
    }

    /// Postgres has committed the last report.
    pub fn confirm(&self) {
        self.stored.send_replace(self.records.lock().taken);
    }
}

/// One table's part of the journal. Once the table is removed, it reads as blank and ignores writes.
#[derive(Clone)]
pub struct TableJournal {
    journal: Arc<Journal>,
    id: TableId,
}

impl TableJournal {
    pub fn read<T>(&self, read: impl FnOnce(&TableState, &BTreeMap<i64, LaneState>) -> T) -> T {
        match self.journal.records.lock().tables.get(&self.id) {
            Some(record) => read(&record.state, &record.lanes),
            None => read(&TableState::default(), &BTreeMap::new()),
        }
    }

    pub fn state<T>(&self, read: impl FnOnce(&TableState) -> T) -> T {
        self.read(|state, _| read(state))
    }

    fn record<T: Default>(&self, read: impl FnOnce(&Record) -> T) -> T {
        self.journal.records.lock().tables.get(&self.id).map(read).unwrap_or_default()
    }

    pub fn problem(&self) -> Option<Problem> {
        self.record(|record| record.problem.clone())
    }

    pub fn status(&self) -> TableStatus {
        self.record(|record| record.state.status(&record.lanes, record.problem.clone()))
    }

    /// What BigQuery has acknowledged since the session began, and how many values of it were flagged.
    pub fn totals(&self) -> (Totals, u64) {
        self.record(|record| (record.totals, record.flagged))
    }

    fn change<T>(&self, change: impl FnOnce(&mut Record) -> T) -> T {
        let mut records = self.journal.records.lock();
        records.changed.insert(self.id);
        self.journal.news.notify_one();
        change(records.tables.get_mut(&self.id).unwrap_or(&mut Record::default()))
    }

    /// Changes the state. Lanes that it no longer refers to go with the same report.
    pub fn edit<T>(&self, edit: impl FnOnce(&mut TableState) -> T) -> T {
        self.edit_and_compare(edit).0
    }

    /// As [`Self::edit`], and also says whether the state is now different.
    pub fn edit_and_compare<T>(&self, edit: impl FnOnce(&mut TableState) -> T) -> (T, bool) {
        self.change(|record| {
            let before = record.state.clone();
            let result = edit(&mut record.state);
            let differs = record.state != before;
            record.state_changed |= differs;
            let retired = record.lanes.extract_if(.., |&lane, _| !record.state.has_lane(track_of(lane)));
            record.pending.retired_lanes.extend(retired.map(|(lane, _)| lane));
            (result, differs)
        })
    }

    /// Replaces all the lanes of a track at once.
    pub fn put_track(&self, lanes: &[LaneState]) {
        let (Some(first), Some(last)) = (lanes.first(), lanes.last()) else { return };
        self.change(|record| {
            let all = track::lanes(&record.lanes, track_of(first.lane)).map(|lane| lane.lane);
            for gone in all.filter(|&lane| lane > last.lane).collect::<Vec<_>>() {
                record.lanes.remove(&gone);
                record.pending.retired_lanes.push(gone);
            }
            lanes.iter().for_each(|lane| record.put(lane));
        });
    }

    /// Stores a lane's progress together with the counts of the rows that it has passed.
    pub fn put_lane(&self, lane: &LaneState, tally: Tally) {
        self.change(|record| {
            record.put(lane);
            record.count(tally);
        });
    }

    /// For what takes no lane.
    pub fn count(&self, tally: Tally) {
        self.change(|record| record.count(tally));
    }

    pub fn log(&self, event: &str, detail: impl Into<String>) {
        let detail = detail.into();
        tracing::info!(event, detail);
        self.change(|record| record.pending.events.push(Event { event: event.into(), detail }));
    }

    /// Shows a problem in `bq_cdc.tables`, or that it is over. The first of a spell is also an event.
    pub fn set_problem(&self, problem: Option<Problem>) {
        if problem.is_none() && self.obstacle().is_some() {
            return;
        }
        let message = problem.as_ref().map(|problem| problem.message.clone());
        match (self.change(|record| std::mem::replace(&mut record.problem, problem)), message) {
            (None, Some(message)) => self.log("error", message),
            (Some(_), None) => self.log("recovered", "The last error is over."),
            _ => {}
        }
    }

    /// A commit that the table could not pass. While there is one, its problem is not over.
    pub fn obstacle(&self) -> Option<Lsn> {
        self.record(|record| record.obstacle)
    }

    pub fn set_obstacle(&self, commit: Option<Lsn>) {
        self.change(|record| record.obstacle = commit);
    }

    pub fn want_copiers(&self, wanted: usize) {
        let mut records = self.journal.records.lock();
        let before = match wanted {
            1.. if records.tables.contains_key(&self.id) => records.copiers.insert(self.id, wanted),
            _ => records.copiers.remove(&self.id),
        };
        if before.unwrap_or_default() != wanted {
            records.urgent = true;
            self.journal.news.notify_one();
        }
    }

    /// Waits until Postgres has committed all that has been written here.
    /// If it never does, the session ends, and the caller with it.
    pub async fn flush(&self) {
        let next = {
            let mut records = self.journal.records.lock();
            records.urgent = true;
            records.taken + 1
        };
        self.journal.news.notify_one();
        let _ = self.journal.stored.subscribe().wait_for(|&stored| stored >= next).await;
    }
}
