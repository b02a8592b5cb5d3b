//! The rules of the Storage Write API, apart from its transport.

mod change;
mod convert;
mod decode;
mod descriptor;
mod stream;

use googleapis_tonic_google_cloud_bigquery_storage_v1::google::cloud::bigquery::storage::v1 as api;
use googleapis_tonic_google_rpc::google::rpc;
use prost::Message;
use tonic::{Code, Status};

pub use api::storage_error::StorageErrorCode;
pub use change::{Action, Change, Sequence};
pub use decode::{Batch, RowErrors, Undecoded, UsesCdc};
pub use descriptor::Binding;
pub use stream::{Stream, StreamName};

/// A refusal, which can travel in a response or end the call.
#[derive(Debug)]
pub struct Refusal {
    pub code: Code,
    pub detail: Option<StorageErrorCode>,
    pub message: String,
}

impl Refusal {
    pub fn new(code: Code, detail: StorageErrorCode, message: impl Into<String>) -> Self {
        Self { code, detail: Some(detail), message: message.into() }
    }

    pub fn plain(code: Code, message: impl Into<String>) -> Self {
        Self { code, detail: None, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::plain(Code::InvalidArgument, message)
    }

    pub fn storage_error(&self, entity: &str) -> Option<api::StorageError> {
        let code = self.detail?.into();
        Some(api::StorageError { code, entity: entity.to_owned(), error_message: self.message.clone() })
    }

    pub fn in_band(&self, entity: &str) -> rpc::Status {
        let detail = self.storage_error(entity).map(|error| prost_types::Any {
            type_url: "type.googleapis.com/google.cloud.bigquery.storage.v1.StorageError".to_owned(),
            value: error.encode_to_vec(),
        });
        let message = format!("{} Entity: {entity}", self.message);
        rpc::Status { code: self.code.into(), message, details: detail.into_iter().collect() }
    }

    pub fn status(&self, entity: &str) -> Status {
        let status = self.in_band(entity);
        Status::with_details(self.code, &status.message, status.encode_to_vec().into())
    }
}
