//! The routing and the failures that are common to all gRPC calls.

use std::error::Error as _;

use http::{HeaderMap, HeaderValue};
use prost::Message;
use tonic::metadata::MetadataMap;
use tonic::{Code, Extensions, Request, Status};

use crate::error::causes;
use crate::proto::{RpcStatus, StorageError};
use crate::rest::escape;
use crate::{Error, ErrorKind};

/// A method of the service, and the request field by which Google routes it to the table's region.
pub(crate) struct Rpc {
    pub path: &'static str,
    pub routed_by: &'static str,
}

impl Rpc {
    pub fn request<T>(&self, resource: &str, mut headers: HeaderMap, body: T) -> Result<Request<T>, Error> {
        let route = HeaderValue::try_from(format!("{}={}", self.routed_by, escape(resource)))
            .map_err(|error| Error::new(ErrorKind::Invalid, causes(&error)))?;
        headers.insert("x-goog-request-params", route);
        Ok(Request::from_parts(MetadataMap::from_headers(headers), Extensions::new(), body))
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
