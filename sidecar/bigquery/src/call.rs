//! One `AppendRows` call.
//!
//! Answers come in the order of the requests and carry no request ID, so they are matched by
//! counting. An answer that does not fit its request ends the call, since no later one could be
//! trusted. The call runs in a task of its own and so goes on while its owners do other work.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use http::HeaderValue;
use http::uri::PathAndQuery;
use http_body::Frame;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{oneshot, watch};
use tokio::task::{AbortHandle, spawn_blocking};
use tonic_prost::ProstCodec;

use crate::error::malformed;
use crate::grpc::{Rpc, call_failure, refusal};
use crate::outgoing::{self, Answer, Outgoing, Target};
use crate::pool::Connection;
use crate::proto::AppendRowsResponse;
use crate::transport::Transport;
use crate::{Error, ErrorKind, reason};

const APPEND: Rpc =
    Rpc { path: "/google.cloud.bigquery.storage.v1.BigQueryWrite/AppendRows", routed_by: "write_stream" };

/// A request that has left: its stream, its offset, and who waits for its answer.
type Expected = (Arc<Target>, Option<u64>, UnboundedSender<Answer>);

/// Dropping it cancels the call.
pub(crate) struct Call {
    pub transport: Arc<Transport>,
    /// Google finds the call's region by it, whichever others follow.
    first_stream: String,
    /// It is for the default streams of any tables of that one's dataset.
    is_shared: bool,
    is_warm: Arc<AtomicBool>,
    requests: UnboundedSender<Outgoing>,
    /// Until the first request.
    queued: Mutex<Option<UnboundedReceiver<Outgoing>>>,
    /// Weak, because the pool counts each strong reference as a call.
    running: OnceLock<(AbortHandle, Weak<Connection>)>,
    end: watch::Sender<Option<Error>>,
    is_retired: AtomicBool,
}

impl Call {
    pub fn new(transport: &Arc<Transport>, first_stream: &str, is_shared: bool) -> Arc<Self> {
        let ((requests, queued), (running, end, is_retired, is_warm)) =
            (unbounded_channel(), Default::default());
        let queued = Mutex::new(Some(queued));
        let (transport, first_stream) = (transport.clone(), first_stream.into());
        Arc::new(Self {
            transport,
            first_stream,
            is_shared,
            is_warm,
            requests,
            queued,
            running,
            end,
            is_retired,
        })
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    pub fn is_warm(&self) -> bool {
        self.is_warm.load(Ordering::Relaxed)
    }

    /// Whether it may be given further streams.
    pub fn is_sound(&self) -> bool {
        !self.is_retired.load(Ordering::Relaxed) && self.end.borrow().is_none()
    }

    /// For when requests were abandoned on it: it may be dead, and its connection too.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
        self.running.get().and_then(|(_, connection)| connection.upgrade()).inspect(|found| found.retire());
    }

    /// If the call is over, the request is dropped, and [`Call::ended`] says why.
    pub fn send(&self, request: Outgoing) {
        let _ = self.requests.send(request);
        // Only now, because BigQuery may send no headers until it has a request.
        if let Some(queued) = self.queued.lock().unwrap_or_else(PoisonError::into_inner).take() {
            let (transport, stream, end) =
                (self.transport.clone(), self.first_stream.clone(), self.end.clone());
            let (is_shared, is_warm) = (self.is_shared, Arc::clone(&self.is_warm));
            let _runtime = self.transport.runtime.enter();
            let connection = transport.appends.lease();
            let weak = Arc::downgrade(&connection);
            let task = tokio::spawn(async move {
                let Err(error) =
                    converse(&transport, (&stream, is_shared), &connection, queued, &is_warm).await;
                end.send_replace(Some(error));
            });
            let _ = self.running.set((task.abort_handle(), weak));
        }
    }

    pub async fn ended(&self) -> Error {
        let found = self.end.subscribe().wait_for(Option::is_some).await.ok().and_then(|error| error.clone());
        found.unwrap_or_else(|| Error::new(ErrorKind::Transient, "the call's task has stopped"))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.running.get().inspect(|(task, _)| task.abort());
    }
}

struct Body(BoxStream<'static, Bytes>);

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_next_unpin(context).map(|bytes| bytes.map(|bytes| Ok(Frame::data(bytes))))
    }
}

/// The requests as bytes. The schema goes with the first, and with each that switches streams.
fn body(
    mut queued: UnboundedReceiver<Outgoing>,
    expected: UnboundedSender<Expected>,
    (is_shared, gzip): (bool, bool),
    stopped: oneshot::Receiver<()>,
) -> Body {
    let mut previous: Option<Arc<Target>> = None;
    let requests = stream::poll_fn(move |context| queued.poll_recv(context));
    let messages =
        requests.filter(|request| std::future::ready(!request.reply.is_closed())).then(move |request| {
            let switches = previous.replace(Arc::clone(&request.target)).as_ref() != Some(&request.target);
            let head = request.head(switches || is_shared, switches);
            // This goes first, to be there when the answer comes.
            let _ = expected.send((request.target, request.offset, request.reply));
            let rows = request.rows;
            async move {
                stream::iter(match gzip {
                    true => spawn_blocking(move || outgoing::compressed(&head, rows)).await.ok(),
                    false => Some(outgoing::plain(&head, rows)),
                })
                .flat_map(stream::iter)
            }
        });
    Body(messages.flatten().take_until(stopped).boxed())
}

async fn converse(
    transport: &Arc<Transport>,
    (first_stream, is_shared): (&str, bool),
    connection: &Connection,
    queued: UnboundedReceiver<Outgoing>,
    is_warm: &AtomicBool,
) -> Result<Infallible, Error> {
    let (headers, receipt) = transport.tokens.headers(transport.timeout).await?;
    let failed = |status| {
        let error = call_failure(&status);
        receipt.report(&error);
        error
    };
    // hyper sends the requests from another task, which must not outlive this one.
    let ((_running, stopped), (sent, mut expected)) = (oneshot::channel(), unbounded_channel());
    let gzip = transport.gzip;
    let mut body = Some(body(queued, sent, (is_shared, gzip), stopped));
    let with_our_body = move |mut request: http::Request<tonic::body::Body>| {
        if gzip {
            request.headers_mut().insert("grpc-encoding", HeaderValue::from_static("gzip"));
        }
        request.map(|empty| body.take().map_or(empty, tonic::body::Body::new))
    };
    let service = tower::util::MapRequest::new(connection.channel(), with_our_body);
    let (request, path) = (
        APPEND.request(first_stream, headers, stream::empty::<()>())?,
        PathAndQuery::from_static(APPEND.path),
    );
    let opened = crate::pool::grpc(service).await?.streaming(request, path, ProstCodec::default()).await;
    let mut responses = opened.map_err(failed)?.into_inner();
    while let Some(response) = responses.message().await.map_err(failed)? {
        is_warm.store(true, Ordering::Relaxed);
        let (target, offset, reply) =
            expected.try_recv().map_err(|_| malformed("no request was waiting for it"))?;
        let _ = reply.send(Ok(judge(response, &target, offset)?.inspect_err(|error| receipt.report(error))));
    }
    Err(Error::new(ErrorKind::Transient, "the server ended the call"))
}

fn judge(response: AppendRowsResponse, target: &Target, sent: Option<u64>) -> Answer {
    // The status that comes with row errors can quote values, so it is left out.
    if let Some(first) = response.row_errors.first() {
        let indexes = response.row_errors.iter().map(|row| usize::try_from(row.index));
        let mut indexes: Vec<_> = indexes.collect::<Result<_, _>>().map_err(malformed)?;
        indexes.sort_unstable();
        indexes.dedup();
        let reason = reason::without_values(&first.message, &target.descriptor);
        let message = format!("BigQuery refused {} of the request's rows: {reason}", indexes.len());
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
