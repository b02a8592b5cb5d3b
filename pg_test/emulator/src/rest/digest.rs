//! The control API's ways to check a table that is too large for SQL.

use std::num::NonZero;
use std::sync::Arc;

use md5::{Digest, Md5};
use parking_lot::Mutex;
use prost::Message;
use serde_json::{Value as Json, json};

use super::data::select_columns;
use super::request::Request;
use crate::emulator::Emulator;
use crate::error::{ApiError, ApiResult, require};
use crate::names::TableId;
use crate::schema::Field;
use crate::store::Table;
use crate::value::{Cell, render};
use crate::wire;
use crate::write::{Action, Change, Undecoded};

/// The table and the columns that a request names.
struct Selection {
    table: Arc<Table>,
    fields: Vec<Field>,
    columns: Vec<usize>,
}

impl Selection {
    fn new(emulator: &Emulator, request: &Request) -> ApiResult<Self> {
        let known = |key: &String| key == "table" || key == "columns";
        require(request.query.keys().all(known), || "The parameters are table and columns".into())?;
        let id = TableId::from_dotted(request.text("table").unwrap_or_default())?;
        let table = emulator.catalog.lock().table(&id)?;
        let definition = table.definition();
        require(definition.view.is_none(), || "A view has no digest; name the table behind it".into())?;
        let columns = select_columns(&definition.fields, request.text("columns"))?;
        Ok(Self { table, fields: definition.fields.clone(), columns })
    }

    /// Replaces `line` by the row's cells, joined by `|`.
    fn write(&self, row: &[u8], line: &mut String) -> ApiResult<()> {
        let cells: Vec<_> = wire::items(row).collect();
        line.clear();
        for (index, column) in self.columns.iter().enumerate() {
            if index > 0 {
                line.push('|');
            }
            let cell =
                Cell::decode(cells.get(*column).copied().unwrap_or_default()).map_err(ApiError::internal)?;
            match render::cell(&self.fields[*column], cell.value.as_ref(), true)? {
                Json::Null => line.push_str("\\N"),
                Json::String(text) => line.push_str(&text),
                nested => line.push_str(&nested.to_string()),
            }
        }
        Ok(())
    }

    fn sum<'a>(&self, rows: impl Iterator<Item = &'a [u8]>) -> ApiResult<i128> {
        let (mut sum, mut line) = (0, String::new());
        for row in rows {
            self.write(row, &mut line)?;
            sum += i128::from_be_bytes(Md5::digest(&line).into()) >> 64;
        }
        Ok(sum)
    }
}

/// A checksum that ignores row order, and that Postgres can compute over the source table.
pub fn digest(emulator: &Emulator, request: &Request) -> ApiResult<Json> {
    let selection = Selection::new(emulator, request)?;
    let rows = selection.table.read()?;
    Ok(json!({"rows": rows.count(), "sum": selection.sum(rows.iter())?.to_string()}))
}

fn decode(append: &Undecoded) -> ApiResult<Vec<Change>> {
    let changes = append.changes().map_err(|errors| {
        let cause = errors.into_iter().next().map(|(_, message)| message).unwrap_or_default();
        ApiError::invalid(format!("The table holds a bad row: {cause}"))
    })?;
    require(changes.iter().all(|change| !matches!(change.action, Action::Delete(_))), || {
        "The deferred appends hold a DELETE".into()
    })?;
    Ok(changes)
}

/// The checksum of the deferred appends, which are freed as they are summed and never stored.
pub fn drain(emulator: &Emulator, request: &Request) -> ApiResult<Json> {
    let selection = Selection::new(emulator, request)?;
    let appends = selection.table.take_deferred();
    let rows: usize = appends.iter().map(|append| append.count).sum();
    let appends = Mutex::new(appends);
    let work = || -> ApiResult<i128> {
        let share = std::iter::from_fn(|| appends.lock().pop());
        share.map(|append| selection.sum(decode(&append)?.iter().map(|change| &*change.row))).sum()
    };
    let sum = std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        let panicked = |_| Err(ApiError::internal("A thread panicked"));
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(panicked)).sum::<ApiResult<i128>>()
    })?;
    Ok(json!({"rows": rows, "sum": sum.to_string()}))
}

/// When each deferred append was accepted, and its rows.
pub fn arrivals(emulator: &Emulator, request: &Request) -> ApiResult<Json> {
    let selection = Selection::new(emulator, request)?;
    let entry = |append: &Undecoded| {
        let line = |change: &Change| {
            let mut line = String::new();
            selection.write(&change.row, &mut line).map(|()| line)
        };
        Ok(json!([append.at, decode(append)?.iter().map(line).collect::<ApiResult<Vec<_>>>()?]))
    };
    selection.table.deferred().iter().map(entry).collect()
}
