//! Carries out what the core's machines ask of BigQuery.

mod context;
mod dataset;
mod ledger;
mod listing;
pub mod objects;
mod reads;
pub mod review;
mod target;
mod transport;
pub mod views;
pub mod watermark;
pub mod writer;

pub use self::context::Sink;
pub use self::dataset::{Dataset, Datasets};
pub use self::ledger::Ledger;
pub use self::target::Target;
pub use self::transport::Appends;
