//! The BigQuery type of each kind of column, and which others a user may ask for.

pub use bq_cdc_spec::Type;
use bq_cdc_spec::{ColumnType, NativeType};

use crate::schema::{Column, Kind, Native};

impl Kind {
    /// The type that a column gets unless it is overridden.
    pub fn bq_type(self) -> Type {
        match self {
            Kind::Bool => Type::Bool,
            Kind::Int2 | Kind::Int4 | Kind::Int8 => Type::Int64,
            Kind::Float4 | Kind::Float8 => Type::Float64,
            Kind::Numeric { bounds: Some((precision, scale)) } if scale <= 9 && precision - scale <= 29 => {
                Type::Numeric
            }
            Kind::Numeric { .. } => Type::BigNumeric,
            Kind::Money { scale: ..=9 } => Type::Numeric,
            Kind::Money { .. } => Type::BigNumeric,
            Kind::Text | Kind::Char | Kind::Uuid | Kind::Other { .. } => Type::String,
            Kind::Bytea => Type::Bytes,
            Kind::Date => Type::Date,
            Kind::Time => Type::Time,
            Kind::Timestamp => Type::DateTime,
            Kind::Timestamptz => Type::Timestamp,
            // BigQuery's ARRAY has no NULL, no NULL elements and one dimension.
            Kind::Json | Kind::Array { .. } | Kind::Native(Native::Array { .. }) => Type::Json,
            Kind::Native(_) => Type::String,
        }
    }

    /// Every type that a column of this kind can have. STRING is Postgres's own text.
    pub fn bq_types(self) -> Vec<Type> {
        let others: &[_] = match self {
            Kind::Int2 | Kind::Int4 | Kind::Int8 | Kind::Numeric { .. } | Kind::Money { .. } => {
                &[Type::Int64, Type::Numeric, Type::BigNumeric, Type::Float64]
            }
            Kind::Text | Kind::Char | Kind::Uuid => &[Type::Bytes],
            Kind::Timestamp | Kind::Timestamptz => &[Type::DateTime, Type::Timestamp],
            _ => &[],
        };
        let usual = self.bq_type();
        std::iter::once(usual)
            .chain(others.iter().copied().chain([Type::String]).filter(|&other| other != usual))
            .collect()
    }
}

impl Native {
    pub fn choice(self) -> ColumnType {
        ColumnType::Native(match self {
            Self::Array { .. } | Self::Vector => NativeType::Array,
            Self::Interval => NativeType::Interval,
            Self::Geography { .. } => NativeType::Geography,
        })
    }

    /// The type of its elements, if it is an array.
    pub fn element(self) -> Option<Type> {
        match self {
            Self::Array { of, .. } => Some(of),
            Self::Vector => Some(Type::Float64),
            Self::Interval | Self::Geography { .. } => None,
        }
    }

    /// As GoogleSQL spells it.
    pub fn type_name(self) -> String {
        self.element().map_or(self.choice().name().into(), |of| format!("ARRAY<{}>", of.name()))
    }
}

impl Column {
    pub fn native(&self) -> Option<Native> {
        if let Kind::Native(native) = self.kind { Some(native) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numeric_is_as_wide_as_its_declaration_needs() {
        let of = |bounds| Kind::Numeric { bounds }.bq_type();
        assert_eq!([of(Some((38, 9))), of(Some((5, -3)))], [Type::Numeric; 2]);
        assert_eq!([of(Some((30, 0))), of(Some((12, 10))), of(None)], [Type::BigNumeric; 3]);
    }
}
