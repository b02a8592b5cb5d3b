//! The calls that create, inspect, finalize, commit and flush streams.

use std::collections::HashSet;

use api::write_stream::{Type, WriteMode};
use tonic::Code;

use super::access::{live_stream, writable_table};
use super::api;
use super::schema::table_schema;
use crate::control::{Micros, SECOND};
use crate::emulator::Emulator;
use crate::names::TableId;
use crate::write::{Refusal, StorageErrorCode, Stream, StreamName};

const MAX_STREAMS_PER_COMMIT: usize = 10_000;

pub trait Call: prost::Message + Default + 'static {
    /// Its name in faults and statistics.
    const NAME: &'static str;
    type Answer: prost::Message + 'static;

    /// The key and value that the routing header must hold.
    fn routing(&self) -> (&'static str, &str);

    fn run(&self, emulator: &Emulator) -> Result<Self::Answer, Refusal>;
}

fn timestamp(at: Micros) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: at / SECOND, nanos: (at % SECOND) as i32 * 1000 }
}

fn parent(path: &str) -> Result<TableId, Refusal> {
    TableId::from_path(path).ok_or_else(|| Refusal::invalid("Invalid table name."))
}

/// Splits the name of a stream that must not be the default one.
fn created(name: &str) -> Result<(TableId, String), Refusal> {
    let StreamName { table, id } = StreamName::parse(name)?;
    let message = "This call is not supported on the default stream.";
    Ok((
        table,
        id.ok_or_else(|| Refusal::new(Code::InvalidArgument, StorageErrorCode::InvalidStreamType, message))?,
    ))
}

impl Call for api::CreateWriteStreamRequest {
    const NAME: &'static str = "create_stream";
    type Answer = api::WriteStream;

    fn routing(&self) -> (&'static str, &str) {
        ("parent", &self.parent)
    }

    fn run(&self, emulator: &Emulator) -> Result<Self::Answer, Refusal> {
        let table = writable_table(emulator, &parent(&self.parent)?)?;
        let kind = self
            .write_stream
            .as_ref()
            .map(api::WriteStream::r#type)
            .filter(|kind| *kind != Type::Unspecified);
        let kind = kind.ok_or_else(|| Refusal::invalid("The type of the stream must be specified."))?;
        let now = emulator.clock.now();
        let admitted = emulator.catalog.lock().admit_stream(&table, now);
        admitted.map_err(|error| Refusal::plain(Code::ResourceExhausted, error.message))?;
        let mut streams = table.streams.lock();
        let id = format!("s{now:x}-{}", streams.len());
        streams.insert(id.clone(), Stream::new(kind, now));
        emulator.stats.lock().streams_created += 1;
        Ok(api::WriteStream {
            name: format!("{}/streams/{id}", table.id.path()),
            r#type: kind.into(),
            create_time: Some(timestamp(now)),
            commit_time: (kind == Type::Committed).then(|| timestamp(now)),
            table_schema: Some(table_schema(&table.definition().fields)),
            write_mode: WriteMode::Insert.into(),
            location: table.location.to_lowercase(),
        })
    }
}

impl Call for api::GetWriteStreamRequest {
    const NAME: &'static str = "get_stream";
    type Answer = api::WriteStream;

    fn routing(&self) -> (&'static str, &str) {
        ("name", &self.name)
    }

    fn run(&self, emulator: &Emulator) -> Result<Self::Answer, Refusal> {
        let name = StreamName::parse(&self.name)?;
        let table = writable_table(emulator, &name.table)?;
        let (kind, created, committed) = match name.id {
            None => (Type::Committed, table.created, None),
            Some(id) => live_stream(&mut table.streams.lock(), &id, emulator)
                .map(|stream| (stream.kind, stream.created, stream.committed))?,
        };
        Ok(api::WriteStream {
            name: self.name.clone(),
            r#type: kind.into(),
            create_time: Some(timestamp(created)),
            commit_time: if kind == Type::Committed { Some(created) } else { committed }.map(timestamp),
            // Schema lag does not apply: BigQuery can show a column here before appends accept it.
            table_schema: (self.view() == api::WriteStreamView::Full)
                .then(|| table_schema(&table.definition().fields)),
            write_mode: WriteMode::Insert.into(),
            location: table.location.to_lowercase(),
        })
    }
}

impl Call for api::FinalizeWriteStreamRequest {
    const NAME: &'static str = "finalize";
    type Answer = api::FinalizeWriteStreamResponse;

    fn routing(&self) -> (&'static str, &str) {
        ("name", &self.name)
    }

    fn run(&self, emulator: &Emulator) -> Result<Self::Answer, Refusal> {
        let (table, id) = created(&self.name)?;
        let table = writable_table(emulator, &table)?;
        let now = emulator.clock.now();
        let mut streams = table.streams.lock();
        let stream = live_stream(&mut streams, &id, emulator)?;
        emulator.stats.lock().streams_finalized += u64::from(!stream.is_finalized());
        Ok(Self::Answer { row_count: stream.finalize(emulator.settings().repeated_finalize, now)? })
    }
}

impl Call for api::FlushRowsRequest {
    const NAME: &'static str = "flush";
    type Answer = api::FlushRowsResponse;

    fn routing(&self) -> (&'static str, &str) {
        ("write_stream", &self.write_stream)
    }

    fn run(&self, emulator: &Emulator) -> Result<Self::Answer, Refusal> {
        let (table, id) = created(&self.write_stream)?;
        let table = writable_table(emulator, &table)?;
        let offset = self.offset.ok_or_else(|| Refusal::invalid("The offset must be specified."))?;
        let now = emulator.clock.now();
        let mut streams = table.streams.lock();
        table.store(live_stream(&mut streams, &id, emulator)?.flush(offset, now)?);
        Ok(Self::Answer { offset })
    }
}

impl Call for api::BatchCommitWriteStreamsRequest {
    const NAME: &'static str = "batch_commit";
    type Answer = api::BatchCommitWriteStreamsResponse;

    fn routing(&self) -> (&'static str, &str) {
        ("parent", &self.parent)
    }

    fn run(&self, emulator: &Emulator) -> Result<Self::Answer, Refusal> {
        let table = writable_table(emulator, &parent(&self.parent)?)?;
        if !(1..=MAX_STREAMS_PER_COMMIT).contains(&self.write_streams.len()) {
            return Err(Refusal::invalid(format!("A commit takes 1 to {MAX_STREAMS_PER_COMMIT} streams.")));
        }
        let now = emulator.clock.now();
        let mut streams = table.streams.lock();
        let (mut ids, mut seen, mut stream_errors) = (Vec::new(), HashSet::new(), Vec::new());
        for name in &self.write_streams {
            let (owner, id) = created(name)?;
            if owner != table.id || !seen.insert(name) {
                return Err(Refusal::invalid(format!(
                    "Stream {name} is of another table, or is given twice."
                )));
            }
            let checked = live_stream(&mut streams, &id, emulator).and_then(|stream| stream.check_commit());
            stream_errors.extend(checked.err().and_then(|refusal| refusal.storage_error(name)));
            ids.push(id);
        }
        if !stream_errors.is_empty() {
            return Ok(Self::Answer { commit_time: None, stream_errors });
        }
        table.store(ids.iter().filter_map(|id| Some(streams.get_mut(id)?.commit(now))).flatten());
        Ok(Self::Answer { commit_time: Some(timestamp(now)), stream_errors })
    }
}
