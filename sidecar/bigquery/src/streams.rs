//! The unary calls on write streams, and the routing and failures common to all gRPC calls.

use std::error::Error as _;

use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue};
use prost::Message;
use tonic::metadata::MetadataMap;
use tonic::{Code, Extensions, Request, Status};
use tonic_prost::ProstCodec;

use crate::error::{causes, malformed};
use crate::proto::{CreateWriteStreamRequest, FinalizeWriteStreamRequest, FinalizeWriteStreamResponse};
use crate::proto::{RpcStatus, StorageError, WriteStream};
use crate::rest::escape;
use crate::{Client, Error, ErrorKind, TableRef, pool};

/// A method of the service, and the request field by which Google routes it to the table's region.
pub(crate) struct Rpc {
    pub path: &'static str,
    pub routed_by: &'static str,
}

const CREATE: Rpc =
    Rpc { path: "/google.cloud.bigquery.storage.v1.BigQueryWrite/CreateWriteStream", routed_by: "parent" };
const FINALIZE: Rpc =
    Rpc { path: "/google.cloud.bigquery.storage.v1.BigQueryWrite/FinalizeWriteStream", routed_by: "name" };

impl Rpc {
    pub fn request<T>(&self, resource: &str, mut headers: HeaderMap, body: T) -> Result<Request<T>, Error> {
        let route = HeaderValue::try_from(format!("{}={}", self.routed_by, escape(resource)))
            .map_err(|error| Error::new(ErrorKind::Invalid, causes(&error)))?;
        headers.insert("x-goog-request-params", route);
        Ok(Request::from_parts(MetadataMap::from_headers(headers), Extensions::new(), body))
    }
}

impl Client {
    /// Creates a committed stream and returns its name. A repeated call creates another.
    pub async fn create_stream(&self, table: &TableRef) -> Result<String, Error> {
        let parent = table.resource_name();
        let write_stream = Some(WriteStream { name: String::new(), stream_type: WriteStream::COMMITTED });
        self.unary(&CREATE, &parent, CreateWriteStreamRequest { parent: parent.clone(), write_stream })
            .await
            .and_then(
                |WriteStream { name, .. }| {
                    if name.is_empty() { Err(malformed("it names no stream")) } else { Ok(name) }
                },
            )
            .map_err(|error| error.during(format_args!("CreateWriteStream {table}")))
    }

    /// Closes a stream to all further appends and returns the number of rows in it.
    pub async fn finalize_stream(&self, stream: &str) -> Result<u64, Error> {
        self.unary(&FINALIZE, stream, FinalizeWriteStreamRequest { name: stream.to_owned() })
            .await
            .and_then(|FinalizeWriteStreamResponse { row_count }| {
                u64::try_from(row_count).map_err(|_| malformed("the row count is negative"))
            })
            .map_err(|error| error.during(format_args!("FinalizeWriteStream {stream}")))
    }

    pub(crate) async fn unary<Q, A>(&self, rpc: &Rpc, resource: &str, body: Q) -> Result<A, Error>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let connection = self.shared.unary.lease();
        let call = async |headers| {
            let request = rpc.request(resource, headers, body)?;
            let path = PathAndQuery::from_static(rpc.path);
            let answer =
                pool::grpc(connection.channel()).await?.unary(request, path, ProstCodec::default()).await;
            answer.map(tonic::Response::into_inner).map_err(|status| call_failure(&status))
        };
        self.authorized(call).await.inspect_err(|error| {
            if error.kind == ErrorKind::Transient {
                connection.retire();
            }
        })
    }
}

/// Classifies the status that ended a call.
pub(crate) fn call_failure(status: &Status) -> Error {
    // Only a status made up on this side has a source, and its code is tonic's guess.
    if let Some(source) = status.source() {
        return Error::new(ErrorKind::Transient, causes(source));
    }
    let details = RpcStatus::decode(status.details()).unwrap_or_default().details;
    refusal(&RpcStatus { code: status.code().into(), message: status.message().to_owned(), details })
}

/// Classifies a status from the server, by its `StorageError` if it has one that we know.
pub(crate) fn refusal(status: &RpcStatus) -> Error {
    let code = Code::from(status.code);
    let kind = status
        .details
        .iter()
        .filter(|detail| detail.type_url.rsplit('/').next() == Some(StorageError::TYPE_NAME))
        .find_map(|detail| kind_of_detail(&StorageError::decode(detail.value.as_slice()).ok()?))
        .unwrap_or_else(|| kind_of_code(code, &status.message));
    Error::new(kind, format!("{code:?}: {}", status.message))
}

fn kind_of_detail(detail: &StorageError) -> Option<ErrorKind> {
    Some(match detail.code {
        StorageError::TABLE_NOT_FOUND | StorageError::STREAM_NOT_FOUND => ErrorKind::NotFound,
        StorageError::STREAM_FINALIZED => ErrorKind::StreamFinalized,
        StorageError::SCHEMA_MISMATCH_EXTRA_FIELDS => ErrorKind::SchemaMismatch,
        StorageError::OFFSET_ALREADY_EXISTS => ErrorKind::OffsetTaken,
        StorageError::OFFSET_OUT_OF_RANGE => ErrorKind::OffsetAhead,
        StorageError::KMS_SERVICE_ERROR => ErrorKind::Transient,
        StorageError::KMS_PERMISSION_DENIED => ErrorKind::Denied,
        _ => return None,
    })
}

fn kind_of_code(code: Code, message: &str) -> ErrorKind {
    match code {
        Code::Aborted | Code::Cancelled | Code::DeadlineExceeded => ErrorKind::Transient,
        Code::Internal | Code::Unavailable | Code::Unknown | Code::DataLoss | Code::Ok => {
            ErrorKind::Transient
        }
        Code::ResourceExhausted => ErrorKind::Quota,
        Code::Unauthenticated => ErrorKind::Credentials,
        Code::PermissionDenied => ErrorKind::Denied,
        Code::NotFound => ErrorKind::NotFound,
        // Streams are named by the server, so only an offset can already exist.
        Code::AlreadyExists => ErrorKind::OffsetTaken,
        Code::OutOfRange => ErrorKind::OffsetAhead,
        // This one is known to come without its detail at times, and it passes by itself.
        Code::InvalidArgument if message.contains("more fields than BigQuery schema") => {
            ErrorKind::SchemaMismatch
        }
        Code::InvalidArgument | Code::FailedPrecondition | Code::Unimplemented => ErrorKind::Invalid,
    }
}
