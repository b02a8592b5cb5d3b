//! The views of `INFORMATION_SCHEMA`, each with the columns that are of use here.

use prost::Message;
use serde_json::json;

use crate::emulator::Emulator;
use crate::error::{ApiError, ApiResult};
use crate::job::Job;
use crate::names::TableId;
use crate::schema::{Field, Type};
use crate::store::Table;
use crate::value::{Cell, Cells, Value, time};
use crate::wire;

type Row = Vec<Option<Value>>;

fn text(text: &str) -> Option<Value> {
    Some(Value::String(text.to_owned()))
}

fn columns(texts: &[&str], times: &[&str]) -> Vec<Field> {
    let texts = texts.iter().map(|name| Field::new(name, Type::String));
    texts.chain(times.iter().map(|name| Field::new(name, Type::Timestamp))).collect()
}

/// The columns and the encoded rows.
pub fn view(emulator: &Emulator, member: &str, id: &TableId, view: &str) -> ApiResult<(Vec<Field>, Vec<u8>)> {
    let (fields, rows) = match (id.dataset.strip_prefix("region-"), view) {
        (Some(region), "JOBS" | "JOBS_BY_PROJECT" | "JOBS_BY_USER") => {
            let permission =
                if view == "JOBS_BY_USER" { "bigquery.jobs.list" } else { "bigquery.jobs.listAll" };
            emulator.permissions.check(member, permission, &id.project)?;
            let mut fields = columns(
                &["project_id", "job_id", "job_type", "statement_type", "query", "state"],
                &["creation_time", "start_time", "end_time"],
            );
            let error = Field::new("error_result", Type::Record);
            fields.push(Field { fields: columns(&["reason", "message"], &[]), ..error });
            (fields, emulator.jobs.of(&id.project, region).iter().map(|job| job_row(job)).collect())
        }
        (None, "TABLES") => {
            let times = ["creation_time", "upsert_stream_apply_watermark"];
            per_table(emulator, id, columns(&["table_type"], &times), |table| table_rows(emulator, table))?
        }
        (None, "TABLE_OPTIONS") => per_table(
            emulator,
            id,
            columns(&["option_name", "option_type", "option_value"], &[]),
            option_rows,
        )?,
        _ => return Err(ApiError::unsupported(format!("{}.INFORMATION_SCHEMA.{view}", id.dataset))),
    };
    let mut list = Vec::new();
    for row in rows {
        wire::push_item(&mut list, &cells(row).encode_to_vec());
    }
    Ok((fields, list))
}

fn cells(row: Row) -> Cells {
    Cells { cells: row.into_iter().map(|value| Cell { value }).collect() }
}

fn per_table(
    emulator: &Emulator,
    id: &TableId,
    own_columns: Vec<Field>,
    own_rows: impl Fn(&Table) -> Vec<Row>,
) -> ApiResult<(Vec<Field>, Vec<Row>)> {
    let tables: Vec<_> =
        emulator.catalog.lock().dataset(&id.project, &id.dataset)?.tables.values().cloned().collect();
    let mut rows = Vec::new();
    for table in tables {
        let name = vec![text(&id.project), text(&id.dataset), text(&table.id.table)];
        rows.extend(own_rows(&table).into_iter().map(|own| [name.clone(), own].concat()));
    }
    Ok(([columns(&["table_catalog", "table_schema", "table_name"], &[]), own_columns].concat(), rows))
}

fn table_rows(emulator: &Emulator, table: &Table) -> Vec<Row> {
    let applied = table.applied_at(emulator.clock.now(), emulator.settings().applies_without_staleness);
    let watermark = applied.and_then(time::timestamp).filter(|_| table.read().is_ok_and(|rows| rows.had_cdc));
    let kind = if table.definition().view.is_some() { "VIEW" } else { "BASE TABLE" };
    vec![vec![text(kind), time::timestamp(table.created), watermark]]
}

fn option_rows(table: &Table) -> Vec<Row> {
    let staleness = table.max_staleness.lock().as_deref().map(time::interval_text);
    let description = table.definition().resource.get("description").map(|text| json!(text).to_string());
    [("max_staleness", "INTERVAL", staleness), ("description", "STRING", description)]
        .into_iter()
        .filter_map(|(name, kind, value)| Some(vec![text(name), text(kind), text(&value?)]))
        .collect()
}

fn job_row(job: &Job) -> Row {
    let outcome = job.outcome();
    let error = outcome.and_then(|outcome| outcome.as_ref().err());
    vec![
        text(&job.project),
        text(&job.id),
        text("QUERY"),
        outcome.and_then(|outcome| text(&outcome.as_ref().ok()?.statement_type)),
        text(job.sql()),
        text(job.state()),
        time::timestamp(job.started),
        time::timestamp(job.started),
        job.ended_at().and_then(time::timestamp),
        error.map(|error| Value::Record(cells(vec![text(&error.reason), text(&error.message)]))),
    ]
}
