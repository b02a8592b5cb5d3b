//! Drives the lanes and the ledger through seeded schedules of faults, against a model of the
//! slot, the recorder and BigQuery's committed streams.
//!
//! The model delays everything that can be late: requests reach BigQuery after their connection or
//! their process has died, answers and reports are lost, and the slot lags the stored state.

use std::collections::VecDeque;

use bq_cdc_bigquery_types::ErrorKind;
use bq_cdc_protocol::TableId;
use bq_cdc_protocol::message::LaneState;
use bq_cdc_protocol::position::{Lsn, Position};
use fastrand::Rng;
use serde::Serialize;

use crate::lanes::lane_set::{self, LaneSetId};
use crate::lanes::{Admission, Lane, Outcome};
use crate::scheduler::SlotProgress;

const SCHEDULES: u64 = 10_000;
const TABLES: usize = 3;
const FAULTY_STEPS: usize = 600;

type Rows = Vec<Position>;
/// The lanes of each table.
type Tracks = [Vec<LaneState>; TABLES];

/// A way to break the product on purpose, to show that the model notices.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sabotage {
    None,
    ForgetSkip,
    AppendBeforeStoring,
    AcknowledgeEarly,
    RecutInReplay,
    AppendBeforeStoringWidth,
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

/// A lane and its connection. Each request has its number within the track.
struct Sender {
    lane: Lane<(u64, Rows)>,
    connection: u64,
    answers: VecDeque<Result<(), ErrorKind>>,
}

/// One attempt of a table's task.
#[derive(Default)]
struct Task {
    senders: Vec<Sender>,
    spares: Vec<(String, u64)>,
    last: Option<Position>,
    segments: VecDeque<Rows>,
    /// For each segment that was read, the requests that must be acknowledged first.
    receipts: VecDeque<u64>,
    submitted: u64,
    /// The journal has to be stored before anything is sent.
    must_flush: bool,
}

impl Task {
    fn states(&self) -> Vec<LaneState> {
        self.senders.iter().map(|sender| sender.lane.state().clone()).collect()
    }

    fn acknowledged(&self) -> u64 {
        let oldest = self.senders.iter().filter_map(|sender| sender.lane.requests().next());
        oldest.map(|request| request.0).min().unwrap_or(self.submitted)
    }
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
    widenings: u64,
    narrowings: u64,
    recuts_refused: u64,
    streams_handed_on: u64,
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
    stored: (Lsn, Tracks),
    report: Option<(Lsn, Tracks)>,
    journal: Tracks,
    ledger: SlotProgress,
    tasks: [Option<Task>; TABLES],
    /// The next change that the decoder sends, while it is connected.
    cursor: Option<usize>,
    /// The steps until a recorder that hangs is killed.
    hangs_for: Option<u8>,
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
        let ledger = SlotProgress::new(Lsn(0));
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
            hangs_for: None,
        };
        world.restart();
        world
    }

    /// A new session. What the old one had on the network stays there.
    fn restart(&mut self) {
        (self.journal, self.ledger) = (self.stored.1.clone(), SlotProgress::new(self.stored.0));
        (self.tasks, self.report, self.cursor, self.hangs_for) = Default::default();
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

    fn sender(&mut self, lane: Lane<(u64, Rows)>) -> Sender {
        self.connections += 1;
        Sender { lane, connection: self.connections, answers: VecDeque::new() }
    }

    /// False if the lane's stream could not be dealt with.
    fn recover(&mut self, table: usize, index: usize, lane: &mut Lane<(u64, Rows)>, faulty: bool) -> bool {
        self.coverage.skips_inherited += u64::from(lane.state().skip > 0);
        let Some(stream) = lane.unsettled_stream().and(Self::stream_of(lane.state())) else { return true };
        let was_finalized = std::mem::replace(&mut self.streams[stream].finalized, true);
        if faulty && self.rng.u8(..12) == 0 {
            return false;
        } else if self.sabotage == Sabotage::ForgetSkip {
            lane.handle_found(0);
        } else if was_finalized && self.rng.bool() {
            let LaneState { watermark, width, .. } = *lane.state();
            let is_counted =
                |&row: &Position| Some(row) > watermark && lane_set::lane_of(row, width.into()) == index;
            lane.handle_found(self.rows_in_bigquery(table).filter(is_counted).count() as u64);
            self.coverage.counted_by_query += 1;
        } else {
            assert!(lane.handle_finalized(self.streams[stream].rows.len() as u64));
        }
        self.journal[table][index] = lane.state().clone();
        true
    }

    fn start_task(&mut self, table: usize, faulty: bool) {
        if self.journal[table].is_empty() {
            self.journal[table] = lane_set::resize(LaneSetId(0), &[], None, self.rng.u16(1..4));
        }
        let mut task = Task::default();
        for (index, state) in self.journal[table].clone().into_iter().enumerate() {
            let mut lane = Lane::new(state);
            if !self.recover(table, index, &mut lane, faulty) {
                return;
            }
            task.senders.push(self.sender(lane));
        }
        if !self.ledger.open(table as TableId) {
            self.coverage.replays += 1;
            self.hang_up();
        }
        self.tasks[table] = Some(task);
    }

    fn end_task(&mut self, table: usize, cleanly: bool) {
        if let Some(mut task) = self.tasks[table].take().filter(|_| cleanly) {
            task.senders.iter_mut().for_each(|sender| sender.lane.settle(false));
            self.journal[table] = task.states();
        }
        self.ledger.close(table as TableId);
    }

    /// Changes the width, if the track is drained and at a cut.
    fn recut(&mut self, table: usize) {
        let Some(mut task) = self.tasks[table].take_if(|task| task.acknowledged() == task.submitted) else {
            return;
        };
        // As at the end of a copy's range.
        let released = task.senders.iter_mut().filter(|_| self.rng.u8(..4) == 0);
        task.spares.extend(released.filter_map(|sender| sender.lane.release()));
        self.journal[table] = task.states();
        let (old, width) = (task.states(), self.rng.u16(1..5));
        let is_forced =
            self.sabotage == Sabotage::RecutInReplay && old.iter().all(|lane| lane.watermark <= task.last);
        if lane_set::is_resize_point(old.iter(), task.last) || is_forced {
            self.coverage.widenings += u64::from(usize::from(width) > old.len());
            self.coverage.narrowings += u64::from(usize::from(width) < old.len());
            self.journal[table] = lane_set::resize(LaneSetId(0), &old, task.last, width);
            task.spares
                .extend(task.senders.drain(..).skip(width.into()).filter_map(|mut gone| gone.lane.release()));
            task.senders =
                self.journal[table].clone().into_iter().map(|lane| self.sender(Lane::new(lane))).collect();
            task.must_flush |= self.sabotage != Sabotage::AppendBeforeStoringWidth;
            // Chance alone would seldom leave a new width unstored for long.
            self.hangs_for = self.hangs_for.or((self.rng.u8(..8) == 0).then_some(80));
        } else {
            self.coverage.recuts_refused += 1;
        }
        self.tasks[table] = Some(task);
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
        let mut dealt = vec![Vec::new(); task.senders.len()];
        for row in task.segments.drain(..count).flatten() {
            let index = lane_set::lane_of(row, dealt.len());
            task.last = task.last.max(Some(row));
            match task.senders[index].lane.admit(row) {
                Admission::New => dealt[index].push(row),
                Admission::Counted => self.coverage.skipped_rows += 1,
                Admission::Known => {}
            }
        }
        for (Sender { lane, .. }, new) in
            task.senders.iter_mut().zip(dealt).filter(|(_, new)| !new.is_empty())
        {
            if lane.offset().is_none() {
                self.coverage.streams_handed_on += u64::from(!task.spares.is_empty());
                let (stream, end) = task.spares.pop().unwrap_or_else(|| {
                    self.streams.push(Stream { table, rows: Vec::new(), finalized: false });
                    ((self.streams.len() - 1).to_string(), 0)
                });
                lane.handle_adopted(stream, end);
                task.must_flush = self.sabotage != Sabotage::AppendBeforeStoring;
            } else if lane.unsettle() {
                self.coverage.settled_resumes += 1;
                task.must_flush = true;
            }
            for request in new.chunks(self.rng.usize(1..6)) {
                lane.submit(
                    (task.submitted, request.to_vec()),
                    request.len() as u64,
                    request[request.len() - 1],
                );
                task.submitted += 1;
            }
        }
        let requests = if self.sabotage == Sabotage::AcknowledgeEarly { 0 } else { task.submitted };
        task.receipts.extend(std::iter::repeat_n(requests, count));
        self.journal[table] = task.states();
    }

    /// Sends what one lane has, takes an answer, and acknowledges what is done.
    fn pump(&mut self, table: usize, failure: Option<ErrorKind>) {
        let Some(task) = self.tasks[table].as_mut().filter(|task| !task.must_flush) else { return };
        let index = self.rng.usize(..task.senders.len());
        let Sender { lane, connection, answers } = &mut task.senders[index];
        let stream = Self::stream_of(lane.state());
        while let (Some((Some(offset), (_, rows))), Some(stream)) = (lane.poll_send(), stream) {
            self.network.push_back(Sent { connection: *connection, stream, offset, rows: rows.clone() });
        }
        let outcome = match (failure, answers.pop_front()) {
            (Some(kind), _) => Some(lane.handle_failure(&kind)),
            (None, Some(answer)) => {
                self.coverage.identical_resends += u64::from(answer == Err(ErrorKind::OffsetTaken));
                Some(lane.handle_answer(answer.as_ref().map(|&()| ())))
            }
            (None, None) => None,
        };
        match outcome {
            Some(Outcome::Resend | Outcome::Replace(_)) => {
                self.connections += 1;
                (*connection, *answers) = (self.connections, VecDeque::new());
            }
            Some(Outcome::Recover) => return self.end_task(table, false),
            Some(Outcome::Foreign) => {
                assert!(self.sabotage != Sabotage::None, "our own write was taken for a stranger's")
            }
            Some(Outcome::Stored(_)) | None => {}
        }
        self.journal[table] = task.states();
        let acknowledged = task.acknowledged();
        while task.receipts.pop_front_if(|requests| *requests <= acknowledged).is_some() {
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
        let mut senders = self.tasks.iter_mut().flatten().flat_map(|task| &mut task.senders);
        if let Some(sender) = senders.find(|sender| sender.connection == connection) {
            sender.answers.push_back(answer);
        }
    }

    /// Takes a report, or commits the one that was taken.
    fn record(&mut self) {
        let Some((delivered, lanes)) = self.report.take() else {
            self.report = Some((self.ledger.delivered(), self.journal.clone()));
            return;
        };
        for (old, new) in self.stored.1.iter().zip(&lanes).flat_map(|(old, new)| old.iter().zip(new)) {
            assert!(old.watermark <= new.watermark, "a watermark moved back");
            assert!(
                old.stream_name != new.stream_name || old.next_offset <= new.next_offset,
                "an offset moved back"
            );
        }
        for (task, lane) in self.tasks.iter_mut().zip(&lanes) {
            task.iter_mut().filter(|task| task.states() == *lane).for_each(|task| task.must_flush = false);
        }
        self.stored = (delivered.max(self.stored.0), lanes);
    }

    fn step(&mut self, faulty: bool) {
        match &mut self.hangs_for {
            Some(0) => self.restart(),
            Some(steps) => *steps -= 1,
            None => {}
        }
        let table = self.rng.usize(..TABLES);
        match self.rng.u8(..if faulty { 100 } else { 88 }) {
            0..10 => self.decode(),
            10..25 => self.apply(table),
            25..47 => self.pump(table, None),
            47..50 if faulty => self.recut(table),
            50..68 => self.serve(false),
            68..80 if self.hangs_for.is_none() => self.record(),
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

    /// Whether BigQuery ends up with each change once.
    fn run(mut self) -> bool {
        (0..FAULTY_STEPS).for_each(|_| self.step(true));
        for _ in 0..100_000 {
            if self.stored.0 == END && self.network.is_empty() {
                let source =
                    |table| self.wal.iter().filter(move |change| change.0 == table).map(|change| change.1);
                let is_whole = |table| {
                    let mut rows: Rows = self.rows_in_bigquery(table).collect();
                    rows.sort_unstable();
                    rows.into_iter().eq(source(table))
                };
                return (0..TABLES).all(is_whole);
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
    use Sabotage::{
        AcknowledgeEarly, AppendBeforeStoring, AppendBeforeStoringWidth, ForgetSkip, RecutInReplay,
    };
    for sabotage in
        [ForgetSkip, AppendBeforeStoring, AcknowledgeEarly, RecutInReplay, AppendBeforeStoringWidth]
    {
        let is_noticed = |seed| !World::new(seed, sabotage, &mut Coverage::default()).run();
        assert!((0..SCHEDULES).any(is_noticed), "{sabotage:?}");
    }
}
