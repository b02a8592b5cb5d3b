//! A strict local stand-in for BigQuery: the Storage Write API over gRPC, and REST v2.
//!
//! It keeps everything in memory and listens on loopback only. It shares no code with the sidecar, so a
//! mistake in the sidecar's encoding cannot cancel out against the same mistake here.

#![forbid(unsafe_code)]

mod billing;
mod control;
mod definition;
mod emulator;
mod error;
mod evaluator;
mod grpc;
mod job;
mod names;
mod rest;
mod schema;
mod sql;
mod store;
mod value;
mod wire;
mod write;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::emulator::Emulator;
use crate::evaluator::Evaluators;

/// Keeping appended rows is mostly page faults, and this allocator asks for huge pages.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    /// Port on 127.0.0.1 for REST, the token endpoint and the control API; 0 takes any free one
    #[arg(long, default_value_t = 0)]
    rest_port: u16,
    /// Port on 127.0.0.1 for the Storage Write API; 0 takes any free one
    #[arg(long, default_value_t = 0)]
    grpc_port: u16,
    /// File that receives both URLs as JSON once the ports are open
    #[arg(long)]
    ready_file: PathBuf,
    /// Python interpreter that can import zetasql
    #[arg(long)]
    python: PathBuf,
    /// Directory that keeps zetasql's compiled code between runs
    #[arg(long)]
    cache_dir: PathBuf,
}

async fn run(arguments: Arguments) -> Result<(), Box<dyn std::error::Error>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let rest = TcpListener::bind((Ipv4Addr::LOCALHOST, arguments.rest_port)).await?;
    let grpc = TcpListener::bind((Ipv4Addr::LOCALHOST, arguments.grpc_port)).await?;
    let emulator = Arc::new(Emulator::new(Evaluators::start(arguments.python, arguments.cache_dir)?));

    let urls = serde_json::json!({
        "rest_url": format!("http://{}", rest.local_addr()?),
        "grpc_url": format!("http://{}", grpc.local_addr()?),
    });
    let draft = arguments.ready_file.with_added_extension("draft");
    std::fs::write(&draft, urls.to_string())?;
    std::fs::rename(&draft, &arguments.ready_file)?;
    eprintln!("listening: {urls}");

    tokio::select! {
        result = rest::serve(emulator.clone(), rest) => result?,
        result = grpc::serve(emulator, grpc) => result?,
        _ = terminate.recv() => {}
    }
    // Freeing millions of rows one by one takes seconds. The evaluators end when their pipes close.
    std::process::exit(0)
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Arguments::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bq-cdc-emulator: {error}");
            ExitCode::FAILURE
        }
    }
}
