//! Pipelined appends to one stream, on a call of its own or on one that it shares.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::call::Call;
use crate::outgoing::{Answer, Outgoing, Target};
use crate::{Client, Descriptor, Error, TableRef};

/// Dropping it discards the requests that are not sent, and cancels a call that nobody else is on.
pub struct Appender {
    target: Arc<Target>,
    call: Arc<Call>,
    answered: UnboundedSender<Answer>,
    answers: UnboundedReceiver<Answer>,
    unanswered: usize,
    ended: Option<Error>,
}

impl Client {
    /// Prepares to append to `stream`. The call begins with the first request.
    pub fn append(&self, stream: &str, descriptor: &Descriptor) -> Appender {
        let target = Target { stream: stream.to_owned(), descriptor: descriptor.clone() };
        Appender::new(Call::new(&self.transport, stream, false), target)
    }

    /// As [`Client::append`] to the table's default stream, but with many tables, they share calls.
    pub fn append_by_default(&self, table: &TableRef, descriptor: &Descriptor) -> Appender {
        let target = Target { stream: table.default_stream(), descriptor: descriptor.clone() };
        Appender::new(self.default_calls.choose(&self.transport, table, &target), target)
    }
}

impl Appender {
    fn new(call: Arc<Call>, target: Target) -> Self {
        let (answered, answers) = unbounded_channel();
        Self { target: Arc::new(target), call, answered, answers, unanswered: 0, ended: None }
    }

    /// If so, the end of the call or its silence may be another table's fault.
    pub fn is_shared(&self) -> bool {
        self.call.is_shared()
    }

    /// Whether BigQuery has answered any request on the call, which can take seconds longer the first time.
    pub fn is_warm(&self) -> bool {
        self.call.is_warm()
    }

    /// Queues `rows`, the encoded body of a `ProtoRows` message. The caller bounds what is in flight.
    pub fn send(&mut self, offset: Option<u64>, rows: Bytes) {
        self.unanswered += 1;
        self.call.send(Outgoing {
            target: Arc::clone(&self.target),
            offset,
            rows,
            reply: self.answered.clone(),
        });
    }

    /// The answer to the oldest unanswered request. Cancel-safe, and without a timeout.
    ///
    /// An inner error means that nothing of that request was stored; the call goes on. An outer
    /// error means that the call is over and every unanswered request is in doubt; it is repeated
    /// from then on. With nothing unanswered, this waits for the call to end.
    pub async fn next(&mut self) -> Result<Result<(), Error>, Error> {
        if let Some(error) = &self.ended {
            return Err(error.clone());
        }
        let answer = tokio::select! {
            biased;
            Some(answer) = self.answers.recv() => answer,
            // An answer can have come between the two looks.
            error = self.call.ended() => self.answers.try_recv().unwrap_or(Err(error)),
        };
        let stream = &self.target.stream;
        let named =
            |error| self.call.transport.advise_on(error, stream).during(format_args!("AppendRows {stream}"));
        let answer = answer.map(|verdict| verdict.map_err(named)).map_err(named);
        match &answer {
            Ok(_) => self.unanswered -= 1,
            Err(error) => self.ended = Some(error.clone()),
        }
        answer
    }
}

impl Drop for Appender {
    fn drop(&mut self) {
        if self.unanswered > 0 {
            self.call.retire();
        }
    }
}
