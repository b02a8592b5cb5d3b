//! What has to be remembered while the things that users set in BigQuery go from one object to the next.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Carrying {
    /// The table that a mirror's view shows, until the view has moved on.
    pub donor: Option<Donor>,
    /// The fields that rows leave empty, once no policy depends on them alone.
    #[serde(with = "opaque")]
    pub vacant: BTreeSet<String>,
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

/// Text from BigQuery is stored in hex, since the database's encoding may lack its characters.
pub(crate) mod opaque {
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
