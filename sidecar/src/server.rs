//! Listens on the socket, and hands each worker to its database's session.

use std::collections::HashMap;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bq_cdc_bigquery::{Client, Settings};
use bq_cdc_protocol::message::{Hello, Problem, Role};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Uid, User};
use parking_lot::Mutex;
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{Instrument, debug, info, info_span, warn};

use crate::budget::Budget;
use crate::encode::Encoders;
use crate::lane::Allowance;
use crate::link::{Link, LinkError};
use crate::options::Options;
use crate::session::{self, Session};
use crate::{check, compact, monitor, table, verify};

const HELLO_LIMIT: Duration = Duration::from_secs(10);
const DRAIN_LIMIT: Duration = Duration::from_secs(10);

/// What all sessions share.
pub struct Services {
    pub client: Client,
    pub encoders: Encoders,
    pub budget: Budget,
    pub lanes: Allowance,
    pub request_timeout: Duration,
    /// At a start, all tables look at BigQuery at once, and each request takes a connection.
    pub surveys: Semaphore,
    pub compactions: compact::Pool,
    pub metrics: monitor::Metrics,
    /// Turns true when the process is asked to stop.
    pub draining: watch::Sender<bool>,
    sessions: Mutex<HashMap<u64, Weak<Session>>>,
}

impl Services {
    fn new(options: &Options) -> Result<Self, Problem> {
        let settings = Settings {
            rest_endpoint: options.rest_endpoint.clone(),
            write_endpoint: options.write_endpoint.clone(),
            credentials_file: options.credentials_file.clone(),
            ca_file: options.ca_file.clone(),
            timeout: options.request_timeout,
            gzip: options.gzip,
        };
        if options.min_lanes > options.max_lanes {
            return Err(Problem::new(
                "--min-lanes is above --max-lanes",
                "Lower the one or raise the other.",
            ));
        }
        let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get().min(8));
        Ok(Self {
            client: Client::new(settings)
                .map_err(|error| Problem::new(error, "See bq-cdc-sidecar --help."))?,
            encoders: Encoders::start(options.encoder_threads.map_or_else(cores, usize::from)).map_err(
                |error| Problem::new(format!("cannot start a thread: {error}"), "Lower --encoder-threads."),
            )?,
            budget: Budget::new(options.memory_mb),
            lanes: Allowance::new(options.min_lanes..=options.max_lanes),
            request_timeout: options.request_timeout,
            surveys: Semaphore::new(32),
            compactions: compact::Pool::new(&options.compaction),
            metrics: monitor::Metrics::default(),
            draining: watch::Sender::new(false),
            sessions: Mutex::default(),
        })
    }

    pub fn sessions(&self) -> Vec<Arc<Session>> {
        self.sessions.lock().values().filter_map(Weak::upgrade).filter(|session| session.is_live()).collect()
    }

    /// Lets the session's decoder and copiers find it.
    pub fn register(&self, token: u64, session: &Arc<Session>) {
        let mut sessions = self.sessions.lock();
        sessions.retain(|_, session| session.strong_count() > 0);
        sessions.insert(token, Arc::downgrade(session));
    }
}

pub async fn run(options: Options) -> Result<(), Problem> {
    let no_signals =
        |error| Problem::new(format!("cannot handle signals: {error}"), "Check the process's limits.");
    let mut terminate = signal(SignalKind::terminate()).map_err(no_signals)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(no_signals)?;
    let services = Arc::new(Services::new(&options)?);
    monitor::start(&options.monitoring, &services).await?;
    let listener = listen(&options.socket, options.socket_mode).await?;
    info!("bq-cdc-sidecar {} is listening on {}", env!("CARGO_PKG_VERSION"), options.socket.display());

    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) if is_postgres(&stream, &options.postgres_user) => {
                    connections.spawn(serve(stream, Arc::clone(&services)));
                }
                Ok(_) => {}
                Err(error) => {
                    warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(100)).await;
                }
            },
            Some(_) = connections.join_next() => {}
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    // The file goes while the socket is still ours, so that a successor's is never removed.
    let _ = std::fs::remove_file(&options.socket);
    drop(listener);
    services.draining.send_replace(true);
    match timeout(DRAIN_LIMIT, connections.join_all()).await {
        Ok(_) => info!("stopped"),
        Err(_) => {
            warn!("stopped after waiting {DRAIN_LIMIT:?} for BigQuery and Postgres; the next start recovers")
        }
    }
    Ok(())
}

async fn listen(path: &Path, mode: u32) -> Result<UnixListener, Problem> {
    let refuse = |cause: &dyn std::fmt::Display, hint| {
        Problem::new(format!("cannot listen on {}: {cause}", path.display()), hint)
    };
    if UnixStream::connect(path).await.is_ok() {
        return Err(refuse(
            &"another sidecar is listening there",
            "Stop it first, or choose another --socket.",
        ));
    }
    let bind = || {
        if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()) {
            std::fs::remove_file(path)?;
        }
        // The socket must never be more open than asked, not even until the next line.
        umask(Mode::from_bits_truncate(!mode));
        let listener = UnixListener::bind(path)?;
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode)).map(|()| listener)
    };
    bind().map_err(|error| {
        refuse(&error, "Give --socket a free name in a directory that this user may write to.")
    })
}

fn is_postgres(stream: &UnixStream, postgres_user: &str) -> bool {
    let Ok(peer) = stream.peer_cred().map(|credentials| Uid::from_raw(credentials.uid())) else {
        return false;
    };
    let is_named = || User::from_name(postgres_user).ok().flatten().is_some_and(|user| user.uid == peer);
    let allowed =
        peer.is_root() || peer == Uid::effective() || postgres_user == peer.to_string() || is_named();
    if !allowed {
        warn!(
            "refused a connection from user {peer}; if Postgres runs as that user, pass --postgres-user {peer}"
        );
    }
    allowed
}

async fn serve(stream: UnixStream, services: Arc<Services>) {
    match introduce(stream, services).await {
        Ok(()) | Err(LinkError::Closed) => {}
        Err(error) => warn!("dropped a connection: {error}"),
    }
}

async fn introduce(stream: UnixStream, services: Arc<Services>) -> Result<(), LinkError> {
    let greet = async {
        let mut link = Link::accept(stream).await?;
        link.receive::<Hello>().await.map(|(hello, _)| (link, hello))
    };
    let (link, hello) = timeout(HELLO_LIMIT, greet).await.map_err(|_| LinkError::Closed)??;
    let session = services.sessions.lock().get(&hello.session).and_then(Weak::upgrade);
    let session = session.filter(|session| session.is_live());
    match (hello.role, session) {
        (Role::Recorder(start), _) => {
            let span = info_span!("session", database = start.database.as_str());
            return session::run(services, hello.session, *start, link).instrument(span).await;
        }
        (Role::Decoder { start }, Some(session)) => return session.router.serve(link, start).await,
        (Role::Copier { table, export }, Some(session)) => session.welcome_copier(table, link, export),
        (Role::Check, _) => return check::serve(services, link).await,
        (Role::Verify, Some(session)) => return verify::serve(session, link).await,
        (Role::Compact, Some(session)) => return compact::serve(session, link).await,
        (Role::Poll, Some(session)) => return table::poll::serve(session, link).await,
        (_, None) => debug!("a worker asked for a session that has ended"),
    }
    Ok(())
}
