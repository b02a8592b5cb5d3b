//! Keeps a window of one lane's appends in flight, and sends them again when that fails.

use std::sync::Arc;
use std::time::Duration;

use bq_cdc_bigquery_types::{Error, ErrorKind};
use bq_cdc_protocol::message::{LaneState, Problem};
use bytes::Bytes;
use tracing::debug;

use super::streams::{Connection, Line, Spare, Streams, Transport};
use crate::encode::{Plan, Request, Tally};
use crate::failure::{Append, Failure, PATIENCE, Probe, QUICK_RETRIES, silence};
use crate::lanes::{Lane, Outcome};
use crate::scheduler::{Memory, NEW_COLUMN, Table};
use crate::time::{Backoff, Time};

/// Enough to keep one connection busy over a long round trip. When the window is full, rows
/// gather upstream, and the next request is the larger for it.
const WINDOW_BYTES: usize = 3 << 20;
const WINDOW_REQUESTS: usize = 8;
/// Silence on a shared connection may be another table's fault, so it is not borne for long.
const SHARED_SILENCE: Duration = Duration::from_millis(750);
const FIRST_SHARED_SILENCE: Duration = Duration::from_secs(10);
/// How long appends wait for a column that BigQuery's table has, and its write path does not know yet.
const COLUMN_PATIENCE: Duration = Duration::from_secs(300);
const COLUMN_RETRY: Duration = Duration::from_secs(2);

/// An inner error refuses one request. An outer one ends the connection.
pub type Answer = Result<Result<(), Error>, Error>;

pub struct Flight {
    request: Request,
    /// Counts the requests of the whole lane set.
    number: u64,
    submitted_at: Time,
    /// For what the request has beyond its rows' own memory.
    _memory: Option<Memory>,
    /// The rows as they were, and how many of them have become placeholders.
    refused: Option<(Bytes, u64)>,
}

pub struct Sender<T: Transport> {
    table: Arc<Table>,
    streams: Arc<Streams<T>>,
    pub lane: Lane<Flight>,
    /// Of the requests in flight.
    plan: Option<Arc<Plan>>,
    line: Option<Line<T::Connection>>,
    /// A shared connection has failed. Until all is acknowledged the lane has its own, where a
    /// failure is known to be its table's.
    is_apart: bool,
    /// The connection had had no answer when the lane took it, and the lane has had none on it.
    is_cold: bool,
    /// The last answer, or the last send with nothing in flight.
    heard_at: Time,
    /// The last acknowledgement, likewise.
    progress_at: Time,
    resend_at: Time,
    backoff: Backoff,
}

pub(super) fn is_alike(one: &Plan, other: &Plan) -> bool {
    (&one.table, &one.descriptor) == (&other.table, &other.descriptor)
}

impl<T: Transport> Sender<T> {
    pub fn new(table: &Arc<Table>, streams: &Arc<Streams<T>>, state: LaneState) -> Self {
        Self {
            table: Arc::clone(table),
            streams: Arc::clone(streams),
            lane: Lane::new(state),
            plan: None,
            line: None,
            is_apart: false,
            is_cold: false,
            heard_at: Time::default(),
            progress_at: Time::default(),
            resend_at: Time::default(),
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

    /// Makes sure that the record names a history's stream as one that may grow. False if there is none to take.
    pub fn claim(&mut self, now: Time) -> bool {
        if self.lane.offset().is_some() {
            if !self.lane.unsettle() {
                return true;
            }
        } else if self.line.is_none()
            && self.oldest().is_none()
            && let Some(Spare { stream, line }) = self.streams.take(now)
        {
            self.line = line;
            if let Some((name, end)) = stream {
                self.lane.handle_adopted(name, end);
            }
        }
        if self.lane.offset().is_some() {
            self.table.put_lane(self.lane.state(), Tally::default());
        }
        self.table.is_mirror() || self.lane.offset().is_some()
    }

    /// Gives up the stream and the connection, with nothing in flight.
    pub fn release(&mut self) -> Spare<T::Connection> {
        Spare { stream: self.lane.release(), line: self.line.take() }
    }

    /// Closes the connection, with nothing in flight.
    pub fn hang_up(&mut self) {
        self.line = None;
    }

    /// Whatever is in flight must have a plan like this one.
    pub fn submit(
        &mut self,
        plan: &Arc<Plan>,
        request: Request,
        (number, _memory): (u64, Option<Memory>),
        now: Time,
    ) {
        if self.oldest().is_none() {
            (self.heard_at, self.progress_at) = (now, now);
            // The stream and its offsets carry on.
            let may_share = self.lane.state().width == 1;
            self.line
                .take_if(|line| !is_alike(&line.plan, plan) || line.connection.is_shared() && !may_share);
        }
        self.plan = Some(Arc::clone(plan));
        let (rows, last) = (request.count, request.last);
        self.lane.submit(Flight { request, number, submitted_at: now, _memory, refused: None }, rows, last);
        if self.line.is_some() || self.resend_at <= now {
            self.transmit(plan, now);
        }
    }

    fn stream(&self, plan: &Plan) -> String {
        self.lane.state().stream_name.clone().unwrap_or_else(|| plan.table.default_stream())
    }

    fn connect(&mut self, plan: &Arc<Plan>, now: Time) -> Line<T::Connection> {
        let state = self.lane.state();
        let may_share = state.stream_name.is_none() && state.width == 1 && !self.is_apart;
        let stream = (!may_share).then(|| self.stream(plan));
        self.heard_at = now;
        let connection = self.streams.transport.connect(plan, stream.as_deref());
        self.is_cold = !connection.is_warm();
        Line { plan: Arc::clone(plan), connection }
    }

    fn transmit(&mut self, plan: &Arc<Plan>, now: Time) {
        let mut line = self.line.take().unwrap_or_else(|| self.connect(plan, now));
        while let Some((offset, flight)) = self.lane.poll_send() {
            line.connection.send(offset, flight.request.rows.clone());
        }
        self.line = Some(line);
    }

    /// The connection, if an answer is due on it.
    pub fn awaited(&mut self) -> Option<&mut T::Connection> {
        self.oldest()?;
        self.line.as_mut().map(|line| &mut line.connection)
    }

    fn is_shared(&self) -> bool {
        self.line.as_ref().is_some_and(|line| line.connection.is_shared())
    }

    /// When to send again, or to give up waiting for an answer.
    pub fn deadline(&self) -> Option<Time> {
        self.oldest()?;
        let limit = self.streams.transport.timeout();
        Some(match self.line {
            None => self.resend_at,
            Some(_) if self.is_shared() => {
                self.heard_at + limit.min(if self.is_cold { FIRST_SHARED_SILENCE } else { SHARED_SILENCE })
            }
            Some(_) => self.heard_at + limit,
        })
    }

    pub fn handle_timeout(&mut self, now: Time) -> Result<(), Failure> {
        let is_due = self.deadline().is_some_and(|deadline| deadline <= now);
        match self.plan.clone().filter(|_| is_due) {
            Some(plan) if self.line.is_none() => self.transmit(&plan, now),
            Some(plan) => {
                self.handle_answer(Err(silence(&plan.table, self.streams.transport.timeout())), now)?;
            }
            None => {}
        }
        Ok(())
    }

    /// Returns the bytes that were acknowledged.
    pub fn handle_answer(&mut self, answer: Answer, now: Time) -> Result<usize, Failure> {
        let Some(plan) = self.plan.clone() else { return Ok(0) };
        (self.heard_at, self.is_cold) = (now, false);
        let (outcome, error) = match answer {
            Ok(Ok(())) => (self.lane.handle_answer(Ok(())), None),
            Ok(Err(error)) => (self.lane.handle_answer(Err(&error.kind)), Some(error)),
            Err(error) if self.is_shared() => {
                (self.is_apart, self.progress_at) = (true, now);
                (self.lane.handle_failure(&ErrorKind::Transient), Some(error))
            }
            Err(error) => (self.lane.handle_failure(&error.kind), Some(error)),
        };
        if let Some(error) = error.as_ref().filter(|_| !matches!(outcome, Outcome::Stored(_))) {
            self.streams.transport.observe(Err(&error.kind));
        }
        self.act(&plan, outcome, error, now)
    }

    fn stored(&mut self, Flight { request, submitted_at, refused, .. }: Flight, now: Time) -> usize {
        let (before, placeholders) =
            (self.table.state(|state| state.refusals), refused.map_or(0, |(_, count)| count));
        let whole = request.count.saturating_sub(placeholders);
        if before.after(whole, placeholders) != before {
            self.table.note_progress(|state| state.refusals = state.refusals.after(whole, placeholders));
        }
        self.table.caution(NEW_COLUMN, Vec::new());
        self.streams.transport.observe(Ok(now.since(submitted_at)));
        self.table.put_lane(self.lane.state(), request.tally);
        self.progress_at = now;
        self.backoff.reset();
        if self.oldest().is_none() && std::mem::take(&mut self.is_apart) {
            self.line = None;
        }
        request.rows.len()
    }

    fn act(
        &mut self,
        plan: &Plan,
        outcome: Outcome<Flight>,
        error: Option<Error>,
        now: Time,
    ) -> Result<usize, Failure> {
        let unexpected = || Error::new(ErrorKind::Transient, "AppendRows: an answer without a request");
        let gives_up = match outcome {
            Outcome::Stored(flight) => return Ok(self.stored(flight, now)),
            Outcome::Recover => return Err(error.unwrap_or_else(unexpected).into()),
            Outcome::Foreign => return Err(self.table.report_fork()),
            Outcome::Replace(rows) => !self.replace(plan, &rows),
            Outcome::Resend
                if error.as_ref().is_some_and(|error| error.kind == ErrorKind::SchemaMismatch) =>
            {
                !self.await_column(now)
            }
            Outcome::Resend => {
                self.resend_at = now + self.backoff.delay();
                now.since(self.progress_at) > PATIENCE
            }
        };
        let error = error.unwrap_or_else(unexpected);
        debug!("sending again after: {error}");
        self.line = None;
        let Some(flight) = self.lane.oldest().filter(|_| gives_up) else { return Ok(0) };
        let (rows, placeholders) = flight.refused.clone().unwrap_or((flight.request.rows.clone(), 0));
        let refused = match &error.kind {
            ErrorKind::RowsRefused(rows) => Some(rows.len().max(placeholders as usize)),
            _ => None,
        };
        let (stream, descriptor) = (self.stream(plan), plan.descriptor.clone());
        let append = Append { stream, descriptor, offset: self.lane.offset(), rows, refused };
        let probe = Probe { table: plan.table.clone(), append: Some(append) };
        Err(Failure { probe: Some(Box::new(probe)), ..error.into() })
    }

    /// Puts placeholders in the place of these rows of the oldest request. False if they are more than a rare
    /// few, or are placeholders already.
    fn replace(&mut self, plan: &Plan, rows: &[usize]) -> bool {
        let Some(flight) = self.lane.oldest() else { return false };
        let Some(replaced) = flight.request.with_placeholders(plan, rows) else { return false };
        let (original, before) = flight.refused.clone().unwrap_or((flight.request.rows.clone(), 0));
        let refused = before + rows.len() as u64;
        let is_rare = self.table.state(|state| state.refusals.tolerates(refused, replaced.count));
        if is_rare {
            (flight.request, flight.refused) = (replaced, Some((original, refused)));
        }
        is_rare
    }

    /// Sets when to try again, and says why the table waits. False if it has waited long enough, or is to stop.
    fn await_column(&mut self, now: Time) -> bool {
        let (waited, orders) = (now.since(self.progress_at), self.table.orders());
        self.resend_at = now + self.backoff.delay().max(COLUMN_RETRY.min(waited / 4));
        let waits = waited <= if orders.paused || orders.draining { PATIENCE } else { COLUMN_PATIENCE };
        let caution = Problem::new(
            "its changes wait for BigQuery to accept a new column",
            "That usually takes under a minute, and needs nothing from you.",
        );
        if self.table.caution(NEW_COLUMN, waits.then_some(caution).into_iter().collect()) && waits {
            self.table.log("waiting", "BigQuery does not accept a new column yet.");
        }
        waits
    }
}
