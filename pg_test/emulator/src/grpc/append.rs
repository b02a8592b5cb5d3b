//! What one `AppendRows` connection does with each request.
//!
//! A `Status` ends the connection. Any other refusal is an answer, and the next request is served as usual.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use api::append_rows_response::{AppendResult, Response};
use bytes::Bytes;
use tonic::{Code, Status};

use super::access::{denied, is_replacing, live_stream, may_upsert, may_write, recreated, writable_table};
use super::api;
use super::schema::table_schema;
use crate::control::millis;
use crate::emulator::Emulator;
use crate::store::Table;
use crate::wire;
use crate::write::{Batch, Binding, Refusal, RowErrors, StreamName, Undecoded, UsesCdc};

/// `AppendRowsRequest`, with the descriptor and the rows left as the bytes they came in.
#[derive(prost::Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub write_stream: String,
    #[prost(message, optional, tag = "2")]
    offset: Option<i64>,
    #[prost(message, optional, tag = "4")]
    proto_rows: Option<ProtoData>,
    #[prost(bytes = "bytes", optional, tag = "5")]
    arrow_rows: Option<Bytes>,
}

#[derive(prost::Message)]
struct ProtoData {
    #[prost(message, optional, tag = "1")]
    writer_schema: Option<ProtoSchema>,
    #[prost(bytes = "bytes", tag = "2")]
    rows: Bytes,
}

#[derive(prost::Message)]
struct ProtoSchema {
    #[prost(bytes = "vec", tag = "1")]
    descriptor: Vec<u8>,
}

impl Request {
    fn rows(&self) -> Bytes {
        self.proto_rows.as_ref().map(|data| data.rows.clone()).unwrap_or_default()
    }

    fn descriptor(&self) -> Option<&[u8]> {
        Some(&self.proto_rows.as_ref()?.writer_schema.as_ref()?.descriptor)
    }

    pub fn rows_containing(&self, text: &str) -> Vec<usize> {
        let contains =
            |row: &[u8]| text.is_empty() || row.windows(text.len()).any(|part| part == text.as_bytes());
        wire::items(&self.rows())
            .enumerate()
            .filter(|(_, row)| contains(row))
            .map(|(index, _)| index)
            .collect()
    }
}

struct Destination {
    name: String,
    table: Arc<Table>,
    /// `None` for the default stream.
    stream: Option<String>,
    descriptor: Vec<u8>,
    binding: Arc<Binding>,
}

pub struct Writer {
    emulator: Arc<Emulator>,
    /// Identifies the connection to the stream that it writes.
    identity: Weak<()>,
    destination: Option<Destination>,
    /// The destinations that a multiplexed connection has left, so that going back to one is cheap.
    earlier: HashMap<String, Destination>,
    multiplexed: bool,
    uses_cdc: UsesCdc,
}

enum Rejection {
    Request(Refusal),
    Rows(RowErrors),
    Connection(Refusal),
}

impl Writer {
    pub fn new(emulator: Arc<Emulator>, identity: Weak<()>) -> Self {
        Self {
            emulator,
            identity,
            destination: None,
            earlier: HashMap::new(),
            multiplexed: false,
            uses_cdc: UsesCdc::default(),
        }
    }

    /// Finds where the request goes, and returns that table's name.
    pub fn direct(&mut self, request: &Request) -> Result<String, Status> {
        let name = match &self.destination {
            Some(current) if request.write_stream.is_empty() => current.name.clone(),
            _ => request.write_stream.clone(),
        };
        if request.arrow_rows.is_some() {
            return Err(Refusal::invalid("The emulator does not support Arrow rows.").status(&name));
        } else if self.multiplexed && request.write_stream.is_empty() {
            return Err(Refusal::invalid("Every request must name its stream after a switch.").status(&name));
        }
        let destination = match self.destination.take() {
            Some(current) if current.name == name => {
                // BigQuery may ignore the new schema, which would lose values silently.
                if request.descriptor().is_some_and(|descriptor| descriptor != current.descriptor) {
                    return Err(Refusal::invalid("Reconnect to change the writer schema.").status(&name));
                }
                current
            }
            previous => self.switch(previous, request).map_err(|refusal| refusal.status(&name))?,
        };
        Ok(self.destination.insert(destination).table.id.dotted())
    }

    fn switch(&mut self, previous: Option<Destination>, request: &Request) -> Result<Destination, Refusal> {
        let StreamName { table, id } = StreamName::parse(&request.write_stream)?;
        let table = writable_table(&self.emulator, &table)?;
        if let Some(previous) = previous {
            if previous.stream.is_some() || id.is_some() || previous.table.location != table.location {
                return Err(Refusal::invalid("Only default streams of one location can share a connection."));
            }
            if !std::mem::replace(&mut self.multiplexed, true) {
                self.emulator.stats.lock().multiplexed_connections += 1;
            }
            self.earlier.insert(previous.name.clone(), previous);
        }
        let descriptor =
            request.descriptor().ok_or_else(|| Refusal::invalid("The writer schema must be specified."))?;
        let (now, settings) = (self.emulator.clock.now(), self.emulator.settings());
        let definition = table.definition_at(now - millis(settings.schema_lag_ms));
        if let Some(earlier) = self.earlier.remove(&request.write_stream)
            && earlier.descriptor == descriptor
            && Arc::ptr_eq(&earlier.binding.definition, &definition)
        {
            return Ok(earlier);
        }
        let binding = Binding::new(descriptor, definition, id.is_none())?;
        if let Some(id) = &id {
            live_stream(&mut table.streams.lock(), id, &self.emulator)?
                .connect(&self.identity, settings.second_connection)?;
        }
        let name = request.write_stream.clone();
        Ok(Destination { name, table, stream: id, descriptor: descriptor.to_vec(), binding: binding.into() })
    }

    pub fn refuse(&self, refusal: &Refusal) -> api::AppendRowsResponse {
        let name = self.destination.as_ref().map(|destination| destination.name.clone()).unwrap_or_default();
        let response = Some(Response::Error(refusal.in_band(&name)));
        api::AppendRowsResponse { response, write_stream: name, ..Default::default() }
    }

    /// Serves a request that `direct` has accepted. The `refused` rows count as bad whatever they hold.
    pub fn append(
        &mut self,
        request: &Request,
        refused: RowErrors,
    ) -> Result<api::AppendRowsResponse, Status> {
        let Some(destination) = &mut self.destination else { return Err(Status::internal("No destination")) };
        let (name, table) = (destination.name.clone(), destination.table.clone());
        let lag = millis(self.emulator.settings().schema_lag_ms);
        let definition = table.definition_at(self.emulator.clock.now() - lag);
        let mut updated_schema = None;
        if !Arc::ptr_eq(&definition, &destination.binding.definition) {
            if definition.fields != destination.binding.definition.fields {
                updated_schema = Some(table_schema(&definition.fields));
            }
            let binding = Binding::new(&destination.descriptor, definition, destination.stream.is_none());
            destination.binding = binding.map_err(|refusal| refusal.status(&name))?.into();
        }

        let (stream, binding) = (destination.stream.clone(), destination.binding.clone());
        let answer = match self.store(&table, stream.as_deref(), binding, request, refused) {
            Ok(offset) => api::AppendRowsResponse {
                response: Some(Response::AppendResult(AppendResult { offset })),
                write_stream: name,
                ..Default::default()
            },
            Err(Rejection::Connection(refusal)) => return Err(refusal.status(&name)),
            Err(Rejection::Request(refusal)) => self.refuse(&refusal),
            Err(Rejection::Rows(errors)) => {
                let code = api::row_error::RowErrorCode::FieldsError.into();
                let error = |(index, message)| api::RowError { index: index as i64, code, message };
                let refusal =
                    Refusal::invalid("Errors found while processing rows. See the row_errors field.");
                api::AppendRowsResponse {
                    row_errors: errors.into_iter().map(error).collect(),
                    ..self.refuse(&refusal)
                }
            }
        };
        Ok(api::AppendRowsResponse { updated_schema, ..answer })
    }

    /// Returns the offset of the first row, where the stream has offsets.
    fn store(
        &self,
        table: &Arc<Table>,
        stream: Option<&str>,
        binding: Arc<Binding>,
        request: &Request,
        refused: RowErrors,
    ) -> Result<Option<i64>, Rejection> {
        let emulator = &self.emulator;
        let current =
            emulator.catalog.lock().table(&table.id).map_err(|_| Rejection::Connection(denied()))?;
        may_write(emulator, &table.id).map_err(Rejection::Connection)?;
        // While the replacement goes unnoticed, rows are acknowledged into a table that nobody can read.
        if !Arc::ptr_eq(&current, table) && !is_replacing(emulator, &current) {
            return Err(Rejection::Connection(recreated()));
        }
        let (rows, now) = (request.rows(), emulator.clock.now());
        let count = wire::count(&rows).map_err(|message| Rejection::Connection(Refusal::invalid(message)))?;
        if count == 0 {
            return Err(Rejection::Request(Refusal::invalid("Rows must be specified.")));
        }
        let bytes = rows.len();
        let undecoded = Undecoded { binding, rows, count, at: now, uses_cdc: self.uses_cdc.clone() };
        let prepare = |may_defer: bool| {
            if !refused.is_empty() {
                Err(Rejection::Rows(refused))
            } else if may_defer && emulator.settings().defer_decoding {
                // One copy frees the receive buffer, which is up to twice as large, for the next request.
                Ok(Batch::Undecoded(Undecoded { rows: Bytes::copy_from_slice(&undecoded.rows), ..undecoded }))
            } else {
                undecoded.decode().map_err(Rejection::Rows)
            }
        };

        let offset = match stream {
            None if request.offset.is_some() => {
                return Err(Rejection::Request(Refusal::invalid("The default stream takes no offset.")));
            }
            None => {
                may_upsert(emulator, table).map_err(Rejection::Connection)?;
                let batch = prepare(true)?;
                if !table.admit_partitions(&batch) {
                    return Err(Rejection::Request(Refusal::invalid("Too many partitions in the table.")));
                }
                crate::billing::merge_if_due(&emulator.merges, table, now, true);
                table.store([batch]);
                None
            }
            Some(id) => {
                let kind =
                    live_stream(&mut table.streams.lock(), id, emulator).map_err(Rejection::Connection)?.kind;
                // Decoded outside the lock, so that the streams of one table do not wait for each other.
                let batch = prepare(kind != api::write_stream::Type::Buffered);
                let mut streams = table.streams.lock();
                let stream = live_stream(&mut streams, id, emulator).map_err(Rejection::Connection)?;
                if !stream.is_written_by(&self.identity) {
                    let message = "Another connection has taken over the stream.";
                    return Err(Rejection::Connection(Refusal::plain(Code::Aborted, message)));
                }
                stream.check_append(request.offset).map_err(Rejection::Request)?;
                let (offset, visible) = stream.append(batch?, now);
                table.store(visible);
                Some(offset)
            }
        };
        let mut stats = emulator.stats.lock();
        let appended = stats.tables.entry(table.id.dotted()).or_default();
        appended.rows += count as u64;
        appended.bytes += bytes as u64;
        Ok(offset)
    }
}
