//! Whether a rewrite has changed what a table sends.

use bq_cdc_protocol::schema::{Column, HASHED, Kind, NULLED};
use bq_cdc_protocol::types::Type;

use super::describe;
use crate::pg::catalog;
use crate::pg::relation::Relation;
use crate::pg::rewrite::Effect;
use crate::store::Options;

/// `effects` are by the attnums of `leaf`. A change of type that BigQuery must follow shows in the schema.
pub fn is_harmless(root: &Relation, options: &Options, leaf: &Relation, effects: &[(i16, Effect)]) -> bool {
    let (own, shared) = (leaf.attributes(), root.attributes());
    let sent = describe::columns(root, options);
    effects.iter().all(|&(attnum, effect)| {
        let name = own.iter().find(|attribute| attribute.attnum == attnum).map(|attribute| &attribute.name);
        // A column that only a child has is not sent.
        shared.iter().filter(|attribute| Some(&attribute.name) == name).all(|attribute| {
            let may_be_key = || {
                catalog::unique_indexes(root.oid())
                    .iter()
                    .any(|index| index.attnums.contains(&attribute.attnum))
            };
            !options.filters_by(attribute.attnum)
                && sent.iter().find(|column| column.attnum == attribute.attnum).is_none_or(|column| {
                    column.kind == NULLED
                        || effect == Effect::Padded && ignores_zeros(column) && !may_be_key()
                })
        })
    })
}

/// Text shows them, and so does the exact text of a value that does not fit its type.
fn ignores_zeros(column: &Column) -> bool {
    column.kind == HASHED
        || matches!(column.kind, Kind::Numeric { .. })
            && [column.bq_type, column.kind.bq_type()] == [Type::Numeric; 2]
}
