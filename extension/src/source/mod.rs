//! A source table: whether and how it can be replicated, who may read it, and its rows.

pub mod children;
pub mod describe;
pub mod filter;
pub mod filter_names;
pub mod fingerprints;
pub mod guard;
pub mod identity;
pub mod keys;
pub mod query;
pub mod refusal;
pub mod rewrite;
pub mod rights;
mod routines;
pub mod scan;
pub mod selection;
