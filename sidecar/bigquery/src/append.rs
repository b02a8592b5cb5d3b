//! One `AppendRows` call.
//!
//! Answers come in the order of the requests and carry no request ID, so they are matched by
//! counting. An answer that does not fit its request ends the call, since no later one could be
//! trusted. The call runs in a task of its own and so goes on while its owner does other work.

use std::convert::Infallible;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::uri::PathAndQuery;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tonic_prost::ProstCodec;

use crate::pool::Connection;
use crate::proto::{AppendRowsRequest, AppendRowsResponse, Offset, ProtoData, ProtoSchema};
use crate::rest::malformed;
use crate::streams::{Rpc, call_failure, refusal};
use crate::tokens::Receipt;
use crate::{Client, Descriptor, Error, ErrorKind};

/// The most bytes of rows to put in one request. BigQuery ends the call at a request of 20 MB;
/// the difference is room for the stream's name and the descriptor.
pub const MAX_REQUEST_BYTES: usize = 19_000_000;

const APPEND: Rpc =
    Rpc { path: "/google.cloud.bigquery.storage.v1.BigQueryWrite/AppendRows", routed_by: "write_stream" };

/// The outer error ends the call, and the inner one refuses a request.
type Answer = Result<Result<(), Error>, Error>;

/// Pipelined appends to one stream. Dropping it cancels the call and discards unsent requests.
pub struct Appender {
    requests: UnboundedSender<AppendRowsRequest>,
    offsets: UnboundedSender<Option<u64>>,
    answers: UnboundedReceiver<Answer>,
    unanswered: usize,
    /// Until the first request.
    waiting: Option<(Call, UnboundedReceiver<AppendRowsRequest>, Descriptor)>,
    /// Weak, because the pool counts each strong reference as a call.
    running: Option<(AbortHandle, Weak<Connection>)>,
    ended: Option<Error>,
}

/// The task's side of an [`Appender`].
struct Call {
    client: Client,
    stream: String,
    offsets: UnboundedReceiver<Option<u64>>,
    answers: UnboundedSender<Answer>,
}

impl Client {
    /// Prepares to append to `stream`. The call begins with the first request.
    pub fn append(&self, stream: &str, descriptor: &Descriptor) -> Appender {
        let (requests, queued) = unbounded_channel();
        let (offsets, expected) = unbounded_channel();
        let (answered, answers) = unbounded_channel();
        let call =
            Call { client: self.clone(), stream: stream.to_owned(), offsets: expected, answers: answered };
        let waiting = Some((call, queued, descriptor.clone()));
        Appender { requests, offsets, answers, unanswered: 0, waiting, running: None, ended: None }
    }
}

impl Appender {
    /// Queues `rows`, the encoded body of a `ProtoRows` message. The caller bounds what is in flight.
    pub fn send(&mut self, offset: Option<u64>, rows: Bytes) {
        let waiting = self.waiting.take();
        let (write_stream, writer_schema) = match &waiting {
            Some((call, _, descriptor)) => {
                (call.stream.clone(), Some(ProtoSchema { proto_descriptor: descriptor.encoded.clone() }))
            }
            None => (String::new(), None),
        };
        // The offset goes first, to be there when the answer comes. If the call is over, both
        // sends fail and `next` says why.
        let _ = self.offsets.send(offset);
        let _ = self.requests.send(AppendRowsRequest {
            write_stream,
            offset: offset.map(|value| Offset { value }),
            proto_rows: Some(ProtoData { writer_schema, rows }),
        });
        self.unanswered += 1;

        // Only now, because BigQuery may send no headers until it has a request.
        if let Some((call, queued, _)) = waiting {
            let shared = Arc::clone(&call.client.shared);
            let _runtime = shared.runtime.enter();
            let connection = shared.appends.lease();
            let weak = Arc::downgrade(&connection);
            self.running = Some((tokio::spawn(call.run(connection, queued)).abort_handle(), weak));
        }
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
        let lost = || Err(Error::new(ErrorKind::Transient, "AppendRows: the call's task has stopped"));
        let answer = self.answers.recv().await.unwrap_or_else(lost);
        match &answer {
            Ok(_) => self.unanswered -= 1,
            Err(error) => self.ended = Some(error.clone()),
        }
        answer
    }
}

impl Drop for Appender {
    fn drop(&mut self) {
        if let Some((task, connection)) = &self.running {
            task.abort();
            if self.unanswered > 0
                && let Some(connection) = connection.upgrade()
            {
                connection.retire();
            }
        }
    }
}

impl Call {
    async fn run(mut self, connection: Arc<Connection>, mut queued: UnboundedReceiver<AppendRowsRequest>) {
        // hyper sends the requests from another task, which must not outlive this one.
        let (_running, stopped) = oneshot::channel::<()>();
        let requests = stream::poll_fn(move |context| queued.poll_recv(context)).take_until(stopped);
        let Err(error) = self.converse(&connection, requests).await;
        let _ = self.answers.send(Err(self.named(error)));
    }

    async fn converse(
        &mut self,
        connection: &Connection,
        requests: impl Stream<Item = AppendRowsRequest> + Send + 'static,
    ) -> Result<Infallible, Error> {
        let (headers, receipt) = self.client.shared.tokens.headers(self.client.shared.timeout).await?;
        let failed = |status| {
            let error = call_failure(&status);
            receipt.report(&error);
            error
        };
        let request = APPEND.request(&self.stream, headers, requests)?;
        let path = PathAndQuery::from_static(APPEND.path);
        let opened = connection.grpc().await?.streaming(request, path, ProstCodec::default()).await;
        let mut responses = opened.map_err(failed)?.into_inner();
        while let Some(response) = responses.message().await.map_err(failed)? {
            self.answer(response, &receipt)?;
        }
        Err(Error::new(ErrorKind::Transient, "the server ended the call"))
    }

    fn answer(&mut self, response: AppendRowsResponse, receipt: &Receipt) -> Result<(), Error> {
        let verdict = match self.offsets.try_recv() {
            Ok(sent) => judge(response, sent)?,
            Err(_) => return Err(malformed("no request was waiting for it")),
        };
        let verdict = verdict.inspect_err(|error| receipt.report(error)).map_err(|error| self.named(error));
        let _ = self.answers.send(Ok(verdict));
        Ok(())
    }

    fn named(&self, error: Error) -> Error {
        error.during(format_args!("AppendRows {}", self.stream))
    }
}

fn judge(response: AppendRowsResponse, sent: Option<u64>) -> Answer {
    // The status that comes with row errors can quote values, so it is left out.
    if !response.row_errors.is_empty() {
        let indexes = response.row_errors.iter().map(|row| usize::try_from(row.index));
        let mut indexes: Vec<_> = indexes.collect::<Result<_, _>>().map_err(malformed)?;
        indexes.sort_unstable();
        indexes.dedup();
        let message = format!("BigQuery refused {} of the request's rows", indexes.len());
        return Ok(Err(Error::new(ErrorKind::RowsRefused(indexes), message)));
    }
    if let Some(status) = &response.error {
        return Ok(Err(refusal(status)));
    }
    let result = response.append_result.ok_or_else(|| malformed("it is neither a result nor an error"))?;
    match (sent, result.offset.map(|offset| offset.value)) {
        (Some(sent), None) => Err(malformed(format!("offset {sent} was sent and none acknowledged"))),
        (Some(sent), Some(stored)) if sent != stored => {
            Err(malformed(format!("offset {sent} was sent and {stored} acknowledged")))
        }
        _ => Ok(Ok(())),
    }
}
