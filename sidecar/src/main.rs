//! `bq-cdc-sidecar`: writes what the bq_cdc extension reads to BigQuery.
//!
//! It keeps nothing on disk and has no database login. Each database's recorder opens a
//! [`session`] with the stored state; the [`router`] hands the decoder's rows to a task per
//! [`table`], which [`encode`]s them and appends them through a [`lane`]. All that must outlive the
//! process goes back to Postgres through the [`journal`].
#![forbid(unsafe_code)]

mod check;
mod compact;
mod encode;
mod failure;
mod journal;
mod lane;
mod layout;
mod ledger;
mod link;
mod options;
mod pace;
mod router;
mod server;
mod session;
mod table;
mod verify;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;

/// Frames and requests are large and short-lived, which the system allocator maps afresh each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> ExitCode {
    let options = options::Options::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn,bq_cdc=info"));
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(std::io::stderr);
    logs.with_ansi(std::io::stderr().is_terminal()).init();
    match server::run(options).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => {
            tracing::error!("{}. {}", problem.message, problem.hint);
            ExitCode::FAILURE
        }
    }
}
