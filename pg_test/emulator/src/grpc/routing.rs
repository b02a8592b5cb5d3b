//! The header by which Google routes a call to its region.

use tonic::Status;
use tonic::metadata::MetadataMap;

pub fn routing(metadata: &MetadataMap, key: &str) -> Option<String> {
    let pairs = metadata.get_all("x-goog-request-params").into_iter();
    let mut pairs = pairs.flat_map(|header| form_urlencoded::parse(header.as_bytes()));
    pairs.find(|(name, _)| name == key).map(|(_, value)| value.into_owned())
}

pub fn unrouted(key: &str, entity: &str) -> Status {
    Status::invalid_argument(format!(
        "Cannot route the request: x-goog-request-params must hold {key}={entity}"
    ))
}
