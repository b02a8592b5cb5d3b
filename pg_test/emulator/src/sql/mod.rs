//! SQL. GoogleSQL's own analyzer and evaluator judge and run every statement; this side only supplies the
//! tables that they ask for and applies the changes that they find a statement to make.

mod ddl;
mod dml;
mod information;
mod options;
mod sources;
mod statement;

use std::sync::OnceLock;

use prost::Message;
use serde_json::{Value as Json, json};
use tokio::task::block_in_place;

use sources::Sources;
pub use statement::{Purpose, Statement};

use crate::control::Failure;
use crate::emulator::Emulator;
use crate::error::{ApiError, ApiResult, parse};
use crate::job::Outcome;
use crate::names::TableId;
use crate::schema::{self, Field, Mode, Type};
use crate::value::{Cells, Value};
use crate::wire;

/// Gives the evaluator a task and serves its questions until it has a verdict.
async fn converse(
    emulator: &Emulator,
    mut task: Json,
    sources: &mut Sources<'_>,
) -> ApiResult<(Json, Vec<u8>)> {
    let broken =
        |error| ApiError::internal(format!("The SQL evaluator failed; see the emulator's log: {error}"));
    let (mut evaluator, _permit) = emulator.evaluators.take().await.map_err(broken)?;
    task["is_billed"] = json!(sources.purpose != Purpose::Tamper);
    task["zone"] = json!(emulator.settings().default_time_zone);
    evaluator.send(task, &[]).await.map_err(broken)?;
    let mut refusal = None;
    let (verdict, bytes) = loop {
        let (message, bytes) = evaluator.receive().await.map_err(broken)?;
        if message["ask"].is_null() {
            break (message, bytes);
        }
        let (header, bytes) = block_in_place(|| sources.answer(message, bytes)).unwrap_or_else(|error| {
            refusal = Some(error);
            (json!({"refused": true}), Vec::new())
        });
        evaluator.send(header, &bytes).await.map_err(broken)?;
    };
    if verdict["exiting"] != true {
        emulator.evaluators.give_back(evaluator);
    }
    match (refusal, verdict["error"].as_str()) {
        (Some(error), _) => Err(error),
        (None, Some(message)) => Err(ApiError::invalid_query(message)),
        (None, None) => Ok((verdict, bytes)),
    }
}

/// The columns of a view, or of a table function with these arguments.
pub async fn view_schema(
    emulator: &Emulator,
    member: &str,
    view: &TableId,
    query: &str,
    arguments: &[Field],
) -> ApiResult<Vec<Field>> {
    ddl::check_view_length(query)?;
    let location = emulator.catalog.lock().dataset(&view.project, &view.dataset)?.location.clone().into();
    let task = json!({"goal": "view", "sql": query, "project": view.project, "arguments": schema::to_json(arguments)});
    let verdict =
        converse(emulator, task, &mut Sources::new(emulator, member, &location, Purpose::DryRun)).await;
    let (verdict, _) =
        verdict.map_err(|error| if error.http == 400 { ApiError::invalid(error.message) } else { error })?;
    schema::from_json(&verdict["fields"])
}

/// Runs a statement, or each statement of a script until one fails.
pub async fn execute(
    emulator: &Emulator,
    statement: &Statement,
    location: &OnceLock<String>,
) -> ApiResult<Outcome> {
    let mut whole = execute_one(emulator, statement, location).await?;
    for sql in std::mem::take(&mut whole.script) {
        let mut part = statement.clone();
        part.task["sql"] = json!(sql);
        let work = execute_one(emulator, &part, location);
        let done = match part.purpose {
            Purpose::Run => emulator.faults.around("statement", &sql, Failure::job_error, work).await?,
            Purpose::DryRun | Purpose::Tamper => work.await?,
        };
        whole = Outcome {
            fields: done.fields,
            rows: done.rows,
            charge: whole.charge + done.charge,
            met_row_policies: whole.met_row_policies || done.met_row_policies,
            ..whole
        };
        // What follows DDL may depend on it, so a dry run can go no further.
        if part.purpose == Purpose::DryRun
            && ["CREATE", "DROP", "ALTER"].iter().any(|verb| done.statement_type.starts_with(verb))
        {
            break;
        }
    }
    Ok(whole)
}

/// Changes are applied after the last `await`, so a statement whose future is dropped has changed nothing.
async fn execute_one(
    emulator: &Emulator,
    statement: &Statement,
    location: &OnceLock<String>,
) -> ApiResult<Outcome> {
    loop {
        let mut sources = Sources::new(emulator, &statement.member, location, statement.purpose);
        let (verdict, rows) = match converse(emulator, statement.task.clone(), &mut sources).await {
            // BigQuery reads a view and its tables as of one moment. Here they are looked up in turn.
            Err(_) if sources.has_outdated_view() => continue,
            outcome => outcome?,
        };
        let fields = schema::from_json(&verdict["fields"])?;
        block_in_place(|| check_arrays(&fields, &rows))?;
        let mut changed = None;
        if let Some((order, data)) = sources.order.take() {
            let id: TableId = parse(&order["table"])?;
            if order["ask"] == "define" {
                block_in_place(|| ddl::apply(emulator, &id, &order, &data))?;
            } else {
                changed = block_in_place(|| dml::apply(&mut sources, &id, &order, &data))?;
                // Another statement changed the table meanwhile. BigQuery too runs the loser again.
                if changed.is_none() {
                    continue;
                }
            }
        }
        let (statement_type, charge) = (parse(&verdict["type"])?, sources.bill.charge());
        let script = parse::<Option<_>>(&verdict["script"])?.unwrap_or_default();
        let met_row_policies = sources.met_row_policies;
        return Ok(Outcome { statement_type, fields, rows, charge, met_row_policies, changed, script });
    }
}

/// An array may hold NULL inside a query, but not in its result.
fn check_arrays(fields: &[Field], rows: &[u8]) -> ApiResult<()> {
    fn has_null_element(value: &Option<Value>) -> bool {
        match value {
            Some(Value::Array(array)) => {
                array.cells.iter().any(|c| c.value.is_none() || has_null_element(&c.value))
            }
            Some(Value::Record(record)) => record.cells.iter().any(|cell| has_null_element(&cell.value)),
            _ => false,
        }
    }
    if !fields.iter().any(|field| field.is(Mode::Repeated) || field.kind == Type::Record) {
        return Ok(());
    }
    for row in wire::items(rows) {
        let row = Cells::decode(row).map_err(ApiError::internal)?;
        if let Some((field, _)) =
            fields.iter().zip(&row.cells).find(|(_, cell)| has_null_element(&cell.value))
        {
            let message = format!("Array cannot have a null element; error in writing field {}", field.name);
            return Err(ApiError::invalid_query(message));
        }
    }
    Ok(())
}
