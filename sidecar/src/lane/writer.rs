//! Encodes a lane's rows and keeps a window of appends in flight.

use std::sync::Arc;

use bq_cdc_bigquery::{Appender, Error, ErrorKind, TableRef};
use bq_cdc_protocol::message::WriteMode;
use bytes::Bytes;
use tokio::time::{Instant, sleep_until, timeout_at};
use tracing::debug;

use super::offsets::{Admission, Lane, Outcome};
use super::recovery::{self, Append, Probe, Scope};
use crate::encode::{Batch, Plan, Request, Stamp, Tally};
use crate::failure::{Failure, PATIENCE, QUICK_RETRIES, persist};
use crate::pace::Backoff;
use crate::server::Services;
use crate::table::Table;

/// Enough to keep one connection busy over a long round trip. When the window is full, rows
/// gather upstream, and the next request is the larger for it.
const WINDOW_BYTES: usize = 6 << 20;
const WINDOW_REQUESTS: usize = 16;

pub struct Writer {
    table: Arc<Table>,
    lane: Lane<Request>,
    /// Rows that are admitted and not yet encoded: those to send, and those that only need their flags counted.
    new: Batch,
    counted: Batch,
    is_copy: bool,
    /// Of the requests in flight.
    plan: Option<Arc<Plan>>,
    appender: Option<Appender>,
    /// The last answer, or the last send with nothing in flight.
    heard_at: Instant,
    /// The last acknowledgement, likewise.
    progress_at: Instant,
    resend_at: Instant,
    backoff: Backoff,
    acknowledged: u64,
}

pub(super) fn silence(table: &TableRef, services: &Services) -> Error {
    let message = format!("AppendRows to {table}: no answer within {:?}", services.request_timeout);
    Error { kind: ErrorKind::Transient, message }
}

impl Writer {
    /// Takes up a lane from the journal.
    pub async fn open(table: &Arc<Table>, lane: i64, scope: Scope) -> Result<Self, Failure> {
        let mut lane = Lane::new(table.journal.lane(lane));
        recovery::recover(table, &mut lane, scope).await?;
        let now = Instant::now();
        Ok(Self {
            table: Arc::clone(table),
            lane,
            new: Batch::default(),
            counted: Batch::default(),
            is_copy: matches!(scope, Scope::Copy { .. }),
            plan: None,
            appender: None,
            heard_at: now,
            progress_at: now,
            resend_at: now,
            backoff: QUICK_RETRIES,
            acknowledged: 0,
        })
    }

    /// Takes a row, unless the lane has had it. `cells` is a part of `frame`.
    #[inline]
    pub fn push(&mut self, stamp: Stamp, frame: &Bytes, cells: &[u8]) {
        match self.lane.admit(stamp.position) {
            Admission::New => self.new.push(stamp, frame, cells),
            Admission::Counted => self.counted.push(stamp, frame, cells),
            Admission::Known => {}
        }
    }

    /// Forgets the rows that were pushed. Only a mirror may, having no offsets to keep.
    pub fn discard(&mut self) {
        self.new = Batch::default();
    }

    pub fn has_rows(&self) -> bool {
        !self.new.is_empty() || !self.counted.is_empty()
    }

    /// How many requests have been sent, and how many of them acknowledged.
    pub fn counts(&self) -> (u64, u64) {
        (self.acknowledged + self.lane.requests().len() as u64, self.acknowledged)
    }

    pub fn is_busy(&self) -> bool {
        self.lane.requests().len() > 0
    }

    pub fn has_room(&self) -> bool {
        let bytes: usize = self.lane.requests().map(|request| request.rows.len()).sum();
        bytes < WINDOW_BYTES && self.lane.requests().len() < WINDOW_REQUESTS
    }

    /// Sends the rows that were pushed, which have the plan's schema. Waits only for room.
    pub async fn send(&mut self, plan: &Arc<Plan>) -> Result<(), Failure> {
        if !self.counted.is_empty() {
            // A count that reaches commits made since is of rows that this server never had.
            if !self.is_copy
                && self.lane.state().watermark.is_some_and(|last| last.major >= self.table.ceiling().0)
            {
                return Err(self.table.report_fork());
            }
            let counted = std::mem::take(&mut self.counted);
            let mut tally = Tally::default();
            self.encode(plan, counted).await?.into_iter().for_each(|request| tally.merge(request.tally));
            self.table.journal.put_lane(self.lane.state(), tally);
        }
        if self.new.is_empty() {
            return Ok(());
        }
        // A connection has one table and one descriptor. The stream and its offsets carry on.
        if self
            .plan
            .as_ref()
            .is_some_and(|old| (&old.table, &old.descriptor) != (&plan.table, &plan.descriptor))
        {
            self.drain().await?;
            self.appender = None;
        }
        self.plan = Some(Arc::clone(plan));
        if !self.is_copy {
            self.table.lift_ceiling();
        }
        self.claim_stream(&plan.table).await?;
        let new = std::mem::take(&mut self.new);
        for request in self.encode(plan, new).await? {
            while !self.has_room() {
                self.step().await?;
            }
            if !self.is_busy() {
                (self.heard_at, self.progress_at) = (Instant::now(), Instant::now());
            }
            let (rows, last) = (request.count, request.last);
            self.lane.submit(request, rows, last);
            if self.appender.is_some() || self.resend_at <= Instant::now() {
                self.transmit(plan);
            }
        }
        Ok(())
    }

    async fn encode(&mut self, plan: &Arc<Plan>, batch: Batch) -> Result<Vec<Request>, Failure> {
        let plan = Arc::clone(plan);
        Ok(self.table.services().encoders.run(move || plan.encode(&batch)).await?)
    }

    /// Makes sure that the stored state names a history's stream as one that may grow.
    async fn claim_stream(&mut self, table: &TableRef) -> Result<(), Failure> {
        if self.table.choices.mode == WriteMode::CurrentState {
            return Ok(());
        } else if self.lane.offset().is_none() {
            let client = &self.table.services().client;
            let failed = |error| Failure {
                probe: Some(Box::new(Probe { table: table.clone(), append: None })),
                ..Failure::from(error)
            };
            self.lane.handle_created(persist(|| client.create_stream(table)).await.map_err(failed)?);
        } else if !self.lane.unsettle() {
            return Ok(());
        }
        self.table.journal.put_lane(self.lane.state(), Tally::default());
        self.table.journal.flush().await;
        Ok(())
    }

    fn stream(&self, plan: &Plan) -> String {
        self.lane.state().stream_name.clone().unwrap_or_else(|| plan.table.default_stream())
    }

    fn transmit(&mut self, plan: &Plan) {
        let mut appender = self.appender.take().unwrap_or_else(|| {
            self.heard_at = Instant::now();
            self.table.services().client.append(&self.stream(plan), &plan.descriptor)
        });
        while let Some((offset, request)) = self.lane.poll_send() {
            appender.send(offset, request.rows.clone());
        }
        self.appender = Some(appender);
    }

    /// Waits for one answer, or for the time to send again. Cancel-safe. Call it only while busy.
    pub async fn step(&mut self) -> Result<(), Failure> {
        let (Some(plan), table) = (self.plan.clone(), Arc::clone(&self.table)) else { return Ok(()) };
        let Some(appender) = &mut self.appender else {
            sleep_until(self.resend_at).await;
            self.transmit(&plan);
            return Ok(());
        };
        let answer = timeout_at(self.heard_at + table.services().request_timeout, appender.next()).await;
        self.heard_at = Instant::now();
        let (outcome, error) = match answer.unwrap_or_else(|_| Err(silence(&plan.table, table.services()))) {
            Ok(answer) => (
                self.lane.handle_answer(answer.as_ref().map(|&()| ()).map_err(|error| &error.kind)),
                answer.err(),
            ),
            Err(error) => (self.lane.handle_failure(&error.kind), Some(error)),
        };
        self.act(&plan, outcome, error)
    }

    fn act(&mut self, plan: &Plan, outcome: Outcome<Request>, error: Option<Error>) -> Result<(), Failure> {
        let unexpected = || Error {
            kind: ErrorKind::Transient,
            message: "AppendRows: an answer without a request".into(),
        };
        let gives_up = match outcome {
            Outcome::Stored(request) => {
                self.table.journal.put_lane(self.lane.state(), request.tally);
                (self.acknowledged, self.progress_at) = (self.acknowledged + 1, Instant::now());
                self.backoff.reset();
                return Ok(());
            }
            Outcome::Recover => return Err(error.unwrap_or_else(unexpected).into()),
            Outcome::Foreign => return Err(self.table.report_fork()),
            Outcome::Replace(rows) => {
                !self.lane.oldest().is_some_and(|request| request.replace_refused(plan, &rows))
            }
            Outcome::Resend => {
                self.resend_at = Instant::now() + self.backoff.delay();
                self.progress_at.elapsed() > PATIENCE
            }
        };
        let error = error.unwrap_or_else(unexpected);
        debug!("sending again after: {error}");
        self.appender = None;
        match self.lane.oldest().map(|request| request.rows.clone()) {
            Some(rows) if gives_up => {
                let append = Append {
                    stream: self.stream(plan),
                    descriptor: plan.descriptor.clone(),
                    offset: self.lane.offset(),
                    rows,
                };
                Err(Failure {
                    probe: Some(Box::new(Probe { table: plan.table.clone(), append: Some(append) })),
                    ..error.into()
                })
            }
            Some(rows) if rows.is_empty() => {
                let outcome = self.lane.handle_answer(Ok(()));
                self.act(plan, outcome, None)
            }
            _ => Ok(()),
        }
    }

    /// Waits until everything sent is acknowledged.
    pub async fn drain(&mut self) -> Result<(), Failure> {
        while self.is_busy() {
            self.step().await?;
        }
        Ok(())
    }

    /// Stops cleanly, so that the next writer can go on with the same stream.
    pub async fn finish(mut self, done: bool) -> Result<(), Failure> {
        self.drain().await?;
        self.lane.settle(done);
        if self.table.journal.lane(self.lane.state().lane) != *self.lane.state() {
            self.table.journal.put_lane(self.lane.state(), Tally::default());
        }
        Ok(())
    }
}
