//! A worker's connection to the sidecar. It never blocks: every wait also watches the latch.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use bq_cdc_protocol::frame::{self, FrameError, Lengths, PREFIX_BYTES};
use bq_cdc_protocol::message::{Hello, Problem, Role};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use nix::unistd::{Uid, User};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::pg::process::{self, Socket};
use crate::pg::settings;

/// How often a blocked write asks whether it should go on waiting.
const TICK: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("cannot reach the sidecar at \"{0}\": {1}")]
    Unreachable(String, io::Error),
    #[error("any user may connect to the socket \"{0}\"")]
    OpenToAll(String),
    #[error("the process at \"{0}\" runs as user {1}, which is not the sidecar's")]
    Stranger(String, Uid),
    #[error("the sidecar closed the connection")]
    Closed,
    #[error("the sidecar does not answer")]
    Silent,
    #[error("cannot talk to the sidecar: {0}")]
    Frame(#[from] FrameError),
}

impl LinkError {
    pub fn problem(&self) -> Problem {
        let hint = match self {
            LinkError::Unreachable(..) => {
                "Start bq-cdc-sidecar, with --socket set to the path in bq_cdc.socket. If it does not stay up, see its log."
            }
            LinkError::OpenToAll(_) => "Start bq-cdc-sidecar with --socket-mode 660.",
            LinkError::Stranger(..) => {
                "If that is the sidecar, set bq_cdc.sidecar_user to its user and reload."
            }
            LinkError::Closed => "See the sidecar's log. bq_cdc reconnects by itself.",
            LinkError::Silent => {
                "Restart the sidecar. Killing it loses nothing, and bq_cdc reconnects by itself."
            }
            LinkError::Frame(_) => {
                "Check that bq_cdc.socket names the socket of a bq-cdc-sidecar of the same release."
            }
        };
        Problem::new(self, hint)
    }
}

pub struct Link {
    stream: UnixStream,
    /// What has arrived of the next greeting or frame.
    inbox: Vec<u8>,
}

impl Link {
    /// Connects and exchanges greetings. `patient` is as for [`Link::send`].
    pub fn connect(mut patient: impl FnMut() -> bool) -> Result<Self, LinkError> {
        let mut link = Self { stream: connect(&settings::socket())?, inbox: Vec::new() };
        link.write(&mut [IoSlice::new(&frame::greeting())], &mut patient)?;
        while !link.fill(PREFIX_BYTES)? {
            link.pause(Socket::Readable(link.stream.as_raw_fd()), &mut patient)?;
        }
        frame::check_greeting(&link.prefix())?;
        link.inbox.clear();
        Ok(link)
    }

    /// Connects as a worker of the session with this token.
    pub fn join(session: u64, role: Role, mut patient: impl FnMut() -> bool) -> Result<Self, LinkError> {
        let mut link = Self::connect(&mut patient)?;
        link.send(&Hello { session, role }, &[], patient)?;
        Ok(link)
    }

    /// Sends one frame, whose payload is in parts. While the socket is full, `patient` says now and then whether to keep trying.
    pub fn send(
        &mut self,
        message: &impl Serialize,
        payload: &[&[u8]],
        mut patient: impl FnMut() -> bool,
    ) -> Result<(), LinkError> {
        let head = frame::head(message, payload.iter().map(|part| part.len()).sum())?;
        let mut parts: Vec<_> = [&head[..]].iter().chain(payload).map(|part| IoSlice::new(part)).collect();
        self.write(&mut parts, &mut patient)
    }

    /// The next message, if all of it has arrived.
    pub fn receive<M: DeserializeOwned>(&mut self) -> Result<Option<M>, LinkError> {
        if !self.fill(PREFIX_BYTES)? {
            return Ok(None);
        }
        let lengths = Lengths::parse(&self.prefix())?;
        if !self.fill(PREFIX_BYTES + lengths.total())? {
            return Ok(None);
        }
        let frame = std::mem::take(&mut self.inbox);
        Ok(Some(frame::decode(&frame[PREFIX_BYTES..])?))
    }

    /// Sleeps until something arrives, this process is woken, or the time is up.
    pub fn wait(&self, timeout: Duration) {
        process::wait(Socket::Readable(self.stream.as_raw_fd()), timeout);
    }

    fn prefix(&self) -> [u8; PREFIX_BYTES] {
        self.inbox.first_chunk().copied().unwrap_or_default()
    }

    /// Reads until the inbox has `wanted` bytes. It grows only as they arrive.
    fn fill(&mut self, wanted: usize) -> Result<bool, LinkError> {
        let missing = wanted.saturating_sub(self.inbox.len()) as u64;
        match (&self.stream).take(missing).read_to_end(&mut self.inbox) {
            Ok(_) if self.inbox.len() >= wanted => Ok(true),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            _ if self.inbox.is_empty() => Err(LinkError::Closed),
            _ => Err(FrameError::Truncated.into()),
        }
    }

    fn write(
        &mut self,
        mut parts: &mut [IoSlice],
        patient: &mut impl FnMut() -> bool,
    ) -> Result<(), LinkError> {
        while !parts.is_empty() {
            match self.stream.write_vectored(parts) {
                Ok(written) => IoSlice::advance_slices(&mut parts, written),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    self.pause(Socket::Writable(self.stream.as_raw_fd()), patient)?;
                }
                Err(_) => return Err(LinkError::Closed),
            }
        }
        Ok(())
    }

    fn pause(&self, until: Socket, patient: &mut impl FnMut() -> bool) -> Result<(), LinkError> {
        process::wait(until, TICK);
        if patient() { Ok(()) } else { Err(LinkError::Silent) }
    }
}

/// Connects, and makes sure that the rows will go to the sidecar and to nobody else.
fn connect(path: &Path) -> Result<UnixStream, LinkError> {
    let name = || path.display().to_string();
    let attempt = || -> io::Result<_> {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let socket = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        socket::setsockopt(&socket, sockopt::SndBuf, &(1 << 20))?;
        socket::connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
        let peer = Uid::from_raw(socket::getsockopt(&socket, sockopt::PeerCredentials)?.uid());
        Ok((socket, peer, path.metadata()?.permissions().mode()))
    };
    let (socket, peer, mode) = attempt().map_err(|error| LinkError::Unreachable(name(), error))?;
    let named = settings::sidecar_user();
    let is_named = || {
        named == peer.to_string()
            || User::from_name(&named).ok().flatten().is_some_and(|user| user.uid == peer)
    };
    if mode & 0o002 != 0 {
        Err(LinkError::OpenToAll(name()))
    } else if peer.is_root() || peer == Uid::effective() || is_named() {
        Ok(socket.into())
    } else {
        Err(LinkError::Stranger(name(), peer))
    }
}
