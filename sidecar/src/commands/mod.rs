//! What users ask of the sidecar, beside replication itself.

pub mod check;
pub mod compact;
pub mod demand;
pub mod errand;
pub mod verify;
