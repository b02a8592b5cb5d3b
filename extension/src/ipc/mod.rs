//! The socket to the sidecar.

pub mod client;
pub mod link;
