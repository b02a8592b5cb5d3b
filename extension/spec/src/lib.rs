//! A table's options: what they are, which are valid, and what a change of them takes. No I/O.
//!
//! Users see a [`Spec`], which names columns. What is stored is a [`Bound`]: the same options by column
//! ids of our own, beside a [`Binding`] of those ids to one table's columns. Every call turns the stored
//! options into a `Spec`, changes that, checks it and binds it again.

pub mod binding;
pub mod bound;
pub mod change;
pub mod check;
pub mod document;
mod error;
pub mod expression;
pub mod format_1;
pub mod hiding;
pub mod inherit;
mod keywords;
pub mod names;
pub mod options;
pub mod pattern;
pub mod placement;
pub mod polling;
pub mod rule;
pub mod takers;
#[cfg(test)]
mod testing;
pub mod value;

pub use binding::Binding;
pub use bound::Bound;
pub use error::Error;
pub use keywords::{
    Capture, ColumnType, Deletes, Granularity, NativeType, OldRows, Treatment, Type, Types, WriteMode,
};
pub use options::Spec;
