//! The queries that read our tables in BigQuery as their sources.

pub mod archives;
mod cast;
pub(crate) mod comment;
pub(crate) mod gate;
pub mod history;
pub mod mirror;
mod native;
pub mod predicate;
