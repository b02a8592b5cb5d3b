//! Stored values.
//!
//! A row is kept in the wire form of GoogleSQL's `ValueProto`. That is compact, goes to the evaluator without
//! conversion, and lets table rows and query results share one renderer.

pub mod decimal;
pub mod json;
pub mod render;
pub mod time;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Cell {
    /// `None` is NULL.
    #[prost(oneof = "Value", tags = "2, 5, 7, 8, 9, 10, 13, 14, 16, 17, 18, 20, 21, 23, 24, 26")]
    pub value: Option<Value>,
}

/// A row, an array or a struct.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Cells {
    #[prost(message, repeated, tag = "1")]
    pub cells: Vec<Cell>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Value {
    #[prost(int64, tag = "2")]
    Integer(i64),
    #[prost(bool, tag = "5")]
    Boolean(bool),
    #[prost(double, tag = "7")]
    Float(f64),
    #[prost(string, tag = "8")]
    String(String),
    #[prost(bytes, tag = "9")]
    Bytes(Vec<u8>),
    #[prost(int32, tag = "10")]
    Date(i32),
    #[prost(message, tag = "13")]
    Array(Cells),
    #[prost(message, tag = "14")]
    Record(Cells),
    #[prost(message, tag = "16")]
    Timestamp(prost_types::Timestamp),
    #[prost(message, tag = "17")]
    DateTime(DateTime),
    /// Hour, minute and second bit-packed above 30 bits of nanoseconds.
    #[prost(int64, tag = "18")]
    Time(i64),
    #[prost(bytes, tag = "20")]
    Numeric(Vec<u8>),
    #[prost(bytes, tag = "21")]
    BigNumeric(Vec<u8>),
    #[prost(string, tag = "23")]
    Json(String),
    #[prost(bytes, tag = "24")]
    Interval(Vec<u8>),
    #[prost(message, tag = "26")]
    Range(Range),
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct DateTime {
    /// Year down to second, bit-packed.
    #[prost(int64, required, tag = "1")]
    pub seconds: i64,
    #[prost(int32, required, tag = "2")]
    pub nanos: i32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Range {
    #[prost(message, optional, boxed, tag = "1")]
    pub start: Option<Box<Cell>>,
    #[prost(message, optional, boxed, tag = "2")]
    pub end: Option<Box<Cell>>,
}

impl From<Value> for Cell {
    fn from(value: Value) -> Self {
        Self { value: Some(value) }
    }
}
