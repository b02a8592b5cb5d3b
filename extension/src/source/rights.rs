//! Who may read what a table sends.

use std::cell::LazyCell;

use super::refusal::Refusal;
use crate::pg::relation::{Attribute, Relation};
use crate::pg::{role, text};
use crate::store::Options;

/// Refuses unless the role that added the table, and its filter's author, may read what each gets to see.
pub fn check_rights(root: &Relation, options: &Options) -> Result<(), Refusal> {
    check_reader(root, options)?;
    let is_seen = |attribute: &Attribute| options.filters_by(attribute.attnum);
    options.filter.as_ref().map_or(Ok(()), |filter| check_role(root, filter.author, is_seen))
}

/// Refuses unless `options.added_by` may read every row, and each column that shows in what is sent.
pub fn check_reader(root: &Relation, options: &Options) -> Result<(), Refusal> {
    let treatments = LazyCell::new(|| options.treatments(root));
    check_role(root, options.added_by, |attribute| {
        treatments.of(attribute).is_read()
            || options.filters_by(attribute.attnum)
            || options.polled_cursor() == Some(attribute.attnum)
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
        return refuse(
            "The role that added it, or wrote its row filter, has been dropped or was not restored.".into(),
            hint,
        );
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
