//! The bq_cdc extension: background workers that read a database and hand its rows to the sidecar.
//!
//! A [`launcher`] per cluster starts a [`recorder`] per database, which starts the [`decoder`] and
//! the [`copier`]s. They decide as little as they can: generations, offsets and retries are the
//! sidecar's business. Only [`pg`] touches Postgres's memory; everything else is safe Rust.

mod caller;
mod check;
mod choices;
mod compact;
mod copier;
mod decoder;
mod describe;
mod failover;
mod functions;
mod launcher;
mod link;
mod live;
#[allow(unsafe_code)]
mod pg;
mod plan;
mod poll;
mod recorder;
mod select;
mod settings;
mod store;
mod verify;
mod wait;
