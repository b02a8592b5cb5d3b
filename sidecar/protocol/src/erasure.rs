//! A request of `bq_cdc.erase`, as `bq_cdc._config` gives it.

use serde::{Deserialize, Serialize};

use crate::TableId;
use crate::intent::WriteMode;
use crate::schema::Kind;
use crate::types::Type;

/// Of one request.
pub const MAX_KEYS: usize = 10_000;
pub const MAX_VALUE_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Erasure {
    pub id: i64,
    pub table: TableId,
    /// The source lacked its rows at this time, in microseconds since 2000.
    pub requested_at: i64,
    /// The nth key has the nth value of each.
    pub columns: Vec<KeyColumn>,
    /// Where the table was written before it moved.
    pub places: Vec<Place>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyColumn {
    /// In Postgres, at the time of the request.
    pub name: String,
    /// `None` if the source has been swapped or restored since.
    pub attnum: Option<i16>,
    /// The values as the table sends them.
    pub sent: Form,
    /// The same values in clear if those are hashed, and hashed if those are in clear. They would tell what is hidden,
    /// so Postgres keeps them until the sidecar has found values of that form in BigQuery.
    pub other: Option<Form>,
    pub withholds_other: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Form {
    pub kind: Kind,
    pub bq_type: Type,
    /// Each is a [cell](crate::rows::Cell), in hex digits.
    pub cells: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub project: String,
    pub dataset: String,
    pub bq_name: String,
    pub write_mode: WriteMode,
    /// See [`crate::intent::TableIntent::source`].
    pub source: String,
}

/// A query has found none of a request's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confirmation {
    pub id: i64,
    /// The longest among the datasets that had them.
    pub time_travel_hours: i64,
}
