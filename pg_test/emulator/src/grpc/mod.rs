//! The `BigQueryWrite` service.

mod access;
mod append;
mod connection;
mod routing;
mod schema;
mod unary;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use googleapis_tonic_google_cloud_bigquery_storage_v1::google::cloud::bigquery::storage::v1 as api;
use tokio::net::TcpListener;
use tonic::Status;
use tonic::codec::CompressionEncoding;
use tonic::server::Grpc;
use tonic::transport::server::TcpIncoming;
use tonic_prost::ProstCodec;

use self::connection::MAX_REQUEST_BYTES;
use self::routing::{routing, unrouted};
use crate::control::Failure;
use crate::emulator::Emulator;

pub async fn serve(emulator: Arc<Emulator>, listener: TcpListener) -> Result<(), tonic::transport::Error> {
    tonic::transport::Server::builder()
        .initial_stream_window_size(32 << 20)
        .initial_connection_window_size(256 << 20)
        .max_frame_size(1 << 20)
        .serve_with_incoming(
            axum::Router::new().fallback(route).with_state::<()>(emulator),
            TcpIncoming::from(listener).with_nodelay(Some(true)),
        )
        .await
}

async fn route(State(emulator): State<Arc<Emulator>>, request: Request) -> Response {
    if let Err(message) = emulator.authenticate(request.headers()) {
        return Status::unauthenticated(message).into_http();
    }
    match request.uri().path().strip_prefix("/google.cloud.bigquery.storage.v1.BigQueryWrite/") {
        Some("AppendRows") => {
            let service = tower::service_fn(move |request| connection::open(emulator.clone(), request));
            server().streaming(service, request).await.into_response()
        }
        Some("CreateWriteStream") => call::<api::CreateWriteStreamRequest>(emulator, request).await,
        Some("GetWriteStream") => call::<api::GetWriteStreamRequest>(emulator, request).await,
        Some("FinalizeWriteStream") => call::<api::FinalizeWriteStreamRequest>(emulator, request).await,
        Some("BatchCommitWriteStreams") => {
            call::<api::BatchCommitWriteStreamsRequest>(emulator, request).await
        }
        Some("FlushRows") => call::<api::FlushRowsRequest>(emulator, request).await,
        _ => Status::unimplemented("The emulator serves only BigQueryWrite").into_http(),
    }
}

fn server<Answer, Question>() -> Grpc<ProstCodec<Answer, Question>>
where
    Answer: prost::Message + 'static,
    Question: prost::Message + Default + 'static,
{
    Grpc::new(ProstCodec::default())
        .accept_compressed(CompressionEncoding::Gzip)
        .max_decoding_message_size(MAX_REQUEST_BYTES)
}

async fn call<C: unary::Call>(emulator: Arc<Emulator>, request: Request) -> Response {
    let service = tower::service_fn(move |request: tonic::Request<C>| {
        let emulator = emulator.clone();
        // In its own task, a hung call goes on after its client has given up.
        let task = tokio::spawn(async move {
            emulator.stats.lock().count(C::NAME);
            let call = request.get_ref();
            let (key, entity) = call.routing();
            if routing(request.metadata(), key).as_deref() != Some(entity) {
                return Err(unrouted(key, entity));
            }
            let subject = entity.split('/').skip(1).step_by(2).take(3).collect::<Vec<_>>().join(".");
            let work =
                async { tokio::task::block_in_place(|| call.run(&emulator)).map_err(|no| no.status(entity)) };
            emulator.faults.around(C::NAME, &subject, Failure::status, work).await.map(tonic::Response::new)
        });
        async { task.await.map_err(|error| Status::internal(error.to_string()))? }
    });
    server().unary(service, request).await.into_response()
}
