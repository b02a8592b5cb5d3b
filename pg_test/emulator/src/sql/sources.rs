//! Answers the evaluator's questions: what a name means, and what rows it holds.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use prost::Message;
use serde_json::{Value as Json, json};

use super::information;
use super::statement::Purpose;
use crate::billing::{Bill, Scan, Sizes};
use crate::control::Sight;
use crate::definition::Definition;
use crate::emulator::Emulator;
use crate::error::{ApiError, ApiResult, parse};
use crate::names::TableId;
use crate::schema::{self, Field, Mode, Type};
use crate::store::Table;
use crate::value::{Cell, Cells, Value};
use crate::wire;

/// A table as a statement first saw it.
#[derive(Clone)]
pub struct Seen {
    pub table: Arc<Table>,
    pub definition: Arc<Definition>,
    pub mutations: u64,
}

/// The tables of one statement, and what it is to do to them.
pub struct Sources<'a> {
    pub emulator: &'a Emulator,
    pub purpose: Purpose,
    /// The change that the statement makes, kept until it has its verdict.
    pub order: Option<(Json, Vec<u8>)>,
    pub bill: Bill,
    pub met_row_policies: bool,
    member: &'a str,
    location: &'a OnceLock<String>,
    tables: HashMap<TableId, Seen>,
}

impl<'a> Sources<'a> {
    pub fn new(
        emulator: &'a Emulator,
        member: &'a str,
        location: &'a OnceLock<String>,
        purpose: Purpose,
    ) -> Self {
        Self {
            emulator,
            purpose,
            order: None,
            bill: Bill::default(),
            met_row_policies: false,
            member,
            location,
            tables: HashMap::new(),
        }
    }

    /// A statement runs in one location, and sees no dataset of any other.
    fn enter(&self, TableId { project, dataset, .. }: &TableId) -> ApiResult<()> {
        let found = match dataset.strip_prefix("region-") {
            Some(region) => region.to_owned(),
            None => self.emulator.catalog.lock().dataset(project, dataset)?.location.clone(),
        };
        let location = self.location.get_or_init(|| found.clone());
        if location.eq_ignore_ascii_case(&found) {
            return Ok(());
        }
        Err(ApiError::not_found(format!("Dataset {project}:{dataset} was not found in location {location}")))
    }

    pub fn permit(&self, permission: &str, id: &TableId) -> ApiResult<()> {
        if self.purpose == Purpose::Tamper {
            return Ok(());
        }
        self.emulator.permissions.check(self.member, permission, &id.dotted())
    }

    pub fn seen(&mut self, id: &TableId) -> ApiResult<Seen> {
        if let Some(seen) = self.tables.get(id) {
            return Ok(seen.clone());
        }
        let table = self.emulator.catalog.lock().table(id)?;
        let seen = Seen { definition: table.definition(), mutations: table.mutations(), table };
        self.tables.insert(id.clone(), seen.clone());
        Ok(seen)
    }

    pub fn has_outdated_view(&self) -> bool {
        self.tables.values().any(|seen| seen.definition.view != seen.table.definition().view)
    }

    pub fn answer(&mut self, question: Json, data: Vec<u8>) -> ApiResult<(Json, Vec<u8>)> {
        let id: TableId = parse(&question["table"])?;
        let kind = question["type"].as_str().unwrap_or_default();
        if kind != "CREATE_SCHEMA" {
            self.enter(&id)?;
        }
        match parse(&question["ask"])? {
            "schema" | "rows" => return self.read(&id, &question),
            "routine" => {
                self.permit("bigquery.routines.get", &id)?;
                let routine = self.emulator.catalog.lock().routine(&id)?;
                let arguments = schema::to_json(&routine.arguments);
                return Ok((json!({"arguments": arguments, "body": routine.body}), Vec::new()));
            }
            "partitions" => {
                let Seen { table, definition, .. } = self.seen(&id)?;
                let all = std::collections::BTreeSet::from_iter(
                    table.read()?.iter().map(|row| definition.partition_of(row)),
                );
                let spans = all
                    .into_iter()
                    .flatten()
                    .flat_map(|it| definition.spans(it).into_iter().map(move |(from, to)| [it, from, to]));
                return Ok((json!({"spans": Vec::from_iter(spans)}), Vec::new()));
            }
            "bill" => self.charge(&id, &parse::<Vec<Scan>>(&question["scans"])?)?,
            "target" => self.admit_dml(&id, kind)?,
            _ => {
                self.permit(permission(kind), &id)?;
                self.order = (self.purpose != Purpose::DryRun).then_some((question, data));
            }
        }
        Ok((json!({}), Vec::new()))
    }

    /// A query that has to apply CDC changes itself reads the whole table.
    fn charge(&mut self, id: &TableId, scans: &[Scan]) -> ApiResult<()> {
        let mut bytes = 0;
        if !id.table.starts_with("INFORMATION_SCHEMA.") {
            let table = self.seen(id)?.table;
            let (sizes, has_changes) = (Sizes::now(&table)?, table.read()?.had_cdc);
            bytes = if has_changes && table.staleness() == 0 { sizes.total() } else { sizes.read_by(scans) };
        }
        self.bill.add(id, bytes);
        Ok(())
    }

    /// Whether the table takes a DML statement of this kind.
    fn admit_dml(&mut self, id: &TableId, kind: &str) -> ApiResult<()> {
        self.permit("bigquery.tables.updateData", id)?;
        let Seen { table, definition, .. } = self.seen(id)?;
        if definition.view.is_some() {
            return Err(ApiError::invalid_query(format!("DML over the view {id} is not supported")));
        }
        if self.purpose != Purpose::Tamper {
            table.access.lock().require_all_rows(self.member)?;
        }
        if self.purpose != Purpose::Tamper && kind != "INSERT" && table.read()?.had_cdc {
            let message = format!("{kind} is not supported on table {id}, because it has had UPSERT streams");
            return Err(ApiError::invalid_query(message));
        }
        Ok(())
    }

    /// Those of the columns that the caller reads as NULL. Fails if it may not read one at all.
    fn masked(&self, id: &TableId, fields: &[Field], used: &[usize]) -> ApiResult<Vec<usize>> {
        let mut masked = Vec::new();
        let columns = fields.iter().enumerate().filter(|_| self.purpose != Purpose::Tamper);
        for (column, field) in
            columns.filter(|(column, field)| !field.tags().is_empty() && used.contains(column))
        {
            match self.emulator.permissions.sight(self.member, field.tags()) {
                Sight::Clear => {}
                Sight::Masked => masked.push(column),
                Sight::Denied => return Err(field.denied(id)),
            }
        }
        Ok(masked)
    }

    fn read(&mut self, id: &TableId, question: &Json) -> ApiResult<(Json, Vec<u8>)> {
        let columns = parse::<Option<Vec<usize>>>(&question["columns"])?.unwrap_or_default();
        if let Some(view) = id.table.strip_prefix("INFORMATION_SCHEMA.") {
            let (fields, rows) = information::view(self.emulator, self.member, id, view)?;
            let rows = project(wire::items(&rows).enumerate(), &fields, &columns, &[])?;
            return Ok((json!({"fields": schema::to_json(&fields), "view": null}), rows));
        }
        let Seen { table, definition, .. } = match self.seen(id) {
            Err(_) if question["optional"] == true => return Ok((json!({"fields": null}), Vec::new())),
            seen => seen?,
        };
        if question["ask"] == "schema" {
            // The table of an ALTER TABLE is not read.
            if question["reads"] == true {
                self.permit("bigquery.tables.getData", id)?;
            }
            let fields = schema::to_json(&definition.fields);
            let access = table.access.lock();
            self.met_row_policies |= !access.policies.is_empty();
            let filter = access.filter(self.member).filter(|_| self.purpose != Purpose::Tamper);
            return Ok((
                json!({"fields": fields, "view": definition.view, "filter": filter, "partitioned_by": definition.partition_column}),
                Vec::new(),
            ));
        }
        let masked = self.masked(id, &definition.fields, &parse::<Vec<usize>>(&question["used"])?)?;
        let stale = table.baseline(self.emulator.clock.now()).filter(|_| self.purpose != Purpose::Tamper);
        let rows = match stale {
            Some(baseline) => {
                project(wire::items(&baseline.rows).enumerate(), &definition.fields, &columns, &masked)?
            }
            None => project(table.read()?.numbered(), &definition.fields, &columns, &masked)?,
        };
        Ok((json!({}), rows))
    }
}

fn permission(kind: &str) -> &'static str {
    match kind {
        "CREATE_VIEW" | "CREATE_TABLE" | "CREATE_TABLE_AS_SELECT" => "bigquery.tables.create",
        "CREATE_SCHEMA" => "bigquery.datasets.create",
        "DROP_TABLE" | "DROP_VIEW" => "bigquery.tables.delete",
        "ALTER_TABLE" => "bigquery.tables.update",
        "CREATE_TABLE_FUNCTION" => "bigquery.routines.create",
        "DROP_TABLE_FUNCTION" => "bigquery.routines.delete",
        "CREATE_ROW_ACCESS_POLICY" => "bigquery.rowAccessPolicies.create",
        "GRANT" => "bigquery.datasets.update",
        _ => "bigquery.tables.updateData",
    }
}

/// The rows, cut down to the given columns. The column after the last is the row's number.
fn project<'a>(
    rows: impl Iterator<Item = (usize, &'a [u8])>,
    fields: &[Field],
    columns: &[usize],
    masked: &[usize],
) -> ApiResult<Vec<u8>> {
    let wanted: Vec<bool> = (0..fields.len()).map(|column| columns.contains(&column)).collect();
    let is_numbered = columns.contains(&fields.len());
    let (mut list, mut projected) = (Vec::new(), Vec::new());
    for (number, row) in rows {
        projected.clear();
        let mut cells = wire::items(row);
        for (column, (field, wanted)) in fields.iter().zip(&wanted).enumerate() {
            let stored = cells.next().filter(|_| !masked.contains(&column)).unwrap_or_default();
            if !wanted {
                continue;
            }
            if field.kind == Type::Record || (stored.is_empty() && field.is(Mode::Repeated)) {
                let mut cell = Cell::decode(stored).map_err(ApiError::internal)?;
                widen(&mut cell, field);
                wire::push_item(&mut projected, &cell.encode_to_vec());
            } else {
                wire::push_item(&mut projected, stored);
            }
        }
        if is_numbered {
            wire::push_item(&mut projected, &Cell::from(Value::Integer(number as i64)).encode_to_vec());
        }
        wire::push_item(&mut list, &projected);
    }
    Ok(list)
}

/// Gives a value the fields that were added to its column after it was stored.
fn widen(cell: &mut Cell, field: &Field) {
    match &mut cell.value {
        None if field.is(Mode::Repeated) => cell.value = Some(Value::Array(Cells::default())),
        Some(Value::Array(array)) => array.cells.iter_mut().for_each(|element| widen(element, field)),
        Some(Value::Record(record)) => {
            record.cells.resize(field.fields.len(), Cell::default());
            record.cells.iter_mut().zip(&field.fields).for_each(|(cell, field)| widen(cell, field));
        }
        _ => {}
    }
}
