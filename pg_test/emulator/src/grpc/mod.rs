//! The `BigQueryWrite` service.

mod append;
mod connection;
mod unary;

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use googleapis_tonic_google_cloud_bigquery_storage_v1::google::cloud::bigquery::storage::v1 as api;
use tokio::net::TcpListener;
use tonic::codec::CompressionEncoding;
use tonic::metadata::MetadataMap;
use tonic::server::Grpc;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Status};
use tonic_prost::ProstCodec;

use crate::Emulator;
use crate::control::{Failure, Micros, millis};
use crate::names::TableId;
use crate::schema::{Field, Mode, Type};
use crate::store::Table;
use crate::write::{Refusal, StorageErrorCode, Stream};

const MAX_REQUEST_BYTES: usize = 20 << 20;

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

fn routing(metadata: &MetadataMap, key: &str) -> Option<String> {
    let pairs = metadata.get_all("x-goog-request-params").into_iter();
    let mut pairs = pairs.flat_map(|header| form_urlencoded::parse(header.as_bytes()));
    pairs.find(|(name, _)| name == key).map(|(_, value)| value.into_owned())
}

fn unrouted(key: &str, entity: &str) -> Status {
    Status::invalid_argument(format!(
        "Cannot route the request: x-goog-request-params must hold {key}={entity}"
    ))
}

fn denied() -> Refusal {
    Refusal::plain(
        Code::PermissionDenied,
        "Permission 'TABLES_UPDATE_DATA' denied on resource (or it may not exist).",
    )
}

fn may_write(emulator: &Emulator, id: &TableId) -> Result<(), Refusal> {
    emulator.permissions.check("bigquery.tables.updateData", &id.dotted()).map_err(|_| denied())
}

fn recreated() -> Refusal {
    Refusal::plain(Code::NotFound, "The table is re-created.")
}

/// Whether the write path has yet to notice that this table has replaced another.
fn is_replacing(emulator: &Emulator, table: &Table) -> bool {
    table.recreated
        && emulator.clock.now() < table.created + millis(emulator.settings().lost_rows_after_recreate_ms)
}

fn writable_table(emulator: &Emulator, id: &TableId) -> Result<Arc<Table>, Refusal> {
    let table = emulator.catalog.lock().table(id).map_err(|_| denied())?;
    may_write(emulator, id)?;
    if is_replacing(emulator, &table) {
        Err(recreated())
    } else if emulator.clock.now() < table.created + millis(emulator.settings().denied_after_create_ms) {
        Err(denied())
    } else if table.definition().view.is_some() {
        Err(Refusal::invalid("Cannot write to a view."))
    } else {
        Ok(table)
    }
}

fn live_stream<'a>(
    streams: &'a mut HashMap<String, Stream>,
    id: &str,
    now: Micros,
) -> Result<&'a mut Stream, Refusal> {
    let stream = streams.get_mut(id).filter(|stream| !stream.is_expired(now));
    stream
        .ok_or_else(|| Refusal::new(Code::NotFound, StorageErrorCode::StreamNotFound, "Stream is not found."))
}

fn table_schema(fields: &[Field]) -> api::TableSchema {
    use api::table_field_schema::{FieldElementType, Mode as ApiMode, Type as ApiType};
    let kind = |kind| {
        i32::from(match kind {
            Type::Boolean => ApiType::Bool,
            Type::Integer => ApiType::Int64,
            Type::Float => ApiType::Double,
            Type::String => ApiType::String,
            Type::Bytes => ApiType::Bytes,
            Type::Numeric => ApiType::Numeric,
            Type::BigNumeric => ApiType::Bignumeric,
            Type::Date => ApiType::Date,
            Type::Time => ApiType::Time,
            Type::DateTime => ApiType::Datetime,
            Type::Timestamp => ApiType::Timestamp,
            Type::Json => ApiType::Json,
            Type::Interval => ApiType::Interval,
            Type::Range => ApiType::Range,
            Type::Geography => ApiType::Geography,
            Type::Record => ApiType::Struct,
        })
    };
    let field = |field: &Field| api::TableFieldSchema {
        name: field.name.clone(),
        r#type: kind(field.kind),
        mode: i32::from(match field.mode {
            None | Some(Mode::Nullable) => ApiMode::Nullable,
            Some(Mode::Required) => ApiMode::Required,
            Some(Mode::Repeated) => ApiMode::Repeated,
        }),
        fields: table_schema(&field.fields).fields,
        description: field.description.clone().unwrap_or_default(),
        max_length: field.max_length.unwrap_or(0),
        precision: field.precision.unwrap_or(0),
        scale: field.scale.unwrap_or(0),
        range_element_type: field.range_element.map(|element| FieldElementType { r#type: kind(element) }),
        ..Default::default()
    };
    api::TableSchema { fields: fields.iter().map(field).collect() }
}
