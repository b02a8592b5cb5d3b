//! A source table as Postgres describes it at one moment.

use serde::{Deserialize, Serialize};

use crate::types::Type;

/// The attnum of `tableoid`. A table with partitions or children has it after its columns, so that their rows can be found.
pub const TABLEOID: i16 = -6;
/// The name of that column, unless the table keeps detached partitions.
pub const PARTITION: &str = "_etl_partition";
/// The attnum of the column that tells a mirror's rows apart in a child without a key. Such a row has one
/// number in a copy and another as a change, so the table must be read under its generation's own snapshot.
pub const ROW_NUMBER: i16 = -1;

/// The kinds of masked columns. No type has these OIDs, so a mask that comes or goes is a change of type.
/// A hash travels as its hex digits.
pub const HASHED: Kind = Kind::Other { type_oid: 0 };
pub const NULLED: Kind = Kind::Other { type_oid: 1 };

/// The reason for a new copy when one of [`RelationInfo::type_fingerprints`] is another.
pub const TYPES_CHANGED: &str = "A type or a function that its values or its row filter depend on changed.";

/// How a column's values travel. Numbers are little-endian; times count from 2000, as in Postgres.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Bool,
    Int2,
    Int4,
    Int8,
    /// Its text, so that it becomes the double that prints the same: 0.1, not 0.10000000149.
    Float4,
    Float8,
    /// Postgres's stored form without its length word. `bounds` is the declared precision and scale.
    Numeric {
        bounds: Option<(i32, i32)>,
    },
    /// A count of the currency's smallest unit, which has `scale` fraction digits.
    Money {
        scale: u8,
    },
    Text,
    /// `char(n)`: text whose spaces at the end do not count.
    Char,
    Bytea,
    Uuid,
    Date,
    Time,
    Timestamp,
    Timestamptz,
    /// The text of a `json` or `jsonb` value.
    Json,
    /// The array's text output.
    Array {
        element: Element,
        delimiter: u8,
    },
    /// The type's text output.
    Other {
        type_oid: u32,
    },
    /// The same, for a column to which views give a type of BigQuery's own.
    Native(Native),
}

/// What such a column holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Native {
    /// It is stored as [`Kind::Array`] is. Its elements become values of the type `of`.
    Array {
        element: Element,
        delimiter: u8,
        of: Type,
    },
    /// Of pgvector.
    Vector,
    Interval,
    /// Of PostGIS. The edges of a `geometry` are straight on the map, and those of a `geography` on the globe.
    Geography {
        is_planar: bool,
    },
}

/// What the text of an array's element stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Element {
    Bool,
    /// An integer or a float.
    Number,
    Json,
    Text,
    Char,
}

impl Kind {
    /// The size of every value, or `None` if each is preceded by its length.
    pub fn width(self) -> Option<usize> {
        match self {
            Kind::Bool => Some(1),
            Kind::Int2 => Some(2),
            Kind::Int4 | Kind::Date => Some(4),
            Kind::Int8
            | Kind::Money { .. }
            | Kind::Float8
            | Kind::Time
            | Kind::Timestamp
            | Kind::Timestamptz => Some(8),
            Kind::Uuid => Some(16),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    /// Identifies the column across renames. A column added later has a higher number.
    pub attnum: i16,
    pub name: String,
    pub kind: Kind,
    pub bq_type: Type,
    /// The cell that rows older than the column show, if it was added with a constant default.
    pub missing: Option<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    /// In the order of a row's cells.
    pub columns: Vec<Column>,
    /// The highest attnum ever used, dropped columns included.
    pub last_attnum: i16,
    /// Attnums of a unique key that every delete and key change carries; empty if there is none.
    pub key: Vec<i16>,
    /// `pg_class.relreplident`.
    pub identity: char,
    /// Whether the server guarantees that text is UTF-8.
    pub utf8: bool,
}

impl Schema {
    pub fn column(&self, attnum: i16) -> Option<&Column> {
        self.columns.iter().find(|column| column.attnum == attnum)
    }

    /// Whether a row has the same key in a copy as in the stream, so that it can be sent again.
    pub fn has_stable_key(&self) -> bool {
        !self.key.is_empty() && !self.key.contains(&ROW_NUMBER)
    }

    /// Whether the source's key is unique only together with `tableoid`, since it has inheritance children.
    pub fn is_keyed_by_child(&self) -> bool {
        self.key.len() > 1 && self.key.contains(&TABLEOID)
    }
}

/// What else describes a table, and can change without any row being written.
///
/// These change under weak locks, so they are read only at a commit or a snapshot: in the middle
/// of a long transaction, decoding may show an older state than an earlier commit did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelationInfo {
    /// The table's OID. Zero if release 0.1.0 described it.
    #[serde(default)]
    pub root: u32,
    /// OIDs of the relations that hold the rows, in order.
    pub leaves: Vec<u32>,
    /// Their files.
    pub files: Vec<u32>,
    /// Of the last column that is sent.
    pub last_attnum: i16,
    /// By OID, a digest of each enum label and composite type that shows in the values' text. Under lower
    /// numbers, one of each hashed column's type, and of the row filter's columns and functions.
    #[serde(rename = "renderings")]
    pub type_fingerprints: Vec<(u32, u32)>,
    /// Each partition or child at any level, and a number that is another once it has been attached again.
    pub attachments: Vec<(u32, u32)>,
    /// By attnum, where zero is the table itself.
    pub comments: Vec<(i16, String)>,
}

/// A relation that holds rows, as a copy's snapshot found it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leaf {
    pub oid: u32,
    /// Its file. After a rewrite, the snapshot sees no rows in the new one and ctids mean nothing.
    pub file: u32,
    pub blocks: u32,
}

/// Whether an OID that is in both sorted lists has another value in the new one.
pub fn has_altered(old: &[(u32, u32)], new: &[(u32, u32)]) -> bool {
    new.iter()
        .any(|(oid, now)| old.binary_search_by_key(oid, |was| was.0).is_ok_and(|place| old[place].1 != *now))
}
