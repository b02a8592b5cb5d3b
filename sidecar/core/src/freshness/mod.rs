//! `_bq_cdc_sync`: for each table of a dataset, the time up to which every commit can be queried.
//!
//! The recorder tells of *moments*: a time, and a position that all commits up to then are before. A table that is
//! whole, and has acknowledged that position, has reached that time. At each tick every table is [read](Reading), and the
//! dataset's [`Roster`] says which rows to write. The view is over a small table that takes upserts.

mod reading;
mod roster;
pub mod store;

pub use self::reading::Reading;
pub use self::roster::Roster;
