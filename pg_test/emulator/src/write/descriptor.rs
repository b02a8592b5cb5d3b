//! Matches a writer's descriptor to a table's columns.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use prost::Message;
use prost_types::EnumDescriptorProto;
use prost_types::field_descriptor_proto::{Label, Type as Proto};
use tonic::Code;

use super::{Refusal, StorageErrorCode, convert};
use crate::definition::Definition;
use crate::names;
use crate::schema::{self, Field, Mode, Type};

const MAX_CDC_COLUMNS: usize = 2000;

// `prost_types` drops extensions, and `column_name` is one, so its parents are declared here.
#[derive(Message)]
struct Descriptor {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    fields: Vec<FieldDescriptor>,
    #[prost(message, repeated, tag = "3")]
    messages: Vec<Descriptor>,
    #[prost(message, repeated, tag = "4")]
    enums: Vec<EnumDescriptorProto>,
}

#[derive(Message)]
struct FieldDescriptor {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int32, tag = "3")]
    number: i32,
    #[prost(int32, tag = "4")]
    label: i32,
    #[prost(int32, tag = "5")]
    kind: i32,
    #[prost(string, tag = "6")]
    type_name: String,
    #[prost(message, optional, tag = "8")]
    options: Option<FieldOptions>,
    #[prost(bool, tag = "17")]
    proto3_optional: bool,
}

#[derive(Message)]
struct FieldOptions {
    #[prost(string, optional, tag = "454943157")]
    column_name: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Column(usize),
    ChangeType,
    Sequence,
}

pub enum Form {
    Scalar,
    Enum(HashMap<i32, String>),
    /// `Timestamp` or `Duration`.
    SecondsAndNanos,
    Nested(Layout),
}

pub struct Source {
    pub number: u64,
    pub proto: Proto,
    pub required: bool,
    pub target: Target,
    pub form: Form,
}

/// Where each field of one message goes.
pub struct Layout {
    /// Sorted by field number.
    pub sources: Vec<Source>,
    pub columns: Vec<Field>,
}

pub struct Binding {
    pub layout: Layout,
    pub definition: Arc<Definition>,
}

impl Binding {
    pub fn new(
        descriptor: &[u8],
        definition: Arc<Definition>,
        default_stream: bool,
    ) -> Result<Self, Refusal> {
        let root = Descriptor::decode(descriptor).map_err(|error| malformed(&error.to_string()))?;
        let mut types = Types::default();
        types.add("", &root)?;
        let layout = types.layout(&format!(".{}", root.name), &root, definition.fields.clone(), true)?;
        if layout.sources.iter().any(|source| !matches!(source.target, Target::Column(_))) {
            if !default_stream {
                return Err(Refusal::invalid("CDC is supported only on the default stream."));
            } else if definition.key.is_empty() {
                return Err(Refusal::invalid("CDC needs a table with a primary key."));
            } else if definition.fields.len() > MAX_CDC_COLUMNS {
                return Err(Refusal::invalid(format!(
                    "CDC allows at most {MAX_CDC_COLUMNS} top-level columns."
                )));
            }
        }
        Ok(Self { layout, definition })
    }
}

fn malformed(why: &str) -> Refusal {
    Refusal::invalid(format!("Invalid proto schema: {why}."))
}

#[derive(Clone, Copy)]
enum Declared<'a> {
    Message(&'a Descriptor),
    Enum(&'a EnumDescriptorProto),
}

/// The types declared inside the descriptor, by full name. Nothing else can be referred to.
#[derive(Default)]
struct Types<'a>(HashMap<String, Declared<'a>>);

impl<'a> Types<'a> {
    fn add(&mut self, scope: &str, message: &'a Descriptor) -> Result<(), Refusal> {
        if !names::is_identifier(&message.name) {
            return Err(malformed(&format!("{:?} is not a valid message name", message.name)));
        }
        let name = format!("{scope}.{}", message.name);
        self.0.extend(
            message.enums.iter().map(|item| (format!("{name}.{}", item.name()), Declared::Enum(item))),
        );
        message.messages.iter().try_for_each(|nested| self.add(&name, nested))?;
        self.0.insert(name, Declared::Message(message));
        Ok(())
    }

    fn find(&self, mut scope: &str, name: &str) -> Option<(&String, &Declared<'a>)> {
        if name.starts_with('.') {
            return self.0.get_key_value(name);
        }
        loop {
            if let Some(found) = self.0.get_key_value(&format!("{scope}.{name}")) {
                return Some(found);
            }
            scope = scope.rsplit_once('.')?.0;
        }
    }

    fn layout(
        &self,
        scope: &str,
        message: &Descriptor,
        columns: Vec<Field>,
        top: bool,
    ) -> Result<Layout, Refusal> {
        let (mut sources, mut extra) = (Vec::new(), Vec::new());
        let (mut numbers, mut field_names, mut column_names) =
            (HashSet::new(), HashSet::new(), HashSet::new());
        for field in &message.fields {
            let name = field
                .options
                .as_ref()
                .and_then(|options| options.column_name.as_ref())
                .unwrap_or(&field.name);
            if !names::is_identifier(&field.name) {
                return Err(malformed(&format!("{:?} is not a valid identifier", field.name)));
            } else if !(1..1 << 29).contains(&field.number) || (19_000..20_000).contains(&field.number) {
                return Err(malformed(&format!("field {name} has an invalid number")));
            } else if !(numbers.insert(field.number)
                && field_names.insert(&field.name)
                && column_names.insert(name.to_lowercase()))
            {
                return Err(malformed(&format!("the name or number of field {name} is used twice")));
            } else if field.proto3_optional {
                return Err(malformed(&format!(
                    "field {name} is proto3_optional, and rows are read as proto2"
                )));
            }
            let pseudo = Field::new(name, Type::String);
            let (target, column) = match schema::position(&columns, name) {
                Some(index) => (Target::Column(index), &columns[index]),
                None if top && name.eq_ignore_ascii_case("_CHANGE_TYPE") => (Target::ChangeType, &pseudo),
                None if top && name.eq_ignore_ascii_case("_CHANGE_SEQUENCE_NUMBER") => {
                    (Target::Sequence, &pseudo)
                }
                None => {
                    extra.push(name.as_str());
                    continue;
                }
            };
            let (proto, form) = self.form(scope, field, column)?;
            let required = field.label == Label::Required as i32;
            sources.push(Source { number: field.number as u64, proto, required, target, form });
        }
        if !extra.is_empty() {
            let message = format!(
                "Input schema has more fields than BigQuery schema, extra fields: '{}'",
                extra.join(",")
            );
            return Err(Refusal::new(
                Code::InvalidArgument,
                StorageErrorCode::SchemaMismatchExtraFields,
                message,
            ));
        }
        sources.sort_by_key(|source| source.number);
        Ok(Layout { sources, columns })
    }

    fn form(&self, scope: &str, field: &FieldDescriptor, column: &Field) -> Result<(Proto, Form), Refusal> {
        let mismatch = || {
            let proto = Proto::try_from(field.kind).map_or("unset", |proto| proto.as_str_name());
            Refusal::invalid(format!(
                "The proto field mismatched with BigQuery field at {}, the proto field type {proto}, \
                 BigQuery field type {:?}, mode {:?}.",
                column.name,
                column.kind,
                column.mode.unwrap_or(Mode::Nullable),
            ))
        };
        if (field.label == Label::Repeated as i32) != column.is(Mode::Repeated) {
            return Err(mismatch());
        }
        if field.type_name.is_empty() {
            let proto =
                Proto::try_from(field.kind).ok().filter(|proto| convert::accepts(column.kind, *proto));
            return Ok((proto.ok_or_else(mismatch)?, Form::Scalar));
        }
        let (name, declared) = self
            .find(scope, &field.type_name)
            .ok_or_else(|| malformed(&format!("{:?} is not defined in the descriptor", field.type_name)))?;
        let nested = |message, columns| {
            Ok((Proto::Message, Form::Nested(self.layout(name, message, columns, false)?)))
        };
        match (*declared, column.kind, column.range_element) {
            (Declared::Enum(declared), Type::Integer | Type::String, _) => {
                let values = declared.value.iter().map(|value| (value.number(), value.name().to_owned()));
                Ok((Proto::Enum, Form::Enum(values.collect())))
            }
            (Declared::Message(message), Type::Record, _) => nested(message, column.fields.clone()),
            (Declared::Message(message), Type::Range, Some(element)) => {
                nested(message, vec![Field::new("start", element), Field::new("end", element)])
            }
            (Declared::Message(message), Type::Timestamp | Type::Interval, _)
                if message
                    .fields
                    .iter()
                    .map(|f| (f.name.as_str(), f.number))
                    .eq([("seconds", 1), ("nanos", 2)]) =>
            {
                Ok((Proto::Message, Form::SecondsAndNanos))
            }
            _ => Err(mismatch()),
        }
    }
}
