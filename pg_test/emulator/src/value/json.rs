//! What becomes of JSON text in a JSON column: keys are sorted, the first of equal keys is kept, and a number
//! that fits no 64-bit integer is rounded to a float.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value as Json};

const MAX_DEPTH: usize = 500;

pub fn normalize(text: &str) -> Option<String> {
    let mut parser = serde_json::Deserializer::from_str(text);
    parser.disable_recursion_limit();
    let json = Level(0).deserialize(&mut parser).ok()?;
    parser.end().ok()?;
    Some(json.to_string())
}

#[derive(Clone, Copy)]
struct Level(usize);

impl Level {
    fn deeper<E: Error>(self) -> Result<Self, E> {
        if self.0 < MAX_DEPTH { Ok(Self(self.0 + 1)) } else { Err(E::custom("nested too deeply")) }
    }
}

impl<'de> DeserializeSeed<'de> for Level {
    type Value = Json;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Json, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Level {
    type Value = Json;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Json, E> {
        Ok(Json::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Json, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Json, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Json, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Json, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Json, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Json, A::Error> {
        let inner = self.deeper()?;
        std::iter::from_fn(|| source.next_element_seed(inner).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Json, A::Error> {
        let inner = self.deeper()?;
        let mut object = Map::new();
        while let Some(key) = source.next_key::<String>()? {
            let value = source.next_value_seed(inner)?;
            object.entry(key).or_insert(value);
        }
        object.sort_keys();
        Ok(object.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_duplicates_and_large_integers_are_lost() {
        assert_eq!(normalize(r#"{"b": 1, "a": [null], "b": 2}"#).unwrap(), r#"{"a":[null],"b":1}"#);
        assert_eq!(normalize("18446744073709551615").unwrap(), "18446744073709551615");
        assert_eq!(normalize("18446744073709551617"), normalize("18446744073709551616.0"));
    }

    #[test]
    fn depth_and_range_are_limited() {
        let nested = |depth| normalize(&("[".repeat(depth) + &"]".repeat(depth)));
        assert!(nested(500).is_some() && nested(501).is_none());
        assert!(normalize("1e309").is_none() && normalize("1 2").is_none());
    }
}
