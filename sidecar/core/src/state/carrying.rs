//! What has to be remembered while the things that users set in BigQuery go from one object to the next.

use std::collections::BTreeMap;

use bq_cdc_bigquery_types::{Grants, RowPolicy, Table as Object};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Carrying {
    /// The table that a mirror's view shows, until the view has moved on.
    pub donor: Option<Donor>,
    /// By a history's new field, the fields that it continues. Row access policies may still name only those.
    pub unguarded: BTreeMap<String, Vec<String>>,
    /// Of tables that were deleted for this one to take their place, by the name that users know.
    #[serde(with = "opaque")]
    pub bequests: BTreeMap<String, Legacy>,
    /// By view and column, while a new query has cleared them.
    #[serde(with = "opaque")]
    pub descriptions: BTreeMap<String, BTreeMap<String, String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Donor {
    pub name: String,
    /// Each with its column's attnum.
    pub fields: Vec<(i16, String)>,
}

/// All that is set on a table that another is to replace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Legacy {
    pub name: String,
    #[serde(with = "resource")]
    pub table: Object,
    /// By field, its name in the mirror's view.
    pub aliases: BTreeMap<String, String>,
    pub policies: Vec<RowPolicy>,
    pub grants: Grants,
}

/// Text from BigQuery is stored in hex, since the database's encoding may lack its characters.
mod opaque {
    use serde::de::DeserializeOwned;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

    pub fn serialize<S: Serializer>(value: &impl Serialize, output: S) -> Result<S::Ok, S::Error> {
        const_hex::encode(serde_json::to_vec(value).map_err(ser::Error::custom)?).serialize(output)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: DeserializeOwned>(input: D) -> Result<T, D::Error> {
        let json = const_hex::decode(String::deserialize(input)?).map_err(de::Error::custom)?;
        serde_json::from_slice(&json).map_err(de::Error::custom)
    }
}

mod resource {
    use bq_cdc_bigquery_types::Table as Object;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
    use serde_json::Value;

    pub fn serialize<S: Serializer>(table: &Object, output: S) -> Result<S::Ok, S::Error> {
        table.to_json().serialize(output)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Object, D::Error> {
        Object::from_json(&Value::deserialize(input)?).map_err(de::Error::custom)
    }
}
