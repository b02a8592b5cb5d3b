//! A table's row filter: whether it can work, and why it has failed.

use pgrx::PgSqlErrorCode;

use super::filter_names;
use super::identity;
use super::refusal::{NOT_IN_PREREQUISITE_STATE, Refusal};
use crate::pg::error::Raised;
use crate::pg::filter::Predicate;
use crate::pg::relation::Relation;
use crate::pg::row::Tuple;
use crate::pg::watchdog::{self, Offence, Suspect};
use crate::pg::{settings, text};
use crate::store::SourceTable;
use crate::store::options::Filter;

/// A row filter, for the tuples of one relation.
pub struct RowFilter {
    predicate: Predicate,
    table: String,
}

impl RowFilter {
    pub fn new(root: &Relation, filter: &Filter, leaf: &Relation) -> Result<Self, Refusal> {
        let (table, attributes) = (root.qualified_name(), leaf.attributes());
        let names = filter_columns(root, filter)?;
        let parameters =
            names.iter().filter_map(|name| attributes.iter().find(|attribute| attribute.name == *name));
        let text = filter_names::current_text(filter).ok_or_else(|| {
            let message =
                "one of several functions or operators with a name in it was renamed, and it may mean either";
            Raised::new(PgSqlErrorCode::ERRCODE_AMBIGUOUS_FUNCTION, message)
        });
        match text.and_then(|text| Predicate::new(&text, parameters.collect(), filter.author)) {
            Ok(predicate) => Ok(Self { predicate, table }),
            Err(raised) => Err(Refusal { hint: replace_filter(&table), ..unusable(raised) }),
        }
    }

    /// `old` is the row before an update, if `tuple` is the one after.
    pub fn passes(
        &mut self,
        leaf: &Relation,
        tuple: Option<Tuple>,
        old: Option<Tuple>,
    ) -> Result<bool, Refusal> {
        self.predicate.passes(leaf, tuple, old).map_err(|raised| Refusal {
            sqlstate: "22000",
            detail: format!("Its row filter raised {} for a row.", raised.condition()),
            hint: replace_filter(&self.table),
        })
    }
}

/// For a worker that is about to read the table's rows: has its filter watched, unless that has just
/// ended another worker.
pub fn watch_copy(table: &SourceTable) -> Result<(), Refusal> {
    let Some(filter) = &table.options.filter else { return Ok(()) };
    watchdog::suspect(Suspect { table: table.id, filter: filter.id, change: None });
    let fault = table.faults.iter().find(|fault| fault.filter == filter.id && fault.from.is_none());
    fault.map_or(Ok(()), |fault| Err(offended(table.relation, fault.offence)))
}

/// Why a filter that has ended a worker is not called again.
pub fn offended(root: u32, offence: Offence) -> Refusal {
    let Some(root) = Relation::open(root) else { return Refusal::dropped() };
    let fault = match offence {
        Offence::TimedOut => {
            format!("took more than bq_cdc.max_filter_time ({} ms)", settings::max_filter_time().as_millis())
        }
        Offence::TookXid => "wrote something, or took a transaction id,".into(),
        Offence::EndedWorker => "raised a fatal error".into(),
    };
    Refusal {
        sqlstate: "38000",
        detail: format!("Its row filter {fault} for a row."),
        hint: replace_filter(&root.qualified_name()),
    }
}

fn replace_filter(table: &str) -> String {
    format!(
        "Give it another filter: SELECT bq_cdc.alter_table({}, row_filter => '...');",
        text::literal(table)
    )
}

/// Why a filter cannot be parsed or planned. No row has come into that.
pub fn unusable(raised: Raised) -> Refusal {
    let sqlstate = match raised.code {
        PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE => "42501",
        PgSqlErrorCode::ERRCODE_SYNTAX_ERROR => "42601",
        PgSqlErrorCode::ERRCODE_UNDEFINED_COLUMN => "42703",
        PgSqlErrorCode::ERRCODE_UNDEFINED_FUNCTION => "42883",
        _ => "42P17",
    };
    let cause = text::storable(&raised.message.replace("index predicate", "row filter"));
    let hint = "Write one immutable condition on the table's columns, as in row_filter => $$region = 'eu'$$. \
                Qualify functions that are not on your default search_path.";
    Refusal { sqlstate, detail: format!("Its row filter cannot be used: {cause}."), hint: hint.into() }
}

/// The present names of the filter's parameters.
fn filter_columns(root: &Relation, filter: &Filter) -> Result<Vec<String>, Refusal> {
    let attributes = root.attributes();
    let name = |&attnum: &i16| attributes.iter().find(|a| a.attnum == attnum).map(|a| a.name.clone());
    filter.columns.iter().map(name).collect::<Option<_>>().ok_or_else(|| Refusal {
        sqlstate: "42703",
        detail: "Its row filter uses a column that has been dropped.".into(),
        hint: replace_filter(&root.qualified_name()),
    })
}

/// Refuses a filter that cannot judge the old rows which the leaf's updates and deletes log.
pub fn check_identity(root: &Relation, filter: &Filter, leaf: &Relation) -> Result<(), Refusal> {
    let names = filter_columns(root, filter)?;
    let Some(name) = names.iter().find(|&name| !identity::logs(leaf, std::slice::from_ref(name))) else {
        return Ok(());
    };
    let leaf = leaf.qualified_name();
    Err(Refusal {
        sqlstate: NOT_IN_PREREQUISITE_STATE,
        detail: format!(
            "The replica identity of {leaf} does not cover column \"{name}\" of its row filter, \
             so updates and deletes would not say whether the old row had passed it."
        ),
        hint: format!("Filter by the key alone, or run: ALTER TABLE {leaf} REPLICA IDENTITY FULL;"),
    })
}
