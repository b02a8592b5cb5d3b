//! Whether a table or a stream can be written to at this moment.

use std::collections::HashMap;
use std::sync::Arc;

use tonic::Code;

use crate::control::{ExpiredStream, SERVICE_ACCOUNT, Sight, millis};
use crate::emulator::Emulator;
use crate::names::TableId;
use crate::store::Table;
use crate::write::{Refusal, StorageErrorCode, Stream};

pub fn denied() -> Refusal {
    Refusal::plain(
        Code::PermissionDenied,
        "Permission 'TABLES_UPDATE_DATA' denied on resource (or it may not exist).",
    )
}

pub fn may_write(emulator: &Emulator, id: &TableId) -> Result<(), Refusal> {
    emulator
        .permissions
        .check(SERVICE_ACCOUNT, "bigquery.tables.updateData", &id.dotted())
        .map_err(|_| denied())
}

/// An upsert has to find its row, so it takes the right to read every row and the key.
pub fn may_upsert(emulator: &Emulator, table: &Table) -> Result<(), Refusal> {
    let definition = table.definition();
    let is_clear = |&column: &usize| {
        emulator.permissions.sight(SERVICE_ACCOUNT, definition.fields[column].tags()) == Sight::Clear
    };
    let may = definition.key.iter().all(is_clear) && table.access.lock().filter(SERVICE_ACCOUNT).is_none();
    if may || definition.key.is_empty() { Ok(()) } else { Err(denied()) }
}

pub fn recreated() -> Refusal {
    Refusal::plain(Code::NotFound, "The table is re-created.")
}

/// Whether the write path has yet to notice that this table has replaced another.
pub fn is_replacing(emulator: &Emulator, table: &Table) -> bool {
    table.recreated
        && emulator.clock.now() < table.created + millis(emulator.settings().lost_rows_after_recreate_ms)
}

pub fn writable_table(emulator: &Emulator, id: &TableId) -> Result<Arc<Table>, Refusal> {
    let table = emulator.catalog.lock().table(id).map_err(|_| denied())?;
    may_write(emulator, id)?;
    if is_replacing(emulator, &table) {
        Err(recreated())
    } else if emulator.clock.now() < table.created + millis(emulator.settings().denied_after_create_ms) {
        Err(denied())
    } else if table.definition().view.is_some() {
        Err(Refusal::invalid("Cannot write to a view."))
    } else {
        Ok(table)
    }
}

pub fn live_stream<'a>(
    streams: &'a mut HashMap<String, Stream>,
    id: &str,
    emulator: &Emulator,
) -> Result<&'a mut Stream, Refusal> {
    match streams.get_mut(id) {
        Some(stream) if !stream.is_expired(emulator.clock.now()) => Ok(stream),
        Some(_) if emulator.settings().expired_stream == ExpiredStream::FailedPrecondition => {
            Err(Refusal::plain(Code::FailedPrecondition, "Stream has expired."))
        }
        _ => Err(Refusal::new(Code::NotFound, StorageErrorCode::StreamNotFound, "Stream is not found.")),
    }
}
