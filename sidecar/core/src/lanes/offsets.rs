//! Which rows to send, at which offsets, and what each answer means.
//!
//! Every replay brings the same rows in the same order, and a committed stream always holds an
//! unbroken run of them, since each append names its offset. So a count says exactly which rows
//! are there. [`LaneState`] is true at every moment and may be stored at any moment; an older one
//! only leaves more to be counted:
//!
//! - After a crash the stream is finalized, which also shuts out any writer that is still alive.
//!   Its rows past the stored offset are added to `skip`, and the replay passes over that many.
//! - The skip stays in the state until those rows have come by, so a second crash keeps it.
//! - A stream's name is stored before its first append, so no stream with rows is ever unknown.
//!
//! A mirror's lane has no offsets. Sending a row twice is harmless there, because of its sequence number.

use std::collections::VecDeque;

use bq_cdc_bigquery_types::ErrorKind;
use bq_cdc_protocol::message::LaneState;
use bq_cdc_protocol::position::Position;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Sent before.
    Known,
    /// In BigQuery by the count of a finalized stream, and passed for the first time.
    Counted,
    /// To be submitted, in this order.
    New,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome<R> {
    /// The oldest request is in BigQuery.
    Stored(R),
    /// Drop the connection and send again, from the oldest request.
    Resend,
    /// As `Resend`, after replacing these rows of the oldest request.
    Replace(Vec<usize>),
    /// The stream is not where we believe it is. Start over from the stored state.
    Recover,
    /// Someone else has written to the stream, so counting its rows would not tell which are ours.
    Foreign,
}

struct Flight<R> {
    request: R,
    rows: u64,
    last: Position,
    /// It was sent on a connection that gave no answer, so it may have been stored.
    in_doubt: bool,
}

/// Call [`Lane::admit`] for each row and [`Lane::submit`] for the new ones. Send what
/// [`Lane::poll_send`] gives, and bring back each answer or the end of the connection.
pub struct Lane<R> {
    state: LaneState,
    admitted: Option<Position>,
    flights: VecDeque<Flight<R>>,
    /// How many of the flights, and of their rows, are on the present connection.
    sent: (usize, u64),
}

impl<R> Lane<R> {
    pub fn new(state: LaneState) -> Self {
        Self { admitted: state.watermark, state, flights: VecDeque::new(), sent: (0, 0) }
    }

    pub fn state(&self) -> &LaneState {
        &self.state
    }

    /// A stream that may hold more than the state says. It must be dealt with before any row is admitted.
    pub fn unsettled_stream(&self) -> Option<&str> {
        self.state.stream_name.as_deref().filter(|_| !self.state.settled)
    }

    /// The unsettled stream is finalized with this many rows. False if that cannot be true.
    pub fn handle_finalized(&mut self, row_count: u64) -> bool {
        let Some(unrecorded) = row_count.checked_sub(self.state.next_offset) else { return false };
        self.leave_stream(self.state.skip + unrecorded);
        true
    }

    /// The unsettled stream cannot be counted, but the table has this many of the lane's rows
    /// after the watermark.
    pub fn handle_found(&mut self, rows: u64) {
        self.leave_stream(rows);
    }

    fn leave_stream(&mut self, skip: u64) {
        (self.state.stream_name, self.state.next_offset, self.state.skip) = (None, 0, skip);
    }

    /// Takes a stream that ends at `end`. The state that results must be stored before anything is sent.
    pub fn handle_adopted(&mut self, stream: String, end: u64) {
        (self.state.stream_name, self.state.next_offset, self.state.settled) = (Some(stream), end, false);
    }

    /// Gives up the stream, with nothing in flight, and says where it ends.
    pub fn release(&mut self) -> Option<(String, u64)> {
        self.state.stream_name.take().map(|stream| (stream, std::mem::take(&mut self.state.next_offset)))
    }

    /// True if the state has changed, and must be stored before anything is sent.
    pub fn unsettle(&mut self) -> bool {
        std::mem::take(&mut self.state.settled)
    }

    /// Marks the stream as ending where the state says, if it does.
    pub fn settle(&mut self, done: bool) {
        if self.flights.is_empty() {
            (self.state.settled, self.state.done) = (true, done);
        }
    }

    #[inline]
    pub fn admit(&mut self, position: Position) -> Admission {
        if self.admitted >= Some(position) {
            return Admission::Known;
        }
        self.admitted = Some(position);
        if self.state.skip == 0 {
            return Admission::New;
        }
        self.state.skip -= 1;
        self.pass(1, position);
        Admission::Counted
    }

    fn pass(&mut self, rows: u64, last: Position) {
        // A mirror repeats some deletes from before its watermark.
        self.state.watermark = self.state.watermark.max(Some(last));
        self.state.row_count += rows;
    }

    pub fn submit(&mut self, request: R, rows: u64, last: Position) {
        self.flights.push_back(Flight { request, rows, last, in_doubt: false });
    }

    pub fn requests(&self) -> impl ExactSizeIterator<Item = &R> {
        self.flights.iter().map(|flight| &flight.request)
    }

    pub fn oldest(&mut self) -> Option<&mut R> {
        self.flights.front_mut().map(|flight| &mut flight.request)
    }

    /// The offset of the oldest request, if the lane has offsets.
    pub fn offset(&self) -> Option<u64> {
        self.state.stream_name.as_ref().map(|_| self.state.next_offset)
    }

    /// The next request to put on the connection, and its offset.
    pub fn poll_send(&mut self) -> Option<(Option<u64>, &R)> {
        let (offset, flight) =
            (self.offset().map(|oldest| oldest + self.sent.1), self.flights.get(self.sent.0)?);
        self.sent = (self.sent.0 + 1, self.sent.1 + flight.rows);
        Some((offset, &flight.request))
    }

    /// The answer to the oldest request.
    pub fn handle_answer(&mut self, answer: Result<(), &ErrorKind>) -> Outcome<R> {
        // Only we write to the stream, always in the same requests. So an offset that is taken
        // means "stored" if we may have sent this one before, and a stranger if not.
        let is_stored = |flight: &mut Flight<R>| {
            answer.is_ok() || answer == Err(&ErrorKind::OffsetTaken) && flight.in_doubt
        };
        match (self.flights.pop_front_if(is_stored), answer) {
            (Some(flight), _) => {
                self.sent = (self.sent.0.saturating_sub(1), self.sent.1.saturating_sub(flight.rows));
                self.state.next_offset += self.offset().map_or(0, |_| flight.rows);
                self.pass(flight.rows, flight.last);
                Outcome::Stored(flight.request)
            }
            (None, Ok(())) => Outcome::Recover,
            (None, Err(kind)) => self.handle_failure(kind),
        }
    }

    /// The connection has ended, or is to be given up. Whatever was on it is in doubt.
    pub fn handle_failure(&mut self, kind: &ErrorKind) -> Outcome<R> {
        let was_in_doubt = self.flights.front().is_some_and(|flight| flight.in_doubt);
        self.flights.iter_mut().take(self.sent.0).for_each(|flight| flight.in_doubt = true);
        self.sent = (0, 0);
        match kind {
            ErrorKind::RowsRefused(rows) => Outcome::Replace(rows.clone()),
            ErrorKind::OffsetTaken if !was_in_doubt => Outcome::Foreign,
            ErrorKind::OffsetTaken | ErrorKind::OffsetAhead | ErrorKind::StreamFinalized => Outcome::Recover,
            _ => Outcome::Resend,
        }
    }
}
