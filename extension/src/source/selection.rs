//! Which of a table's stored rows and values leave Postgres.
//!
//! Everything that reads rows for the sidecar goes through here, except the decoder, which has to
//! choose among a table's present and former filters.

use bq_cdc_protocol::rows::{Action, EntryWriter};
use bq_cdc_protocol::schema::{NULLED, Schema};

use super::describe::Table;
use super::filter::{self, RowFilter};
use super::refusal::Refusal;
use super::{children, guard, rights};
use crate::pg::cell::{Cause, Origin};
use crate::pg::relation::Relation;
use crate::pg::row::{Fault, RowWriter, Tuple};
use crate::pg::text;
use crate::store::Options;

/// The SQLSTATE of a refusal that another try may not meet.
pub const COLUMNS_CHANGED: &str = "40001";

/// The plan for the stored rows of one relation. It is good for as long as that stays locked.
pub struct Selection {
    table: String,
    writer: RowWriter,
    filter: Option<RowFilter>,
}

impl Selection {
    /// `leaf` is the table itself or one of its parts.
    pub fn new(
        root: &Relation,
        schema: &Schema,
        options: &Options,
        leaf: &Relation,
    ) -> Result<Self, Refusal> {
        rights::check_rights(root, options)?;
        guard::check(root, leaf, options)?;
        let writer =
            RowWriter::new(leaf, schema, options.printing(), Origin::Heap).ok_or_else(|| Refusal {
                sqlstate: COLUMNS_CHANGED,
                detail: "Its columns changed while it was read.".into(),
                hint: "Try again.".into(),
            })?;
        let writer = writer.numbering(children::is_numbered(root.oid(), schema, leaf));
        let filter = options.filter.as_ref().map(|filter| RowFilter::new(root, filter, leaf)).transpose()?;
        Ok(Self { table: root.qualified_name(), writer, filter })
    }

    /// Writes NULL for every column outside the key.
    pub fn of_keys(root: &Relation, schema: &Schema, options: &Options) -> Result<Self, Refusal> {
        let mut keys = schema.clone();
        for column in keys.columns.iter_mut().filter(|column| !schema.key.contains(&column.attnum)) {
            column.kind = NULLED;
        }
        Self::new(root, &keys, options, root)
    }

    /// Whether a row may take long, however little comes of it.
    pub fn is_costly(&self) -> bool {
        self.filter.is_some() || self.writer.is_costly()
    }

    #[inline]
    pub fn passes(&mut self, leaf: &Relation, tuple: Option<Tuple>) -> Result<bool, Refusal> {
        self.filter.as_mut().map_or(Ok(true), |filter| filter.passes(leaf, tuple, None))
    }

    /// Writes the row with its masks, as an insert or a delete, whatever the filter says.
    #[inline]
    pub fn write(
        &mut self,
        out: &mut EntryWriter,
        leaf: &Relation,
        change: (Action, u64),
        tuple: Option<Tuple>,
    ) -> Result<(), Refusal> {
        let tuples = if change.0 == Action::Delete { [tuple, None] } else { [None, tuple] };
        self.writer.write(out, leaf, change, tuples).map_err(|fault| unwritable(&self.table, &fault))
    }
}

/// Why a row of the table cannot be sent. It never quotes the value.
#[cold]
pub fn unwritable(table: &str, Fault { column, cause }: &Fault) -> Refusal {
    let table = text::literal(table);
    let (sqlstate, detail, hint) = match cause {
        Cause::Raised(raised) => (
            "22000",
            format!(
                "A value of its column \"{column}\" cannot be turned into text: that raised {}.",
                raised.condition()
            ),
            format!(
                "Leave the column out with bq_cdc.alter_table. Or mend the value, and copy the table \
                 without the waiting changes: SELECT bq_cdc.resync({table});"
            ),
        ),
        Cause::Locked(relation) => (
            "55P03",
            format!(
                "It waits for an exclusive lock on the large values of its column \"{column}\", as VACUUM FULL or REINDEX holds."
            ),
            format!(
                "It goes on when that ends. To see who holds it, run: SELECT pid FROM pg_locks WHERE relation = {relation} AND granted;"
            ),
        ),
        Cause::NoSalt => (
            "55000",
            format!("Its column \"{column}\" is hashed, and this database has no salt."),
            format!(
                "Give it the earlier one with bq_cdc.set_salt. To make a new one, which gives other hashes, \
                 run: SELECT bq_cdc.alter_table({table});"
            ),
        ),
    };
    Refusal { sqlstate, detail, hint }
}

/// Refuses options that the table no longer fits, or never did.
pub fn check_options(table: &Table, options: &Options) -> Result<(), Refusal> {
    rights::check_rights(&table.root, options)?;
    guard::check(&table.root, &table.root, options)?;
    table.keys().check_key_is_sent(options)?;
    let Some(filter) = &options.filter else { return Ok(()) };
    RowFilter::new(&table.root, filter, &table.root)?;
    table.leaves.iter().try_for_each(|leaf| filter::check_identity(&table.root, filter, leaf))
}
