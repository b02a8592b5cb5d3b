//! Pages of rows, from a table or from a query's result.

use serde_json::{Value as Json, json};

use super::request::Request;
use crate::control::Sight;
use crate::emulator::Emulator;
use crate::error::{ApiError, ApiResult, require};
use crate::names::TableId;
use crate::schema::{self, Field};
use crate::value::render;

const MAX_PAGE_BYTES: usize = 10_000_000;
const MAX_PAGE_ROWS: usize = 100_000;

pub struct Page {
    pub start: usize,
    pub most: Option<usize>,
    pub int64_timestamps: bool,
}

impl Page {
    pub fn of(request: &Request) -> ApiResult<Self> {
        Ok(Self {
            start: request.number("pageToken")?.or(request.number("startIndex")?).unwrap_or(0),
            most: request.number("maxResults")?,
            int64_timestamps: request.flag("formatOptions.useInt64Timestamp"),
        })
    }

    /// Sets `rows`, `totalRows` and `pageToken`. Like BigQuery, it leaves out the ones that would be empty.
    pub fn fill<'a>(
        &self,
        answer: &mut Json,
        fields: &[Field],
        columns: &[usize],
        rows: impl Iterator<Item = &'a [u8]>,
        total: usize,
    ) -> ApiResult<()> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        for row in rows.skip(self.start).take(self.most.unwrap_or(usize::MAX).min(MAX_PAGE_ROWS)) {
            // An estimate of the row's size as JSON.
            bytes += row.len() + 10 * columns.len();
            if bytes > MAX_PAGE_BYTES && !page.is_empty() {
                break;
            }
            page.push(render::row(fields, columns, row, self.int64_timestamps)?);
        }
        answer["totalRows"] = json!(total.to_string());
        if self.start + page.len() < total {
            answer["pageToken"] = json!((self.start + page.len()).to_string());
        }
        if !page.is_empty() {
            answer["rows"] = page.into();
        }
        Ok(())
    }
}

/// The places of the columns in a comma-separated list, or of all columns.
pub fn select_columns(fields: &[Field], names: Option<&str>) -> ApiResult<Vec<usize>> {
    let Some(names) = names else { return Ok((0..fields.len()).collect()) };
    let find = |name| {
        schema::position(fields, name).ok_or_else(|| ApiError::invalid(format!("No top-level field {name}")))
    };
    names.split(',').map(find).collect()
}

pub fn list(emulator: &Emulator, id: &TableId, request: &Request) -> ApiResult<Json> {
    let table = emulator.catalog.lock().table(id)?;
    let definition = table.definition();
    require(definition.view.is_none(), || "Cannot list a table of type VIEW.".into())?;
    let mut columns = select_columns(&definition.fields, request.text("selectedFields"))?;
    // BigQuery returns them in the table's order, whatever order was asked for.
    columns.sort_unstable();
    columns.dedup();
    table.access.lock().require_all_rows(&request.member)?;
    let mut fields = columns.iter().map(|&column| &definition.fields[column]);
    if let Some(field) =
        fields.find(|field| emulator.permissions.sight(&request.member, field.tags()) != Sight::Clear)
    {
        return Err(field.denied(id));
    }
    let mut answer = json!({"kind": "bigquery#tableDataList"});
    let rows = table.read()?;
    Page::of(request)?.fill(&mut answer, &definition.fields, &columns, rows.iter(), rows.count())?;
    Ok(answer)
}
