//! Datasets, tables and their rows.

mod catalog;
mod rates;
mod routine;
mod rows;
mod table;

pub use catalog::{Catalog, Edit};
pub use routine::Routine;
pub use table::Table;
