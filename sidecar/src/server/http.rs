//! Serves `/metrics` and `/healthz`.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::Listener;
use bq_cdc_protocol::message::Problem;
use tokio::io::{DuplexStream, copy_bidirectional, duplex};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::scrape;
use super::session::Sessions;
use crate::support::options::Address;

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 9487));
const BIND_AGAIN_AFTER: Duration = Duration::from_secs(2);
const MAX_CONNECTIONS: usize = 32;
const CONNECTION_LIMIT: Duration = Duration::from_secs(10);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Fails only for an address that the user gave. Nobody asked for the default, so it stops nothing.
pub async fn start(address: Option<Address>, sessions: &Arc<Sessions>) -> Result<(), Problem> {
    let sessions = Arc::clone(sessions);
    match address {
        Some(Address::Off) => {}
        Some(Address::At(address)) => {
            let listener = TcpListener::bind(address).await.map_err(|error| {
                let hint = "Give --metrics-address a free port on an address of this machine, or \"off\".";
                Problem::new(format!("cannot serve metrics on {address}: {error}"), hint)
            })?;
            tokio::spawn(serve(listener, sessions));
        }
        None => drop(tokio::spawn(async { serve(bind_when_free(DEFAULT_ADDRESS).await, sessions).await })),
    }
    Ok(())
}

/// The port may be held by the sidecar before this one, which is still draining.
async fn bind_when_free(address: SocketAddr) -> TcpListener {
    let mut warned = false;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut warned, true) => warn!(
                "cannot serve metrics on {address}: {error}. Replication goes on, and metrics follow when \
                 the port is free. To use another, pass --metrics-address."
            ),
            Err(_) => {}
        }
        sleep(BIND_AGAIN_AFTER).await;
    }
}

async fn serve(listener: TcpListener, sessions: Arc<Sessions>) {
    if let Ok(address) = listener.local_addr() {
        info!("serving metrics on http://{address}/metrics");
    }
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
        .layer(map_response(last_on_its_connection))
        .with_state(sessions);
    let listener = Rationed { listener, free: Arc::new(Semaphore::new(MAX_CONNECTIONS)) };
    if let Err(error) = axum::serve(listener, routes).await {
        warn!("stopped serving metrics: {error}");
    }
}

async fn metrics(State(sessions): State<Arc<Sessions>>) -> Response {
    // With a thousand tables this is work enough to delay their tasks.
    match tokio::task::spawn_blocking(move || scrape::render(&sessions)).await {
        Ok(Ok(text)) => ([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response(),
        _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

/// A restart mends neither Postgres nor BigQuery, so their faults are left to the metrics.
async fn health(State(sessions): State<Arc<Sessions>>) -> (StatusCode, &'static str) {
    match sessions.services.draining.is_cancelled() {
        false => (StatusCode::OK, "ok\n"),
        true => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
    }
}

async fn last_on_its_connection(mut response: Response) -> Response {
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

/// Limits how many connections are open and for how long, so that clients which stay connected
/// cannot use up the file descriptors that replication needs.
struct Rationed {
    listener: TcpListener,
    free: Arc<Semaphore>,
}

impl Listener for Rationed {
    type Io = DuplexStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (DuplexStream, SocketAddr) {
        let place = Arc::clone(&self.free).acquire_owned().await;
        let (mut client, address) = Listener::accept(&mut self.listener).await;
        let (mut near, far) = duplex(64 << 10);
        tokio::spawn(async move {
            let _ = timeout(CONNECTION_LIMIT, copy_bidirectional(&mut client, &mut near)).await;
            drop(place);
        });
        (far, address)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}
