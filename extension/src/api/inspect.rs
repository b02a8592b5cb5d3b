//! Whether and how a table can be replicated with some options. It runs in users' sessions.

use std::collections::BTreeMap;

use bq_cdc_protocol::message::{Problem, WriteMode};
use bq_cdc_protocol::names;
use bq_cdc_protocol::schema::Column;
use bq_cdc_protocol::types::Type;
use serde::{Deserialize, Serialize};

use crate::pg::filter;
use crate::pg::relation::{Attribute, Lock, Relation};
use crate::source::describe::{self, Refusal, Table};
use crate::source::filter::unusable;
use crate::source::{filter_names, rights, selection};
use crate::store::options::{Filter, Hidden, Options, Override, Treatment};

const INVALID_PARAMETER: &str = "22023";
const MAX_FILTER_BYTES: usize = 64 << 10;

/// The arguments of `add_table` and `alter_table` that are checked here.
#[derive(Deserialize)]
pub struct Request {
    write_mode: WriteMode,
    /// Whether a history is to be compacted.
    needs_key: bool,
    bq_name: Option<String>,
    column_types: Option<BTreeMap<String, String>>,
    columns: Option<Vec<String>>,
    exclude_columns: Option<Vec<String>>,
    row_filter: Option<String>,
    mask: Option<BTreeMap<String, String>>,
    #[serde(default)]
    reset: Vec<String>,
    /// What holds where nothing is given or reset.
    kept: Options,
}

#[derive(Default, Serialize)]
pub struct Inspection {
    refusal: Option<Refusal>,
    warnings: Vec<Problem>,
    bq_name: String,
    key: Vec<i16>,
    columns: Vec<Column>,
    overrides: Vec<Override>,
    selection: Chosen,
    /// Whether the table as it is now gives other rows or values than under the kept options.
    sends_other: bool,
}

/// `bq_cdc.source_tables.selection`.
#[derive(Default, Serialize)]
struct Chosen {
    columns: Option<Vec<i16>>,
    hidden: Vec<Hidden>,
    filter: Option<Filter>,
}

/// Why `options.added_by` may not read what the table sends.
pub fn unreadable(relation: u32, options: &Options) -> Option<Refusal> {
    let _lock = Lock::wait_for(relation);
    Relation::open(relation)
        .map_or(Some(Refusal::dropped()), |root| rights::check_reader(&root, options).err())
}

pub fn inspect(relation: u32, request: &Request) -> Inspection {
    let _lock = Lock::wait_for(relation);
    let mut inspection = Inspection::default();
    inspection.refusal = fill(&mut inspection, relation, request).err();
    inspection
}

/// As far as it gets, so that a table which only lacks a key is still described.
fn fill(found: &mut Inspection, relation: u32, request: &Request) -> Result<(), Refusal> {
    let is_polled = request.kept.polled_key.is_some();
    let table = if is_polled { Table::open_polled(relation) } else { Table::open(relation) }?;
    let usual = names::table_name(&table.root.schema_name(), &table.root.name());
    if request.bq_name.as_ref().is_some_and(|name| !names::is_table_name(name)) {
        let limit = names::MAX_TABLE_NAME_BYTES;
        return Err(invalid(
            format!(
                "bq_name must have 1 to {limit} bytes of letters, digits, underscores, dashes and spaces."
            ),
            format!("Leave it out, or give another: bq_name => '{usual}'"),
        ));
    }
    found.bq_name = request.bq_name.clone().unwrap_or(usual);
    let options = Resolver { root: &table.root, attributes: table.root.attributes() }.options(request)?;
    selection::check_options(&table, &options)?;

    found.columns = describe::columns(&table.root, &options);
    found.key = table.key(&options).unwrap_or_default();
    found.warnings = table.warnings(&options);
    let filter = |options: &Options| {
        options.filter.as_ref().map(|filter| (filter_names::current_text(filter), filter.columns.clone()))
    };
    found.sends_other = found.columns != describe::columns(&table.root, &request.kept)
        || filter(&options) != filter(&request.kept);
    let needs_key = request.needs_key || request.write_mode == WriteMode::CurrentState && !is_polled;
    let keyless = table.key(&options).err().filter(|_| needs_key);
    let Options { overrides, columns, hidden, filter, .. } = options;
    (found.overrides, found.selection) = (overrides, Chosen { columns, hidden, filter });
    match keyless {
        Some(refusal) if request.needs_key => Err(Refusal {
            detail: "compact_every, partition_by and cluster_by are for a history's compacted table, \
                     which needs a key that is not deferrable and that the replica identity covers."
                .into(),
            hint: "Give the table such a key, or leave these options out.".into(),
            ..refusal
        }),
        keyless => keyless.map_or(Ok(()), Err),
    }
}

fn invalid(detail: impl Into<String>, hint: impl Into<String>) -> Refusal {
    Refusal { sqlstate: INVALID_PARAMETER, detail: detail.into(), hint: hint.into() }
}

/// Turns the names in a request into columns.
struct Resolver<'a> {
    root: &'a Relation,
    attributes: Vec<Attribute>,
}

impl Resolver<'_> {
    fn options(&self, request: &Request) -> Result<Options, Refusal> {
        let mut options = request.kept.clone();
        let is_replaced =
            |name: &str, is_given: bool| is_given || request.reset.iter().any(|reset| reset == name);
        if is_replaced("column_types", request.column_types.is_some()) {
            let wanted = request.column_types.iter().flatten();
            options.overrides =
                wanted.map(|(name, wanted)| self.retype(name, wanted)).collect::<Result<_, _>>()?;
        }
        if is_replaced("columns", request.columns.is_some()) {
            options.columns = request.columns.as_ref().map(|names| self.attnums(names)).transpose()?;
        }
        if is_replaced("exclude_columns", request.exclude_columns.is_some()) {
            options.hidden.retain(|hidden| hidden.treatment != Treatment::Exclude);
            for name in request.exclude_columns.iter().flatten() {
                options.hidden.push(self.hide("exclude_columns", name, Treatment::Exclude)?);
            }
        }
        if is_replaced("mask", request.mask.is_some()) {
            options.hidden.retain(|hidden| hidden.treatment == Treatment::Exclude);
            for (name, mask) in request.mask.iter().flatten() {
                options.hidden.push(self.mask(name, mask)?);
            }
        }
        options.hidden.sort_by_key(|hidden| (hidden.attnum, hidden.treatment));
        if is_replaced("row_filter", request.row_filter.is_some()) {
            options.filter =
                request.row_filter.as_ref().map(|text| self.filter(text, options.added_by)).transpose()?;
        }
        self.check_together(&options).map(|()| options)
    }

    fn find(&self, option: &str, name: &str) -> Result<&Attribute, Refusal> {
        self.attributes.iter().find(|attribute| attribute.name == name).ok_or_else(|| Refusal {
            sqlstate: "42703",
            detail: format!("{option} names the column \"{name:.100}\", which it does not have."),
            hint: format!(
                "Spell it as Postgres stores it. To list the columns, run: \\d {}",
                self.root.qualified_name()
            ),
        })
    }

    fn attnums(&self, names: &[String]) -> Result<Vec<i16>, Refusal> {
        let attnums = names.iter().map(|name| Ok(self.find("columns", name)?.attnum));
        Ok(attnums.collect::<Result<std::collections::BTreeSet<_>, Refusal>>()?.into_iter().collect())
    }

    fn retype(&self, name: &str, wanted: &str) -> Result<Override, Refusal> {
        let attribute = self.find("column_types", name)?;
        let choices = Type::choices(attribute.kind());
        let bq_type = choices.iter().find(|choice| choice.is_named(wanted)).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|choice| choice.name()).collect();
            Refusal {
                sqlstate: "42804",
                detail: format!("Its column \"{name}\" cannot be {wanted:.100} in BigQuery."),
                hint: format!("Choose one of: {}.", names.join(", ")),
            }
        })?;
        Ok(Override { attnum: attribute.attnum, name: name.into(), bq_type: *bq_type })
    }

    fn hide(&self, option: &str, name: &str, treatment: Treatment) -> Result<Hidden, Refusal> {
        Ok(Hidden { attnum: self.find(option, name)?.attnum, name: name.into(), treatment })
    }

    fn mask(&self, name: &str, mask: &str) -> Result<Hidden, Refusal> {
        match mask {
            "sha256" => self.hide("mask", name, Treatment::Sha256),
            "null" => self.hide("mask", name, Treatment::Null),
            _ => Err(invalid(format!("There is no mask \"{mask:.100}\"."), "Choose \"sha256\" or \"null\".")),
        }
    }

    fn filter(&self, text: &str, author: u32) -> Result<Filter, Refusal> {
        if text.len() > MAX_FILTER_BYTES {
            let detail = format!("A row filter may have up to {MAX_FILTER_BYTES} bytes.");
            return Err(invalid(detail, "Keep the verdict in a column, and filter by that."));
        }
        let (expression, columns) = filter::normalize(text, self.root, author).map_err(unusable)?;
        Ok(Filter { text: text.into(), expression, columns, author, id: 0, objects: Vec::new() })
    }

    fn check_together(&self, options: &Options) -> Result<(), Refusal> {
        let treatment = |attribute: &Attribute| options.treatment(attribute.attnum, &attribute.name);
        let is_retyped = |attribute: &&Attribute| {
            options
                .overrides
                .iter()
                .any(|chosen| chosen.attnum == attribute.attnum && chosen.bq_type != Type::String)
        };
        if options.columns.is_some()
            && options.hidden.iter().any(|hidden| hidden.treatment == Treatment::Exclude)
        {
            Err(invalid(
                "columns and exclude_columns do not go together: one leaves out new columns, and the other sends them.",
                "Give one of them. With alter_table, name the other in reset.",
            ))
        } else if !self.attributes.is_empty()
            && !self.attributes.iter().any(|attribute| treatment(attribute).is_read())
        {
            Err(invalid("These options leave no value to send.", "Send at least one column."))
        } else if let Some(hashed) =
            self.attributes.iter().filter(is_retyped).find(|a| treatment(a) == Treatment::Sha256)
        {
            Err(invalid(
                format!("Its column \"{}\" is hashed, and a hash is a STRING.", hashed.name),
                "Leave the column out of column_types.",
            ))
        } else {
            Ok(())
        }
    }
}
