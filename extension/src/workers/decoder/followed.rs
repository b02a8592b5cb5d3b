//! What the decoder knows of one table.

use bq_cdc_protocol::TableId;
use bq_cdc_protocol::intent::WriteMode;
use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::schema::Schema;

use super::filtering::{Filtering, Filters};
use crate::pg::relation::{Lock, Relation};
use crate::pg::{transaction, wal};
use crate::source::rights;
use crate::store::{FilterFault, Former, Options, SourceTable};

pub struct Followed {
    pub id: TableId,
    pub is_mirror: bool,
    pub options: Options,
    pub former: Vec<Former>,
    pub faults: Vec<FilterFault>,
    /// Here it could be read, so a right that was lacking at an earlier commit has been granted since.
    pub readable_at: Lsn,
    /// As last sent, unless it may have changed since.
    pub schema: Option<Schema>,
    /// The last transaction that made a re-copy necessary.
    pub recopied_in: Lsn,
    /// The last transaction that it could not get past.
    pub stopped_in: Lsn,
}

impl Followed {
    /// By their relation.
    pub fn all(tables: Vec<SourceTable>) -> Vec<(u32, Self)> {
        let now = wal::flushed();
        transaction::run(|| tables.into_iter().map(|table| (table.relation, Self::new(table, now))).collect())
    }

    fn new(
        SourceTable { id, relation, write_mode, options, former, faults, .. }: SourceTable,
        now: Lsn,
    ) -> Self {
        let is_readable = Lock::attempt(relation).is_some_and(|_lock| {
            Relation::open(relation).is_some_and(|root| rights::check_rights(&root, &options).is_ok())
        });
        Self {
            id,
            is_mirror: write_mode == WriteMode::CurrentState,
            options,
            former,
            faults,
            readable_at: if is_readable { now } else { Lsn(0) },
            schema: None,
            recopied_in: Lsn(0),
            stopped_in: Lsn(0),
        }
    }

    pub fn filters(&self) -> Filters<'_> {
        Filters {
            table: self.id,
            faults: &self.faults,
            former: &self.former,
            present: self.options.filter.as_ref(),
        }
    }

    /// By the catalog of the moment being decoded.
    pub fn filtering(&self, root: Relation, leaf: &Relation) -> Option<Box<Filtering>> {
        let (oid, denial) = (root.oid(), rights::check_rights(&root, &self.options).err());
        (denial.is_some() || self.filters().has_any())
            .then(|| Box::new(Filtering::new(oid, denial, self.filters().passing_over(leaf))))
    }
}
