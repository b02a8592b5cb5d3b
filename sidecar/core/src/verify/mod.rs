//! How a table in BigQuery is compared with its source.

pub mod canonical;
pub mod digest;
pub mod remedy;
pub mod replica;
pub mod sketch;
pub mod tap;
pub mod window;
