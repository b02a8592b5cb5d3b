//! The unary calls on write streams.

use crate::error::malformed;
use crate::grpc::Rpc;
use crate::proto::{
    CreateWriteStreamRequest, FinalizeWriteStreamRequest, FinalizeWriteStreamResponse, WriteStream,
};
use crate::{Client, Error, TableRef};

const CREATE: Rpc =
    Rpc { path: "/google.cloud.bigquery.storage.v1.BigQueryWrite/CreateWriteStream", routed_by: "parent" };
const FINALIZE: Rpc =
    Rpc { path: "/google.cloud.bigquery.storage.v1.BigQueryWrite/FinalizeWriteStream", routed_by: "name" };

impl Client {
    /// Creates a committed stream and returns its name. A repeated call creates another.
    pub async fn create_stream(&self, table: &TableRef) -> Result<String, Error> {
        let parent = table.resource_name();
        let write_stream = Some(WriteStream { name: String::new(), stream_type: WriteStream::COMMITTED });
        self.transport
            .unary(&CREATE, &parent, CreateWriteStreamRequest { parent: parent.clone(), write_stream })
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
        self.transport
            .unary(&FINALIZE, stream, FinalizeWriteStreamRequest { name: stream.to_owned() })
            .await
            .and_then(|FinalizeWriteStreamResponse { row_count }| {
                u64::try_from(row_count).map_err(|_| malformed("the row count is negative"))
            })
            .map_err(|error| error.during(format_args!("FinalizeWriteStream {stream}")))
    }
}
