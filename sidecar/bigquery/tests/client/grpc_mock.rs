//! A Storage Write server that hands each call to the test. It speaks Google's generated types.

use futures_util::{Stream, stream};
pub use googleapis_tonic_google_cloud_bigquery_storage_v1::google::cloud::bigquery::storage::v1 as google;
use http::HeaderMap;
use hyper::body::Incoming;
use prost::Message;
use tokio::sync::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_rustls::TlsAcceptor;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::{Code, Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::http_mock::Listener;
use crate::rig::soon;

pub struct Call<Q, A> {
    headers: HeaderMap,
    pub first: Q,
    pub later: Streaming<Q>,
    answers: UnboundedSender<Result<A, Status>>,
}

impl<Q, A> Call<Q, A> {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn answer(&self, answer: A) {
        self.answers.send(Ok(answer)).unwrap();
    }

    pub fn fail(self, status: Status) {
        self.answers.send(Err(status)).unwrap();
    }
}

pub struct Calls<Q, A>(Mutex<UnboundedReceiver<Call<Q, A>>>);

impl<Q, A> Calls<Q, A> {
    pub async fn accept(&self) -> Call<Q, A> {
        soon(self.0.lock().await.recv()).await.unwrap()
    }

    pub fn is_empty(&self) -> bool {
        self.0.try_lock().unwrap().is_empty()
    }
}

pub struct GrpcMock {
    pub listener: Listener,
    pub creates: Calls<google::CreateWriteStreamRequest, google::WriteStream>,
    pub finalizes: Calls<google::FinalizeWriteStreamRequest, google::FinalizeWriteStreamResponse>,
    pub appends: Calls<google::AppendRowsRequest, google::AppendRowsResponse>,
}

impl GrpcMock {
    pub async fn start(tls: Option<TlsAcceptor>) -> Self {
        let (create, creates) = unbounded_channel();
        let (finalize, finalizes) = unbounded_channel();
        let (append, appends) = unbounded_channel();
        let listener = Listener::start(tls, move |request| {
            let (create, finalize, append) = (create.clone(), finalize.clone(), append.clone());
            async move {
                match request.uri().path().strip_prefix("/google.cloud.bigquery.storage.v1.BigQueryWrite/") {
                    Some("CreateWriteStream") => serve(create, request).await,
                    Some("FinalizeWriteStream") => serve(finalize, request).await,
                    Some("AppendRows") => serve(append, request).await,
                    _ => Status::unimplemented("no such method").into_http(),
                }
            }
        })
        .await;
        Self {
            listener,
            creates: Calls(creates.into()),
            finalizes: Calls(finalizes.into()),
            appends: Calls(appends.into()),
        }
    }
}

/// On the wire a unary call is a stream of one. No headers go out before the first request is in.
async fn serve<Q, A>(
    calls: UnboundedSender<Call<Q, A>>,
    request: http::Request<Incoming>,
) -> http::Response<Body>
where
    Q: Message + Default + 'static,
    A: Message + 'static,
{
    let service = tower::service_fn(move |request| hand_over(calls.clone(), request));
    let mut grpc = Grpc::new(ProstCodec::<A, Q>::default()).max_decoding_message_size(20_000_000);
    grpc.streaming(service, request).await
}

async fn hand_over<Q, A>(
    calls: UnboundedSender<Call<Q, A>>,
    request: Request<Streaming<Q>>,
) -> Result<Response<impl Stream<Item = Result<A, Status>>>, Status> {
    let (metadata, _, mut later) = request.into_parts();
    let first = later.message().await?.ok_or_else(|| Status::invalid_argument("no request"))?;
    let (answers, mut queued) = unbounded_channel();
    let _ = calls.send(Call { headers: metadata.into_headers(), first, later, answers });
    Ok(Response::new(stream::poll_fn(move |context| queued.poll_recv(context))))
}

/// An answer that refuses its request.
pub fn in_band(
    code: Code,
    detail: Option<google::storage_error::StorageErrorCode>,
    message: &str,
) -> google::AppendRowsResponse {
    let mut error = google::append_rows_response::Response::Error(Default::default());
    if let google::append_rows_response::Response::Error(status) = &mut error {
        status.code = code.into();
        status.message = message.to_owned();
        status.details.extend(detail.map(|detail| prost_types::Any {
            type_url: "type.googleapis.com/google.cloud.bigquery.storage.v1.StorageError".to_owned(),
            value: google::StorageError { code: detail.into(), ..Default::default() }.encode_to_vec(),
        }));
    }
    google::AppendRowsResponse { response: Some(error), ..Default::default() }
}

/// The same refusal as the status of a whole call.
pub fn as_status(refusal: google::AppendRowsResponse) -> Status {
    let Some(google::append_rows_response::Response::Error(status)) = refusal.response else {
        panic!("not a refusal");
    };
    Status::with_details(status.code.into(), &status.message, status.encode_to_vec().into())
}

pub fn ack(offset: Option<i64>) -> google::AppendRowsResponse {
    let result = google::append_rows_response::AppendResult { offset };
    let response = Some(google::append_rows_response::Response::AppendResult(result));
    google::AppendRowsResponse { response, ..Default::default() }
}
