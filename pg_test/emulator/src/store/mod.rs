//! Datasets, tables and their rows.

mod access;
mod catalog;
mod defaults;
mod rates;
mod routine;
mod rows;
mod table;

pub use access::RowPolicy;
pub use catalog::{Catalog, Edit};
pub use routine::Routine;
pub use table::Table;
