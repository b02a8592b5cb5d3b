//! The decisions of bq_cdc's sidecar. Nothing here has a runtime, a clock or a socket.
//!
//! One [`scheduler`] for each database owns what its tables share, and says what Postgres has to
//! store. A table's life is four small state machines, which are given events and the time and
//! return actions: its [`delivery`], its [`scan`], its [`objects`] in BigQuery and its [`compaction`].
//! The sidecar carries the actions out.
//!
//! A module uses only those that are listed after it here.
#![forbid(unsafe_code)]

pub mod freshness;

pub mod compaction;

pub mod scan;

pub mod verify;

pub mod delivery;

pub mod objects;

pub mod scheduler;

pub mod googlesql;

pub mod state;

pub mod lanes;

pub mod encode;

pub mod layout;

pub mod failure;

pub mod time;

#[cfg(test)]
mod simulation;
