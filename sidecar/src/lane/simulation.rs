//! Drives the lanes and the ledger through seeded schedules of faults, against a model of the
//! slot, the recorder and BigQuery's committed streams.
//!
//! The model delays everything that can be late: requests reach BigQuery after their connection or
//! their process has died, answers and reports are lost, and the slot lags the stored state.

use std::collections::VecDeque;

use bq_cdc_bigquery::ErrorKind;
use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::LaneState;
use bq_cdc_protocol::position::{Lsn, Position};
use fastrand::Rng;
use serde::Serialize;

use super::offsets::{Admission, Lane, Outcome};
use crate::ledger::Ledger;

const SCHEDULES: u64 = 10_000;
const TABLES: usize = 3;
const FAULTY_STEPS: usize = 400;

type Rows = Vec<Position>;

/// A way to break the product on purpose, to show that the model notices.
#[derive(Clone, Copy, PartialEq)]
enum Sabotage {
    None,
    ForgetSkip,
    AppendBeforeStoring,
    AcknowledgeEarly,
}

struct Stream {
    table: usize,
    rows: Rows,
    finalized: bool,
}

struct Sent {
    connection: u64,
    stream: usize,
    offset: u64,
    rows: Rows,
}

/// One attempt of a table's task.
struct Task {
    lane: Lane<Rows>,
    segments: VecDeque<Rows>,
    /// For each segment that was read, the requests that must be acknowledged first.
    receipts: VecDeque<u64>,
    acknowledged: u64,
    connection: u64,
    answers: VecDeque<Result<(), ErrorKind>>,
    /// The journal has to be stored before anything is sent.
    must_flush: bool,
}

/// What happened across all schedules, so that a fault that never strikes is noticed.
#[derive(Debug, Default, Serialize)]
struct Coverage {
    skipped_rows: u64,
    skips_inherited: u64,
    counted_by_query: u64,
    identical_resends: u64,
    fenced_writes: u64,
    settled_resumes: u64,
    replays: u64,
}

struct World<'a> {
    rng: Rng,
    sabotage: Sabotage,
    coverage: &'a mut Coverage,
    /// Each change's table and position, in commit order.
    wal: Vec<(usize, Position)>,
    streams: Vec<Stream>,
    network: VecDeque<Sent>,
    connections: u64,
    stored: (Lsn, [LaneState; TABLES]),
    report: Option<(Lsn, [LaneState; TABLES])>,
    journal: [LaneState; TABLES],
    ledger: Ledger,
    tasks: [Option<Task>; TABLES],
    /// The next change that the decoder sends, while it is connected.
    cursor: Option<usize>,
}

const END: Lsn = Lsn(u32::MAX as u64);

impl<'a> World<'a> {
    fn new(seed: u64, sabotage: Sabotage, coverage: &'a mut Coverage) -> Self {
        let (mut rng, mut wal) = (Rng::with_seed(seed), Vec::new());
        for commit in 1..=rng.u64(5..30) {
            let change =
                |ordinal| (rng.usize(..TABLES), Position::change(Lsn(commit * 10), ordinal, Position::NEW));
            wal.extend((0..1 + commit % 7).map(change));
        }
        let (streams, network, stored, report, journal, tasks) = Default::default();
        let ledger = Ledger::new(Lsn(0));
        let mut world = Self {
            rng,
            sabotage,
            coverage,
            wal,
            streams,
            network,
            connections: 0,
            stored,
            report,
            journal,
            ledger,
            tasks,
            cursor: None,
        };
        world.restart();
        world
    }

    /// A new session. What the old one had on the network stays there.
    fn restart(&mut self) {
        (self.journal, self.ledger) = (self.stored.1.clone(), Ledger::new(self.stored.0));
        (self.tasks, self.report, self.cursor) = Default::default();
        (0..TABLES).for_each(|table| self.ledger.add(table as TableId));
    }

    fn stream_of(state: &LaneState) -> Option<usize> {
        state.stream_name.as_ref()?.parse().ok()
    }

    fn rows_in_bigquery(&self, table: usize) -> impl Iterator<Item = Position> {
        self.streams
            .iter()
            .filter(move |stream| stream.table == table)
            .flat_map(|stream| stream.rows.iter().copied())
    }

    fn start_task(&mut self, table: usize, faulty: bool) {
        let mut lane = Lane::new(self.journal[table].clone());
        self.coverage.skips_inherited += u64::from(lane.state().skip > 0);
        if let Some(stream) = lane.unsettled_stream().and(Self::stream_of(lane.state())) {
            let was_finalized = std::mem::replace(&mut self.streams[stream].finalized, true);
            if faulty && self.rng.u8(..8) == 0 {
                return;
            } else if self.sabotage == Sabotage::ForgetSkip {
                lane.handle_found(0);
            } else if was_finalized && self.rng.bool() {
                let watermark = lane.state().watermark;
                lane.handle_found(
                    self.rows_in_bigquery(table).filter(|&row| Some(row) > watermark).count() as u64
                );
                self.coverage.counted_by_query += 1;
            } else {
                assert!(lane.handle_finalized(self.streams[stream].rows.len() as u64));
            }
            self.journal[table] = lane.state().clone();
        }
        if !self.ledger.open(table as TableId) {
            self.coverage.replays += 1;
            self.hang_up();
        }
        self.connections += 1;
        let (segments, receipts, answers) = Default::default();
        let connection = self.connections;
        self.tasks[table] =
            Some(Task { lane, segments, receipts, acknowledged: 0, connection, answers, must_flush: false });
    }

    fn end_task(&mut self, table: usize, cleanly: bool) {
        if let Some(mut task) = self.tasks[table].take().filter(|_| cleanly) {
            task.lane.settle(false);
            self.journal[table] = task.lane.state().clone();
        }
        self.ledger.close(table as TableId);
    }

    fn hang_up(&mut self) {
        if self.cursor.take().is_some() {
            self.ledger.rewind();
        }
    }

    /// Sends one frame, which may end in the middle of a transaction.
    fn decode(&mut self) {
        let start =
            *self.cursor.get_or_insert(self.wal.partition_point(|(_, row)| row.major < self.stored.0.0));
        let end = self.wal.len().min(start + self.rng.usize(1..12));
        for table in 0..TABLES {
            let rows: Rows = self.wal[start..end]
                .iter()
                .filter(|change| change.0 == table)
                .map(|change| change.1)
                .collect();
            if !rows.is_empty() && self.ledger.enter(table as TableId) {
                self.tasks[table].as_mut().expect("an open table has a task").segments.push_back(rows);
            }
        }
        self.cursor = Some(end);
        self.ledger.advance(self.wal.get(end).map_or(END, |(_, next)| Lsn(next.major)));
    }

    /// Applies some of the waiting segments, in requests of any size.
    fn apply(&mut self, table: usize) {
        let Some(task) = self.tasks[table].as_mut().filter(|task| !task.must_flush) else { return };
        let count = self.rng.usize(..=task.segments.len());
        let mut new = Vec::new();
        for row in task.segments.drain(..count).flatten() {
            match task.lane.admit(row) {
                Admission::New => new.push(row),
                Admission::Counted => self.coverage.skipped_rows += 1,
                Admission::Known => {}
            }
        }
        if !new.is_empty() && task.lane.offset().is_none() {
            task.lane.handle_created(self.streams.len().to_string());
            self.streams.push(Stream { table, rows: Vec::new(), finalized: false });
            task.must_flush = self.sabotage != Sabotage::AppendBeforeStoring;
        } else if !new.is_empty() && task.lane.unsettle() {
            self.coverage.settled_resumes += 1;
            task.must_flush = true;
        }
        for request in new.chunks(self.rng.usize(1..6)) {
            task.lane.submit(request.to_vec(), request.len() as u64, request[request.len() - 1]);
        }
        let requests =
            if self.sabotage == Sabotage::AcknowledgeEarly { 0 } else { task.lane.requests().len() as u64 };
        task.receipts.extend(std::iter::repeat_n(task.acknowledged + requests, count));
        self.journal[table] = task.lane.state().clone();
    }

    /// Sends what there is, takes an answer, and acknowledges what is done.
    fn pump(&mut self, table: usize, failure: Option<ErrorKind>) {
        let Some(task) = self.tasks[table].as_mut().filter(|task| !task.must_flush) else { return };
        let stream = Self::stream_of(task.lane.state());
        while let (Some((Some(offset), rows)), Some(stream)) = (task.lane.poll_send(), stream) {
            self.network.push_back(Sent { connection: task.connection, stream, offset, rows: rows.clone() });
        }
        let outcome = match (failure, task.answers.pop_front()) {
            (Some(kind), _) => Some(task.lane.handle_failure(&kind)),
            (None, Some(answer)) => {
                self.coverage.identical_resends += u64::from(answer == Err(ErrorKind::OffsetTaken));
                Some(task.lane.handle_answer(answer.as_ref().map(|&()| ())))
            }
            (None, None) => None,
        };
        match outcome {
            Some(Outcome::Stored(_)) => task.acknowledged += 1,
            Some(Outcome::Resend | Outcome::Replace(_)) => {
                self.connections += 1;
                (task.connection, task.answers) = (self.connections, VecDeque::new());
            }
            Some(Outcome::Recover) => return self.end_task(table, false),
            Some(Outcome::Foreign) => {
                assert!(self.sabotage != Sabotage::None, "our own write was taken for a stranger's")
            }
            None => {}
        }
        self.journal[table] = task.lane.state().clone();
        while task.receipts.pop_front_if(|requests| *requests <= task.acknowledged).is_some() {
            self.ledger.acknowledge(table as TableId, 1);
        }
    }

    /// BigQuery takes the oldest request of some connection, dead or alive.
    fn serve(&mut self, refuse: bool) {
        let Some(connection) = self.rng.choice(self.network.iter()).map(|sent| sent.connection) else {
            return;
        };
        let place = self.network.iter().position(|sent| sent.connection == connection);
        let sent = self.network.remove(place.expect("it was just chosen")).expect("it was just found");
        let stream = &mut self.streams[sent.stream];
        let answer = match sent.offset.cmp(&(stream.rows.len() as u64)) {
            _ if stream.finalized => Err(ErrorKind::StreamFinalized),
            _ if refuse => Err(ErrorKind::Quota),
            std::cmp::Ordering::Less => Err(ErrorKind::OffsetTaken),
            std::cmp::Ordering::Greater => Err(ErrorKind::OffsetAhead),
            std::cmp::Ordering::Equal => {
                stream.rows.extend(sent.rows);
                Ok(())
            }
        };
        self.coverage.fenced_writes += u64::from(stream.finalized);
        if let Some(task) = self.tasks.iter_mut().flatten().find(|task| task.connection == connection) {
            task.answers.push_back(answer);
        }
    }

    /// Takes a report, or commits the one that was taken.
    fn record(&mut self) {
        let Some((delivered, lanes)) = self.report.take() else {
            self.report = Some((self.ledger.delivered(), self.journal.clone()));
            return;
        };
        for (old, new) in self.stored.1.iter().zip(&lanes) {
            assert!(old.watermark <= new.watermark, "a watermark moved back");
            assert!(
                old.stream_name != new.stream_name || old.next_offset <= new.next_offset,
                "an offset moved back"
            );
        }
        for (task, lane) in self.tasks.iter_mut().zip(&lanes) {
            task.iter_mut().filter(|task| task.lane.state() == lane).for_each(|task| task.must_flush = false);
        }
        self.stored = (delivered.max(self.stored.0), lanes);
    }

    fn step(&mut self, faulty: bool) {
        let table = self.rng.usize(..TABLES);
        match self.rng.u8(..if faulty { 100 } else { 88 }) {
            0..10 => self.decode(),
            10..25 => self.apply(table),
            25..50 => self.pump(table, None),
            50..68 => self.serve(false),
            68..80 => self.record(),
            80..88 if self.tasks[table].is_none() => self.start_task(table, faulty),
            88..91 => self.pump(table, Some(ErrorKind::Transient)),
            91..93 => self.serve(true),
            93..95 => self.end_task(table, false),
            95..97 => self.end_task(table, true),
            97 => self.hang_up(),
            98 => self.restart(),
            _ => {}
        }
    }

    /// Whether BigQuery ends up with each change once, in order.
    fn run(mut self) -> bool {
        (0..FAULTY_STEPS).for_each(|_| self.step(true));
        for _ in 0..100_000 {
            if self.stored.0 == END && self.network.is_empty() {
                let source =
                    |table| self.wal.iter().filter(move |change| change.0 == table).map(|change| change.1);
                return (0..TABLES).all(|table| self.rows_in_bigquery(table).eq(source(table)));
            }
            self.step(false);
        }
        false
    }
}

#[test]
fn no_schedule_of_faults_loses_or_repeats_a_row() {
    let mut coverage = Coverage::default();
    for seed in 0..SCHEDULES {
        assert!(World::new(seed, Sabotage::None, &mut coverage).run(), "seed {seed}");
    }
    let counts = serde_json::to_value(&coverage).unwrap();
    assert!(counts.as_object().unwrap().values().all(|count| count.as_u64() >= Some(100)), "{coverage:?}");
}

#[test]
fn the_model_notices_each_rule_that_is_broken() {
    for sabotage in [Sabotage::ForgetSkip, Sabotage::AppendBeforeStoring, Sabotage::AcknowledgeEarly] {
        assert!((0..500).any(|seed| !World::new(seed, sabotage, &mut Coverage::default()).run()));
    }
}
