//! What decides a table's rows and values in BigQuery, and can change while no row is written.

use bq_cdc_protocol::schema::Kind;
use bq_cdc_spec::Treatment;

use super::{filter_names, routines};
use crate::pg::catalog::ObjectKind;
use crate::pg::relation::Relation;
use crate::pg::types;
use crate::store::Options;

// Types go by their OIDs, which are far higher than these. A hashed column goes by its attnum.
const FILTER_COLUMNS: u32 = 2_000;
const FILTER_FUNCTIONS: u32 = 4_000;

/// See [`bq_cdc_protocol::schema::RelationInfo::type_fingerprints`].
pub fn of(root: &Relation, options: &Options) -> Vec<(u32, u32)> {
    let (mut read, treatments) = (root.attributes(), options.treatments(root));
    read.retain(|attribute| treatments.of(attribute).is_read() || options.filters_by(attribute.attnum));
    let mut found = types::fingerprints(read.iter());
    for attribute in &read {
        let (attnum, base) = (attribute.attnum.unsigned_abs().into(), types::printed_as(attribute));
        if treatments.of(attribute) == Treatment::Sha256 {
            // A hash is of the text, which is the same in every integer type.
            let is_integer = matches!(attribute.kind(), Kind::Int2 | Kind::Int4 | Kind::Int8);
            found.push((attnum, if is_integer { 0 } else { base }));
        }
        if options.filters_by(attribute.attnum) {
            let meaning = [base, attribute.collation()].map(u32::to_le_bytes);
            found.push((FILTER_COLUMNS + attnum, crc32fast::hash(meaning.as_flattened())));
        }
    }
    let named = routines(options);
    found.extend((FILTER_FUNCTIONS..).zip(named.iter().map(|(kind, name)| routines::digest(*kind, name))));
    found.sort_unstable();
    found
}

/// The users' functions and operators that its row filter names.
pub fn routines(options: &Options) -> Vec<(ObjectKind, String)> {
    options.filter.iter().flat_map(filter_names::routines).collect()
}
