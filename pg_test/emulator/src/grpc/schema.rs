//! A table's schema in the form of the Storage Write API.

use super::api;
use crate::schema::{Field, Mode, Type};

pub fn table_schema(fields: &[Field]) -> api::TableSchema {
    use api::table_field_schema::{FieldElementType, Mode as ApiMode, Type as ApiType};
    let kind = |kind| {
        i32::from(match kind {
            Type::Boolean => ApiType::Bool,
            Type::Integer => ApiType::Int64,
            Type::Float => ApiType::Double,
            Type::String => ApiType::String,
            Type::Bytes => ApiType::Bytes,
            Type::Numeric => ApiType::Numeric,
            Type::BigNumeric => ApiType::Bignumeric,
            Type::Date => ApiType::Date,
            Type::Time => ApiType::Time,
            Type::DateTime => ApiType::Datetime,
            Type::Timestamp => ApiType::Timestamp,
            Type::Json => ApiType::Json,
            Type::Interval => ApiType::Interval,
            Type::Range => ApiType::Range,
            Type::Geography => ApiType::Geography,
            Type::Record => ApiType::Struct,
        })
    };
    let field = |field: &Field| api::TableFieldSchema {
        name: field.name.clone(),
        r#type: kind(field.kind),
        mode: i32::from(match field.mode {
            None | Some(Mode::Nullable) => ApiMode::Nullable,
            Some(Mode::Required) => ApiMode::Required,
            Some(Mode::Repeated) => ApiMode::Repeated,
        }),
        fields: table_schema(&field.fields).fields,
        description: field.description.clone().unwrap_or_default(),
        max_length: field.max_length.unwrap_or(0),
        precision: field.precision.unwrap_or(0),
        scale: field.scale.unwrap_or(0),
        range_element_type: field.range_element.map(|element| FieldElementType { r#type: kind(element) }),
        ..Default::default()
    };
    api::TableSchema { fields: fields.iter().map(field).collect() }
}
