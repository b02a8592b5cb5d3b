//! A created write stream: offsets, finalizing, flushing, committing and expiry.

use std::collections::VecDeque;
use std::sync::Weak;

use tonic::Code;

use super::api::write_stream::Type;
use super::decode::Batch;
use super::{Refusal, StorageErrorCode as Detail};
use crate::control::{Micros, RepeatedFinalize, SECOND, SecondConnection};
use crate::names::TableId;
use crate::value::time::DAY;

pub struct StreamName {
    pub table: TableId,
    /// `None` for the default stream.
    pub id: Option<String>,
}

impl StreamName {
    pub fn parse(name: &str) -> Result<Self, Refusal> {
        // Google's clients also write the default stream without `/streams`.
        let parts = name.rsplit_once('/').and_then(|(path, id)| {
            let short = || TableId::from_path(path).filter(|_| id == "_default");
            Some((path.strip_suffix("/streams").and_then(TableId::from_path).or_else(short)?, id))
        });
        let (table, id) = parts.ok_or_else(|| Refusal::invalid("Invalid stream name."))?;
        Ok(Self { table, id: (id != "_default").then(|| id.to_owned()) })
    }
}

pub struct Stream {
    pub kind: Type,
    pub created: Micros,
    pub committed: Option<Micros>,
    finalized: Option<Micros>,
    last_used: Micros,
    end: i64,
    /// Rows that are not visible yet. They are the last ones before `end`.
    held: VecDeque<Batch>,
    visible: i64,
    /// The connection that may append. It is gone once this can no longer be upgraded.
    writer: Weak<()>,
}

impl Stream {
    pub fn new(kind: Type, now: Micros) -> Self {
        Self {
            kind,
            created: now,
            committed: None,
            finalized: None,
            last_used: now,
            end: 0,
            held: VecDeque::new(),
            visible: 0,
            writer: Weak::new(),
        }
    }

    pub fn is_expired(&self, now: Micros) -> bool {
        match self.kind {
            Type::Pending if self.committed.is_none() => {
                now > self.created + DAY || self.finalized.is_some_and(|at| now > at + 4 * 3600 * SECOND)
            }
            Type::Buffered => now > self.last_used + 7 * DAY,
            _ => now > self.last_used + 3 * DAY,
        }
    }

    pub fn is_finalized(&self) -> bool {
        self.finalized.is_some()
    }

    pub fn connect(&mut self, writer: &Weak<()>, policy: SecondConnection) -> Result<(), Refusal> {
        if self.writer.strong_count() > 0 && policy == SecondConnection::Refuse {
            return Err(Refusal::plain(
                Code::FailedPrecondition,
                "The stream already has an active connection.",
            ));
        }
        self.writer = writer.clone();
        Ok(())
    }

    pub fn is_written_by(&self, writer: &Weak<()>) -> bool {
        self.writer.ptr_eq(writer)
    }

    /// An append that only partly overlaps the stream is refused whole.
    pub fn check_append(&self, offset: Option<i64>) -> Result<(), Refusal> {
        if self.is_finalized() {
            let message = "Stream has been finalized and cannot be appended.";
            return Err(Refusal::new(Code::InvalidArgument, Detail::StreamFinalized, message));
        }
        let Some(offset) = offset.filter(|offset| *offset != self.end) else { return Ok(()) };
        let (code, detail, place) = match offset {
            ..0 => return Err(Refusal::invalid("The offset cannot be negative.")),
            _ if offset < self.end => (Code::AlreadyExists, Detail::OffsetAlreadyExists, "within"),
            _ => (Code::OutOfRange, Detail::OffsetOutOfRange, "beyond"),
        };
        let message =
            format!("The offset is {place} stream, expected offset {}, received {offset}", self.end);
        Err(Refusal::new(code, detail, message))
    }

    /// Returns the offset of the batch's first row, and the batch itself if it is visible at once.
    pub fn append(&mut self, batch: Batch, now: Micros) -> (i64, Option<Batch>) {
        let offset = self.end;
        self.end += batch.count() as i64;
        self.last_used = now;
        if self.kind == Type::Committed {
            return (offset, Some(batch));
        }
        self.held.push_back(batch);
        (offset, None)
    }

    pub fn finalize(&mut self, policy: RepeatedFinalize, now: Micros) -> Result<i64, Refusal> {
        if self.is_finalized() && policy == RepeatedFinalize::Fail {
            return Err(Refusal::new(
                Code::InvalidArgument,
                Detail::StreamFinalized,
                "Stream is already finalized.",
            ));
        }
        self.finalized.get_or_insert(now);
        self.last_used = now;
        Ok(self.end)
    }

    /// Releases the rows up to and including `offset`.
    pub fn flush(&mut self, offset: i64, now: Micros) -> Result<Vec<Batch>, Refusal> {
        if self.kind != Type::Buffered {
            let message = "Only a BUFFERED stream can be flushed.";
            return Err(Refusal::new(Code::InvalidArgument, Detail::InvalidStreamType, message));
        }
        self.check_append(None)?;
        if !(0..self.end).contains(&offset) {
            let message =
                format!("Offset {offset} is beyond the end of the stream, which is at {}.", self.end);
            return Err(Refusal::new(Code::OutOfRange, Detail::OffsetOutOfRange, message));
        }
        self.last_used = now;
        let mut released = Vec::new();
        while let Ok(wanted @ 1..) = usize::try_from(offset + 1 - self.visible) {
            let Some(mut batch) = self.held.pop_front() else { break };
            // Appends to a buffered stream are never deferred, so that they can be split here.
            if let Batch::Decoded { changes, key, at } = &mut batch
                && wanted < changes.len()
            {
                self.held.push_front(Batch::Decoded {
                    changes: changes.split_off(wanted),
                    key: key.clone(),
                    at: *at,
                });
            }
            self.visible += batch.count() as i64;
            released.push(batch);
        }
        Ok(released)
    }

    pub fn check_commit(&self) -> Result<(), Refusal> {
        let (detail, message) = if self.kind != Type::Pending {
            (Detail::InvalidStreamType, "Only a PENDING stream can be committed.")
        } else if self.committed.is_some() {
            (Detail::StreamAlreadyCommitted, "Stream is already committed.")
        } else if !self.is_finalized() {
            (Detail::InvalidStreamState, "Stream is not finalized.")
        } else {
            return Ok(());
        };
        Err(Refusal::new(Code::InvalidArgument, detail, message))
    }

    pub fn commit(&mut self, now: Micros) -> VecDeque<Batch> {
        self.committed = Some(now);
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::write::{Action, Change};

    fn stream_of(kind: Type, rows: usize) -> Stream {
        let changes = (0..rows).map(|_| Change { action: Action::Insert, row: [].into() }).collect();
        let mut stream = Stream::new(kind, 0);
        stream.append(Batch::Decoded { changes, key: Vec::new(), at: 0 }, 0);
        stream
    }

    #[test]
    fn only_the_end_offset_is_accepted() {
        let mut stream = stream_of(Type::Committed, 3);
        assert!(stream.check_append(Some(3)).is_ok() && stream.check_append(None).is_ok());
        let early = stream.check_append(Some(2)).unwrap_err();
        assert_eq!(early.code, Code::AlreadyExists);
        assert_eq!(early.message, "The offset is within stream, expected offset 3, received 2");
        assert_eq!(stream.check_append(Some(4)).unwrap_err().code, Code::OutOfRange);
        assert_eq!(stream.finalize(RepeatedFinalize::Fail, 0).unwrap(), 3);
        assert_eq!(stream.check_append(Some(3)).unwrap_err().detail, Some(Detail::StreamFinalized));
    }

    #[test]
    fn a_flush_can_end_inside_an_append() {
        let mut stream = stream_of(Type::Buffered, 5);
        let mut flush =
            |offset| stream.flush(offset, 0).map(|rows| rows.iter().map(Batch::count).sum::<usize>()).ok();
        assert_eq!([flush(1), flush(0), flush(5), flush(4)], [Some(2), Some(0), None, Some(3)]);
    }

    #[test]
    fn each_type_has_its_lifetime() {
        for (kind, days) in [(Type::Pending, 1), (Type::Committed, 3), (Type::Buffered, 7)] {
            let stream = stream_of(kind, 1);
            assert!(!stream.is_expired(days * DAY) && stream.is_expired(days * DAY + 1));
        }
    }
}
