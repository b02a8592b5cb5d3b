//! What the answers of a scan mean, whether it is for a copy, a poll or a comparison.

use bq_cdc_protocol::frame::FrameError;
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::scan::{Answer, Began, Reached};
use bytes::Bytes;

use crate::delivery::{Step, Transport, Writer, Writes};
use crate::failure::Failure;
use crate::time::Time;

/// Why a scan has ended early, when BigQuery is not to blame.
pub enum Setback {
    /// Another transaction is in the way. It is named once that has lasted.
    Busy(Option<Problem>),
    /// The reader has gone, or we have hung up.
    Interrupted,
    Void(String),
    Failed(Problem),
}

impl From<FrameError> for Setback {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::Truncated => Self::Interrupted,
            error => Self::Failed(Failure::from(error).problem),
        }
    }
}

impl Setback {
    /// For anything but the answer that was asked for.
    fn of(answer: Answer) -> Self {
        match answer {
            Answer::Busy(problem) => Self::Busy(problem),
            Answer::Void(reason) => Self::Void(reason),
            Answer::Failed(problem) => Self::Failed(problem),
            _ => FrameError::Malformed("a reader answered out of turn").into(),
        }
    }
}

/// The answer to [`bq_cdc_protocol::scan::Order::Begin`].
pub fn began(answer: Answer) -> Result<Began, Setback> {
    match answer {
        Answer::Began(began) => Ok(*began),
        other => Err(Setback::of(other)),
    }
}

/// One of the answers to [`bq_cdc_protocol::scan::Order::Read`].
pub enum Part {
    Rows(Bytes),
    End(Reached),
}

impl Part {
    pub fn of(answer: Answer, entries: Bytes) -> Result<Self, Setback> {
        match answer {
            Answer::Rows => Ok(Self::Rows(entries)),
            Answer::Done(reached) => Ok(Self::End(reached)),
            other => Err(Setback::of(other)),
        }
    }
}

/// A machine that writes the rows of a scope to BigQuery.
pub trait Receiver<T: Transport>: Writes<T> {
    fn lanes(&mut self) -> &mut Writer<T>;

    /// Takes the entries to read next. [`Self::poll_read`] must be done with the last.
    fn receive(&mut self, entries: Bytes);

    /// Pushes the rows to the writer. Gives the reason if they no longer belong in this generation.
    fn poll_read(&mut self, now: Time) -> Step<Result<(), String>>;
}
