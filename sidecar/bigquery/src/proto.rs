//! The fields that we use of `google.cloud.bigquery.storage.v1` and the messages it refers to.
//!
//! Generated types would cost an allocation for each row.
//! A nested message and `bytes` are the same on the wire, so encoded parts pass through as `bytes`.
//! The tests read these messages with types generated from Google's definitions.

use bytes::Bytes;
use prost::Message;

#[derive(Message)]
pub struct CreateWriteStreamRequest {
    #[prost(string, tag = "1")]
    pub parent: String,
    #[prost(message, optional, tag = "2")]
    pub write_stream: Option<WriteStream>,
}

#[derive(Message)]
pub struct WriteStream {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(int32, tag = "2")]
    pub stream_type: i32,
}

impl WriteStream {
    pub const COMMITTED: i32 = 1;
}

#[derive(Message)]
pub struct FinalizeWriteStreamRequest {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Message)]
pub struct FinalizeWriteStreamResponse {
    #[prost(int64, tag = "1")]
    pub row_count: i64,
}

#[derive(Message)]
pub struct AppendRowsRequest {
    #[prost(string, tag = "1")]
    pub write_stream: String,
    #[prost(message, optional, tag = "2")]
    pub offset: Option<Offset>,
}

impl AppendRowsRequest {
    /// The field of its [`ProtoData`], which is written by hand.
    pub const PROTO_ROWS: u32 = 4;
}

/// An `Int64Value`, which is the same on the wire for any offset that a stream can reach.
#[derive(Message)]
pub struct Offset {
    #[prost(uint64, tag = "1")]
    pub value: u64,
}

#[derive(Message)]
pub struct ProtoData {
    #[prost(message, optional, tag = "1")]
    pub writer_schema: Option<ProtoSchema>,
}

impl ProtoData {
    /// The field of its `ProtoRows`, which is written by hand.
    pub const ROWS: u32 = 2;
}

#[derive(Message)]
pub struct ProtoSchema {
    /// An encoded `DescriptorProto`.
    #[prost(bytes = "bytes", tag = "1")]
    pub proto_descriptor: Bytes,
}

#[derive(Message)]
pub struct AppendRowsResponse {
    #[prost(message, optional, tag = "1")]
    pub append_result: Option<AppendResult>,
    #[prost(message, optional, tag = "2")]
    pub error: Option<RpcStatus>,
    #[prost(message, repeated, tag = "4")]
    pub row_errors: Vec<RowError>,
}

#[derive(Message)]
pub struct AppendResult {
    #[prost(message, optional, tag = "1")]
    pub offset: Option<Offset>,
}

#[derive(Message)]
pub struct RowError {
    #[prost(int64, tag = "1")]
    pub index: i64,
    /// It can quote the row.
    #[prost(string, tag = "3")]
    pub message: String,
}

#[derive(Message)]
pub struct RpcStatus {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
    #[prost(message, repeated, tag = "3")]
    pub details: Vec<prost_types::Any>,
}

#[derive(Message)]
pub struct StorageError {
    #[prost(int32, tag = "1")]
    pub code: i32,
}

impl StorageError {
    pub const TYPE_NAME: &str = "google.cloud.bigquery.storage.v1.StorageError";

    pub const TABLE_NOT_FOUND: i32 = 1;
    pub const STREAM_NOT_FOUND: i32 = 3;
    pub const STREAM_FINALIZED: i32 = 6;
    pub const SCHEMA_MISMATCH_EXTRA_FIELDS: i32 = 7;
    pub const OFFSET_ALREADY_EXISTS: i32 = 8;
    pub const OFFSET_OUT_OF_RANGE: i32 = 9;
    pub const KMS_SERVICE_ERROR: i32 = 13;
    pub const KMS_PERMISSION_DENIED: i32 = 14;
}
