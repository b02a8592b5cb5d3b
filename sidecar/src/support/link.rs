//! A connection from a worker.

use std::io;

use bq_cdc_protocol::frame::{self, FrameError, Lengths, PREFIX_BYTES};
use bytes::{Buf, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the worker closed the connection")]
    Closed,
    #[error(transparent)]
    Frame(#[from] FrameError),
}

impl From<io::Error> for LinkError {
    fn from(_: io::Error) -> Self {
        Self::Closed
    }
}

pub struct Link {
    stream: UnixStream,
    inbox: BytesMut,
}

impl Link {
    /// Exchanges greetings. Ours goes first, so that a worker of another version can say so too.
    pub async fn accept(stream: UnixStream) -> Result<Self, LinkError> {
        let mut link = Self { stream, inbox: BytesMut::new() };
        link.stream.write_all(&frame::greeting()).await?;
        frame::check_greeting(&link.prefix().await?)?;
        link.inbox.advance(PREFIX_BYTES);
        Ok(link)
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), LinkError> {
        Ok(self.stream.write_all(&frame::head(message, 0)?).await?)
    }

    /// The next message and its payload. Cancel-safe.
    pub async fn receive<M: DeserializeOwned>(&mut self) -> Result<(M, Bytes), LinkError> {
        let lengths = Lengths::parse(&self.prefix().await?)?;
        self.fill(PREFIX_BYTES + lengths.total()).await?;
        let frame = self.inbox.split_to(PREFIX_BYTES + lengths.total()).freeze();
        let payload = frame.slice(PREFIX_BYTES + lengths.message..);
        Ok((frame::decode(&frame[PREFIX_BYTES..][..lengths.message])?, payload))
    }

    async fn prefix(&mut self) -> Result<[u8; PREFIX_BYTES], LinkError> {
        self.fill(PREFIX_BYTES).await?;
        Ok(self.inbox.first_chunk().copied().unwrap_or_default())
    }

    async fn fill(&mut self, wanted: usize) -> Result<(), LinkError> {
        while let Some(missing @ 1..) = wanted.checked_sub(self.inbox.len()) {
            // With room for the next prefix, which then costs no read of its own.
            if self.inbox.capacity() < wanted {
                let mut larger = BytesMut::with_capacity(self.inbox.len() + missing + PREFIX_BYTES);
                larger.extend_from_slice(&self.inbox);
                self.inbox = larger;
            }
            if self.stream.read_buf(&mut self.inbox).await? == 0 {
                return Err(if self.inbox.is_empty() {
                    LinkError::Closed
                } else {
                    FrameError::Truncated.into()
                });
            }
        }
        Ok(())
    }
}
