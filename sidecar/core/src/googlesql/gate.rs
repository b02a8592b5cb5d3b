//! Makes a view fail where it could give only part of the rows.

use bq_cdc_bigquery_types::quote_identifier;

pub const NO_COPY: &str = "'bq_cdc has not finished the first copy of this table'";
pub const EXPOSED: &str =
    "'bq_cdc cannot give the kept rows of this table its tags or policies. bq_cdc.problems says why'";

/// A query with these columns that has no rows if `is_whole` gives TRUE, and otherwise fails. `is_whole` is a FROM
/// item with one row, and a column `_etl_whole`. `message` is GoogleSQL for the error.
///
/// Each column depends on it too, so that a condition on one cannot rule the query out unevaluated.
pub fn query<'a>(columns: impl Iterator<Item = (&'a str, String)>, is_whole: &str, message: &str) -> String {
    let item = |(name, type_name): (&str, String)| {
        format!("IF(_etl_gate, CAST(NULL AS {type_name}), NULL) AS {}", quote_identifier(name))
    };
    format!(
        "SELECT {}
FROM (SELECT IF(_etl_whole, FALSE, ERROR({message})) AS _etl_gate
  FROM {is_whole})
WHERE _etl_gate",
        columns.map(item).collect::<Vec<_>>().join(", ")
    )
}
