//! Keeps a window of one lane's appends in flight, and sends them again when that fails.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery::{Appender, Error, ErrorKind, TableRef};
use bq_cdc_protocol::message::WriteMode;
use tokio::time::{Instant, sleep_until, timeout_at};
use tracing::debug;

use super::offsets::{Lane, Outcome};
use super::recovery::{Append, Probe};
use super::streams::Spare;
use crate::encode::{Plan, Request, Tally};
use crate::failure::{Failure, PATIENCE, QUICK_RETRIES, persist};
use crate::pace::Backoff;
use crate::server::Services;
use crate::table::Table;

/// Enough to keep one connection busy over a long round trip. When the window is full, rows
/// gather upstream, and the next request is the larger for it.
const WINDOW_BYTES: usize = 3 << 20;
const WINDOW_REQUESTS: usize = 8;
/// Silence on a shared connection may be another table's fault, so it is not borne for long.
const SHARED_SILENCE: Duration = Duration::from_secs(2);

/// A connection. It has one table and one descriptor: those of the plan.
pub struct Line {
    plan: Arc<Plan>,
    appender: Appender,
}

pub struct Flight {
    request: Request,
    /// Counts the requests of the whole track.
    number: u64,
    submitted_at: Instant,
}

pub struct Sender {
    table: Arc<Table>,
    pub lane: Lane<Flight>,
    /// Of the requests in flight.
    plan: Option<Arc<Plan>>,
    line: Option<Line>,
    /// A shared connection has failed. Until all is acknowledged the lane has its own, where a
    /// failure is known to be its table's.
    is_apart: bool,
    /// The last answer, or the last send with nothing in flight.
    heard_at: Instant,
    /// The last acknowledgement, likewise.
    progress_at: Instant,
    resend_at: Instant,
    backoff: Backoff,
}

pub(super) fn silence(table: &TableRef, services: &Services) -> Error {
    let message = format!("AppendRows to {table}: no answer within {:?}", services.request_timeout);
    Error { kind: ErrorKind::Transient, message }
}

pub(super) fn is_alike(one: &Plan, other: &Plan) -> bool {
    (&one.table, &one.descriptor) == (&other.table, &other.descriptor)
}

impl Sender {
    pub fn new(table: &Arc<Table>, lane: Lane<Flight>) -> Self {
        let now = Instant::now();
        Self {
            table: Arc::clone(table),
            lane,
            plan: None,
            line: None,
            is_apart: false,
            heard_at: now,
            progress_at: now,
            resend_at: now,
            backoff: QUICK_RETRIES,
        }
    }

    /// The number of the oldest request in flight.
    pub fn oldest(&self) -> Option<u64> {
        self.lane.requests().next().map(|flight| flight.number)
    }

    pub fn in_flight(&self) -> usize {
        self.lane.requests().map(|flight| flight.request.rows.len()).sum()
    }

    pub fn has_room(&self) -> bool {
        self.in_flight() < WINDOW_BYTES && self.lane.requests().len() < WINDOW_REQUESTS
    }

    /// Makes sure that the state names a history's stream as one that may grow.
    /// True if the journal must be flushed before anything is submitted.
    pub async fn claim(&mut self, table: &TableRef) -> Result<bool, Failure> {
        let is_mirror = self.table.choices.mode == WriteMode::CurrentState;
        if self.lane.offset().is_some() {
            if !self.lane.unsettle() {
                return Ok(false);
            }
        } else if self.line.is_none() && self.oldest().is_none() {
            let Spare { stream, line } =
                self.table.streams.take().unwrap_or(Spare { stream: None, line: None });
            match stream {
                Some((name, end)) => self.lane.handle_adopted(name, end),
                None if is_mirror => {}
                None => self.lane.handle_adopted(self.create_stream(table).await?, 0),
            }
            self.line = line;
        }
        if !is_mirror {
            self.table.journal.put_lane(self.lane.state(), Tally::default());
        }
        Ok(!is_mirror)
    }

    async fn create_stream(&self, table: &TableRef) -> Result<String, Failure> {
        let services = self.table.services();
        services.lanes.admit().await;
        persist(|| services.client.create_stream(table)).await.map_err(|error| Failure {
            probe: Some(Box::new(Probe { table: table.clone(), append: None })),
            ..error.into()
        })
    }

    /// Gives up the stream and the connection, with nothing in flight.
    pub fn release(&mut self) -> Spare {
        Spare { stream: self.lane.release(), line: self.line.take() }
    }

    /// Whatever is in flight must have a plan like this one.
    pub fn submit(&mut self, plan: &Arc<Plan>, request: Request, number: u64) {
        let now = Instant::now();
        if self.oldest().is_none() {
            (self.heard_at, self.progress_at) = (now, now);
            // The stream and its offsets carry on.
            let may_share = self.lane.state().width == 1;
            self.line.take_if(|line| !is_alike(&line.plan, plan) || line.appender.is_shared() && !may_share);
        }
        self.plan = Some(Arc::clone(plan));
        let (rows, last) = (request.count, request.last);
        self.lane.submit(Flight { request, number, submitted_at: now }, rows, last);
        if self.line.is_some() || self.resend_at <= now {
            self.transmit(plan);
        }
    }

    fn stream(&self, plan: &Plan) -> String {
        self.lane.state().stream_name.clone().unwrap_or_else(|| plan.table.default_stream())
    }

    fn connect(&mut self, plan: &Arc<Plan>) -> Line {
        let (client, state) = (&self.table.services().client, self.lane.state());
        let appender = match state.stream_name.is_none() && state.width == 1 && !self.is_apart {
            true => client.append_by_default(&plan.table, &plan.descriptor),
            false => client.append(&self.stream(plan), &plan.descriptor),
        };
        self.heard_at = Instant::now();
        Line { plan: Arc::clone(plan), appender }
    }

    fn transmit(&mut self, plan: &Arc<Plan>) {
        let mut line = self.line.take().unwrap_or_else(|| self.connect(plan));
        while let Some((offset, flight)) = self.lane.poll_send() {
            line.appender.send(offset, flight.request.rows.clone());
        }
        self.line = Some(line);
    }

    /// Waits for one answer, or for the time to send again, and gives the bytes that were
    /// acknowledged. Cancel-safe. Call it only with something in flight.
    pub async fn step(&mut self) -> Result<usize, Failure> {
        let (Some(plan), table) = (self.plan.clone(), Arc::clone(&self.table)) else { return Ok(0) };
        let Some(Line { appender, .. }) = &mut self.line else {
            sleep_until(self.resend_at).await;
            self.transmit(&plan);
            return Ok(0);
        };
        let (is_shared, limit) = (appender.is_shared(), table.services().request_timeout);
        let deadline = self.heard_at + if is_shared { limit.min(SHARED_SILENCE) } else { limit };
        let answer = timeout_at(deadline, appender.next()).await;
        self.heard_at = Instant::now();
        let (outcome, error) = match answer.unwrap_or_else(|_| Err(silence(&plan.table, table.services()))) {
            Ok(answer) => (
                self.lane.handle_answer(answer.as_ref().map(|&()| ()).map_err(|error| &error.kind)),
                answer.err(),
            ),
            Err(error) if is_shared => {
                (self.is_apart, self.progress_at) = (true, self.heard_at);
                (self.lane.handle_failure(&ErrorKind::Transient), Some(error))
            }
            Err(error) => (self.lane.handle_failure(&error.kind), Some(error)),
        };
        if let Some(error) = error.as_ref().filter(|_| !matches!(outcome, Outcome::Stored(_))) {
            table.services().metrics.append_failed(&error.kind);
        }
        self.act(&plan, outcome, error)
    }

    fn stored(&mut self, Flight { request, submitted_at, .. }: Flight) -> usize {
        self.table.services().metrics.appended(submitted_at.elapsed());
        self.table.journal.put_lane(self.lane.state(), request.tally);
        self.progress_at = Instant::now();
        self.backoff.reset();
        if self.oldest().is_none() && std::mem::take(&mut self.is_apart) {
            self.line = None;
        }
        request.rows.len()
    }

    fn act(&mut self, plan: &Plan, outcome: Outcome<Flight>, error: Option<Error>) -> Result<usize, Failure> {
        let unexpected = || Error {
            kind: ErrorKind::Transient,
            message: "AppendRows: an answer without a request".into(),
        };
        let gives_up = match outcome {
            Outcome::Stored(flight) => return Ok(self.stored(flight)),
            Outcome::Recover => return Err(error.unwrap_or_else(unexpected).into()),
            Outcome::Foreign => return Err(self.table.report_fork()),
            Outcome::Replace(rows) => {
                !self.lane.oldest().is_some_and(|flight| flight.request.replace_refused(plan, &rows))
            }
            Outcome::Resend => {
                self.resend_at = Instant::now() + self.backoff.delay();
                self.progress_at.elapsed() > PATIENCE
            }
        };
        let error = error.unwrap_or_else(unexpected);
        debug!("sending again after: {error}");
        self.line = None;
        match self.lane.oldest().map(|flight| flight.request.rows.clone()) {
            Some(rows) if gives_up => {
                let (stream, descriptor) = (self.stream(plan), plan.descriptor.clone());
                let append = Append { stream, descriptor, offset: self.lane.offset(), rows };
                Err(Failure {
                    probe: Some(Box::new(Probe { table: plan.table.clone(), append: Some(append) })),
                    ..error.into()
                })
            }
            Some(rows) if rows.is_empty() => {
                let outcome = self.lane.handle_answer(Ok(()));
                self.act(plan, outcome, None)
            }
            _ => Ok(0),
        }
    }
}
