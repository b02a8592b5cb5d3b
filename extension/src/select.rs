//! Which of a table's rows and values leave Postgres, and on whose authority.
//!
//! Everything that reads rows for the sidecar goes through here or through the decoder's gate.

use bq_cdc_protocol::rows::{Action, EntryWriter};
use bq_cdc_protocol::schema::Schema;
use pgrx::PgSqlErrorCode;

use crate::choices::{Filter, Options};
use crate::describe::{self, NOT_IN_PREREQUISITE_STATE, Refusal, Table};
use crate::pg::filter::Predicate;
use crate::pg::relation::{Attribute, Relation};
use crate::pg::role::{self, Raised};
use crate::pg::row::{Origin, RowWriter, Tuple};
use crate::pg::text;

/// The SQLSTATE of a refusal that another try may not meet.
pub const COLUMNS_CHANGED: &str = "40001";
/// That of a filter which did not finish.
pub const TOO_SLOW: &str = "57014";

/// The plan for the stored rows of one relation. It must be made anew when that is invalidated.
pub struct Selection {
    pub schema: Schema,
    /// It masks, but does not filter.
    pub writer: RowWriter,
    sieve: Option<Sieve>,
}

impl Selection {
    /// `leaf` is the table itself or one of its partitions.
    pub fn new(table: &Table, options: &Options, leaf: &Relation) -> Result<Self, Refusal> {
        table.check_rights(options)?;
        let schema = table.schema(options);
        let writer = RowWriter::new(leaf, &schema, options, Origin::Heap).ok_or_else(|| Refusal {
            sqlstate: COLUMNS_CHANGED,
            detail: "Its columns changed while it was read.".into(),
            hint: "Try again.".into(),
        })?;
        let sieve =
            options.filter.as_ref().map(|filter| Sieve::new(&table.root, filter, leaf)).transpose()?;
        Ok(Self { schema, writer, sieve })
    }

    #[inline]
    pub fn passes(&mut self, leaf: &Relation, tuple: Option<Tuple>) -> Result<bool, Refusal> {
        self.sieve.as_mut().map_or(Ok(true), |sieve| sieve.passes(leaf, tuple, None))
    }

    /// Writes the row as an insert, if it passes the filter.
    #[inline]
    pub fn write(
        &mut self,
        out: &mut EntryWriter,
        leaf: &Relation,
        ordinal: u64,
        tuple: Option<Tuple>,
    ) -> Result<(), Refusal> {
        if self.passes(leaf, tuple)? {
            self.writer.write(out, leaf, (Action::Insert, ordinal), [None, tuple]);
        }
        Ok(())
    }
}

/// A row filter, for the tuples of one relation.
pub struct Sieve {
    predicate: Predicate,
    table: String,
}

impl Sieve {
    pub fn new(root: &Relation, filter: &Filter, leaf: &Relation) -> Result<Self, Refusal> {
        let (table, attributes) = (root.qualified_name(), leaf.attributes());
        let names = filter_columns(root, filter)?;
        let parameters =
            names.iter().filter_map(|name| attributes.iter().find(|attribute| attribute.name == *name));
        match Predicate::new(&filter.expression, parameters.collect(), filter.author) {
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
        self.predicate.passes(leaf, tuple, old).map_err(|code| {
            let condition = format!("{code:?}").trim_start_matches("ERRCODE_").to_lowercase();
            let (sqlstate, fault) = match code {
                PgSqlErrorCode::ERRCODE_QUERY_CANCELED => (
                    TOO_SLOW,
                    format!("was canceled, or took more than {} seconds,", role::WORKER_LIMIT_SECONDS),
                ),
                _ => ("22000", format!("raised {condition}")),
            };
            let detail = format!("Its row filter {fault} for a row.");
            Refusal { sqlstate, detail, hint: replace_filter(&self.table) }
        })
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
    let Some(name) = names.iter().find(|&name| !describe::logs(leaf, std::slice::from_ref(name))) else {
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

impl Table {
    pub fn check_rights(&self, options: &Options) -> Result<(), Refusal> {
        check_rights(&self.root, options)
    }

    /// Refuses options that the table no longer fits, or never did.
    pub fn check_options(&self, options: &Options) -> Result<(), Refusal> {
        self.check_rights(options)?;
        self.check_key_is_sent(options)?;
        let Some(filter) = &options.filter else { return Ok(()) };
        Sieve::new(&self.root, filter, &self.root)?;
        self.leaves.iter().try_for_each(|leaf| check_identity(&self.root, filter, leaf))
    }
}

/// Refuses unless the role that added the table, and its filter's author, may read what each gets to see.
pub fn check_rights(root: &Relation, options: &Options) -> Result<(), Refusal> {
    check_reader(root, options)?;
    let is_seen = |attribute: &Attribute| options.filters_by(attribute.attnum);
    options.filter.as_ref().map_or(Ok(()), |filter| check_role(root, filter.author, is_seen))
}

/// Refuses unless `options.added_by` may read every row, and each column that shows in what is sent.
pub fn check_reader(root: &Relation, options: &Options) -> Result<(), Refusal> {
    check_role(root, options.added_by, |Attribute { attnum, name, .. }| {
        options.treatment(*attnum, name).is_read()
            || options.filters_by(*attnum)
            || options.polled_cursor == Some(*attnum)
    })
}

fn check_role(root: &Relation, role: u32, is_seen: impl Fn(&Attribute) -> bool) -> Result<(), Refusal> {
    if role::is_superuser(role) {
        return Ok(());
    }
    let table = root.qualified_name();
    let refuse = |detail, hint| Err(Refusal { sqlstate: "42501", detail, hint });
    let Some(name) = role::name(role) else {
        let hint = format!(
            "To take it over, run this, with its row_filter again if it has one: SELECT bq_cdc.alter_table({});",
            text::literal(&table)
        );
        return refuse("The role that added it, or wrote its row filter, has been dropped.".into(), hint);
    };
    let is_barred =
        |column: &Attribute| is_seen(column) && !role::may_select(role, root, Some(column.attnum));
    if !role::may_use_schema(role, root) {
        let schema = text::quote(&root.schema_name());
        refuse(
            format!("Role {name} may not use schema {schema}."),
            format!("Run: GRANT USAGE ON SCHEMA {schema} TO {name};"),
        )
    } else if !role::may_select(role, root, None)
        && let Some(column) = root.attributes().into_iter().find(is_barred)
    {
        refuse(
            format!("Role {name} may not read its column \"{}\".", column.name),
            format!("Exclude the column, or run: GRANT SELECT ON {table} TO {name};"),
        )
    } else if role::is_under_row_security(role, root) {
        refuse(
            format!(
                "Row-level security may hide rows of it from role {name}, and replication would show them."
            ),
            format!(
                "Leave the table to a role that is not subject to it, or run: ALTER ROLE {name} BYPASSRLS;"
            ),
        )
    } else {
        Ok(())
    }
}
