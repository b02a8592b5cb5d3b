//! The protobuf message type that tells BigQuery how to read rows.

use std::collections::HashSet;

use bytes::Bytes;
use prost::Message;
use prost_types::field_descriptor_proto::{Label, Type};

/// An encoded proto2 message type. Cheap to clone.
#[derive(Clone, Debug, PartialEq)]
pub struct Descriptor {
    encoded: Bytes,
}

/// A column as it travels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WireField {
    pub name: String,
    pub wire: Wire,
    pub repeated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    Bool,
    Int32,
    Int64,
    Double,
    String,
    Bytes,
}

/// The type of this name in `prost_types` cannot hold the `column_name` option.
#[derive(Message)]
struct DescriptorProto {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    field: Vec<FieldDescriptorProto>,
}

#[derive(Message)]
struct FieldDescriptorProto {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int32, tag = "3")]
    number: i32,
    #[prost(int32, tag = "4")]
    label: i32,
    #[prost(int32, tag = "5")]
    field_type: i32,
    #[prost(message, optional, tag = "8")]
    options: Option<FieldOptions>,
}

#[derive(Message)]
struct FieldOptions {
    /// BigQuery's extension, for a column whose name no field can have.
    #[prost(string, tag = "454943157")]
    column_name: String,
}

impl Descriptor {
    /// Numbers the fields from 1, in order. None is required, so an absent one is NULL.
    pub fn new(fields: &[WireField]) -> Self {
        // BigQuery matches names without regard to case.
        let taken: HashSet<String> = fields.iter().map(|field| field.name.to_ascii_lowercase()).collect();
        let field = fields.iter().zip(1..).map(|(field, number)| describe(field, number, &taken)).collect();
        Self { encoded: DescriptorProto { name: "Row".to_owned(), field }.encode_to_vec().into() }
    }

    /// Of its columns.
    pub fn names(&self) -> Vec<String> {
        let fields = DescriptorProto::decode(self.encoded()).into_iter().flat_map(|message| message.field);
        fields.map(|field| field.options.map_or(field.name, |options| options.column_name)).collect()
    }

    /// The bytes of its `DescriptorProto`.
    pub fn encoded(&self) -> Bytes {
        self.encoded.clone()
    }
}

fn describe(field: &WireField, number: i32, taken: &HashSet<String>) -> FieldDescriptorProto {
    let (name, options) = if is_identifier(&field.name) {
        (field.name.clone(), None)
    } else {
        let mut placeholder = format!("column_{number}");
        while taken.contains(&placeholder) {
            placeholder.push('x');
        }
        (placeholder, Some(FieldOptions { column_name: field.name.clone() }))
    };
    let label = if field.repeated { Label::Repeated } else { Label::Optional };
    let field_type = match field.wire {
        Wire::Bool => Type::Bool,
        Wire::Int32 => Type::Int32,
        Wire::Int64 => Type::Int64,
        Wire::Double => Type::Double,
        Wire::String => Type::String,
        Wire::Bytes => Type::Bytes,
    };
    FieldDescriptorProto { name, number, label: label.into(), field_type: field_type.into(), options }
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}
