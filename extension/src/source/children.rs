//! What tells the rows of a table with inheritance children apart.
//!
//! No index spans a parent and its children, so `tableoid` joins the parent's key. That is enough for a
//! child that has the same key. One without can repeat a key, and does not say which row it updates or
//! deletes. A history with such a child has no key. A mirror must have one, so it numbers that
//! child's rows in the column [`ROW_NUMBER`]: a copied row by its place, and a later one by its insert.

use bq_cdc_protocol::schema::{ROW_NUMBER, Schema};

use super::identity::{self, names};
use super::refusal::{NOT_IN_PREREQUISITE_STATE, Refusal};
use crate::pg::relation::Relation;
use crate::pg::{catalog, text};

/// Whether the child holds each key once, and logs it with every delete and key change.
pub fn has_key(child: &Relation, key: &[String]) -> bool {
    own_key(child).is_some_and(|own| own.iter().all(|name| key.contains(name))) && identity::logs(child, key)
}

/// The columns of its replica identity's index, or else of its primary key. Unlike other unique indexes,
/// these change only under a lock that keeps writers out.
pub fn own_key(child: &Relation) -> Option<Vec<String>> {
    let uses_index = child.identity() == b'i';
    let is_it = |index: &catalog::UniqueIndex| {
        index.immediate && if uses_index { index.replica_identity } else { index.primary }
    };
    let index = catalog::unique_indexes(child.oid()).into_iter().find(is_it)?;
    Some(names(&child.attributes(), &index.attnums))
}

/// The source's own columns in the schema's key.
pub fn key_names(schema: &Schema) -> Vec<String> {
    let key = schema.columns.iter().filter(|column| column.attnum > 0 && schema.key.contains(&column.attnum));
    key.map(|column| column.name.clone()).collect()
}

/// Whether this part of the table `root` has its rows numbered.
pub fn is_numbered(root: u32, schema: &Schema, leaf: &Relation) -> bool {
    schema.key.contains(&ROW_NUMBER) && leaf.oid() != root && !has_key(leaf, &key_names(schema))
}

/// Postgres before 18 lets a child drop the NOT NULL that it has inherited.
pub fn check_not_null(child: &Relation, key: &[String]) -> Result<(), Refusal> {
    let nullable =
        child.attributes().into_iter().find(|column| key.contains(&column.name) && !column.not_null);
    nullable.map_or(Ok(()), |column| {
        let name = child.qualified_name();
        Err(Refusal {
            sqlstate: NOT_IN_PREREQUISITE_STATE,
            detail: format!("Column \"{}\" of its key can be NULL in its child {name}.", column.name),
            hint: format!("Run: ALTER TABLE {name} ALTER {} SET NOT NULL;", text::quote(&column.name)),
        })
    })
}

/// The statements after which the child [`has_key`].
pub fn give_key(child: &Relation, key: &[String]) -> String {
    let columns = key.iter().map(|name| text::quote(name)).collect::<Vec<_>>().join(", ");
    let name = child.qualified_name();
    if child.identity() == b'd' && !catalog::unique_indexes(child.oid()).iter().any(|index| index.primary) {
        return format!("ALTER TABLE {name} ADD PRIMARY KEY ({columns});");
    }
    let index = format!("parents_key_{}", child.oid());
    format!(
        "CREATE UNIQUE INDEX {index} ON {name} ({columns}); ALTER TABLE {name} REPLICA IDENTITY USING INDEX {index};"
    )
}
