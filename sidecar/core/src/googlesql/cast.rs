//! A value of a column's earlier type, as one of its present type.

use bq_cdc_protocol::types::Type;

/// NULL where the value has no form in the new type. It never fails.
///
/// A plain cast to or from TIMESTAMP would use the default time zone of whichever project runs the query.
pub fn convert(value: String, from: Type, to: Type) -> String {
    use Type::{BigNumeric, Bool, Bytes, Date, DateTime, Float64, Int64, Json, Numeric, Time, Timestamp};
    match (from, to) {
        _ if from == to => value,
        (Json, Type::String) => format!("IF({value} IS NULL, NULL, TO_JSON_STRING({value}))"),
        (Type::String, Json) => format!("SAFE.PARSE_JSON({value}, wide_number_mode => 'round')"),
        // The first fails only if the text has a zone of its own.
        (Type::String, Timestamp) => {
            format!("IFNULL(SAFE.TIMESTAMP({value}, 'UTC'), SAFE_CAST({value} AS TIMESTAMP))")
        }
        (Timestamp, Type::String | Date | DateTime | Time) | (Date | DateTime, Timestamp) => {
            format!("{}({value}, 'UTC')", to.name())
        }
        (Type::String, _)
        | (_, Type::String)
        | (Int64 | Float64 | Numeric | BigNumeric, Int64 | Float64 | Numeric | BigNumeric)
        | (Date | DateTime, Date | DateTime)
        | (DateTime, Time)
        | (Bool, Int64)
        | (Int64, Bool) => format!("SAFE_CAST({value} AS {})", to.name()),
        (
            _,
            Bool | Int64 | Float64 | Numeric | BigNumeric | Bytes | Date | Time | DateTime | Timestamp | Json,
        ) => convert(convert(value, from, Type::String), Type::String, to),
    }
}
