//! From Postgres's cells to the rows of an append request.

mod array;
mod batch;
mod convert;
mod hex;
mod json;
mod key;
mod literal;
mod native;
mod numeric;
mod own;
mod plan;
mod removal;
mod request;
mod row;
mod shortcut;
mod time;
mod value;
pub(crate) mod wire;

pub use self::batch::{Batch, Change, Stamp};
pub use self::convert::{convert, untranslatable};
pub use self::key::{changes_key, keys_of, leaf_of};
pub use self::literal::{constant, literal};
pub use self::own::Anchor;
pub use self::plan::Plan;
pub use self::removal::{removal_columns, returned_sql};
pub use self::request::{Request, Tally};
pub use self::value::Value;
