//! The BigQuery type of each kind of column, and which others a user may ask for.

use serde::{Deserialize, Serialize};

use crate::schema::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Type {
    Bool,
    Int64,
    Float64,
    Numeric,
    BigNumeric,
    String,
    Bytes,
    Date,
    Time,
    DateTime,
    Timestamp,
    Json,
}

impl Type {
    /// The type that a column gets unless it is overridden.
    pub fn of(kind: Kind) -> Self {
        match kind {
            Kind::Bool => Type::Bool,
            Kind::Int2 | Kind::Int4 | Kind::Int8 => Type::Int64,
            Kind::Float4 | Kind::Float8 => Type::Float64,
            Kind::Numeric { bounds: Some((precision, scale)) } if scale <= 9 && precision - scale <= 29 => {
                Type::Numeric
            }
            Kind::Numeric { .. } => Type::BigNumeric,
            Kind::Money { scale: ..=9 } => Type::Numeric,
            Kind::Money { .. } => Type::BigNumeric,
            Kind::Text | Kind::Uuid | Kind::Other { .. } => Type::String,
            Kind::Bytea => Type::Bytes,
            Kind::Date => Type::Date,
            Kind::Time => Type::Time,
            Kind::Timestamp => Type::DateTime,
            Kind::Timestamptz => Type::Timestamp,
            // BigQuery's ARRAY has no NULL, no NULL elements and one dimension.
            Kind::Json | Kind::Array { .. } => Type::Json,
        }
    }

    /// Every type that a column of this kind can have. STRING is Postgres's own text.
    pub fn choices(kind: Kind) -> Vec<Self> {
        let others: &[_] = match kind {
            Kind::Int2 | Kind::Int4 | Kind::Int8 | Kind::Numeric { .. } | Kind::Money { .. } => {
                &[Type::Int64, Type::Numeric, Type::BigNumeric, Type::Float64]
            }
            Kind::Text | Kind::Uuid => &[Type::Bytes],
            Kind::Timestamp | Kind::Timestamptz => &[Type::DateTime, Type::Timestamp],
            _ => &[],
        };
        let usual = Self::of(kind);
        std::iter::once(usual)
            .chain(others.iter().copied().chain([Type::String]).filter(|&other| other != usual))
            .collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Type::Bool => "BOOL",
            Type::Int64 => "INT64",
            Type::Float64 => "FLOAT64",
            Type::Numeric => "NUMERIC",
            Type::BigNumeric => "BIGNUMERIC",
            Type::String => "STRING",
            Type::Bytes => "BYTES",
            Type::Date => "DATE",
            Type::Time => "TIME",
            Type::DateTime => "DATETIME",
            Type::Timestamp => "TIMESTAMP",
            Type::Json => "JSON",
        }
    }

    /// Also by the older names that BigQuery's console shows.
    pub fn is_named(self, name: &str) -> bool {
        let older = match self {
            Type::Bool => "BOOLEAN",
            Type::Int64 => "INTEGER",
            Type::Float64 => "FLOAT",
            other => other.name(),
        };
        [self.name(), older].iter().any(|own| own.eq_ignore_ascii_case(name.trim()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numeric_is_as_wide_as_its_declaration_needs() {
        let of = |bounds| Type::of(Kind::Numeric { bounds });
        assert_eq!([of(Some((38, 9))), of(Some((5, -3)))], [Type::Numeric; 2]);
        assert_eq!([of(Some((30, 0))), of(Some((12, 10))), of(None)], [Type::BigNumeric; 3]);
    }
}
