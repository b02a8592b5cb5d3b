//! What a user has chosen about a table's rows and columns, as `bq_cdc._options` gives it. No I/O.
//!
//! Options go by attnum, and so stay with a column that is renamed.

use bq_cdc_protocol::types::Type;
use serde::{Deserialize, Serialize};

use crate::pg::catalog::ObjectKind;
use crate::pg::cell::Printing;

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Options {
    pub overrides: Vec<Override>,
    pub keep_detached: bool,
    /// If set, no other column is sent.
    pub columns: Option<Vec<i16>>,
    pub hidden: Vec<Hidden>,
    pub filter: Option<Filter>,
    /// The role whose rights the table is read with.
    pub added_by: u32,
    pub salt: Option<String>,
    /// Set for a source that is not followed in the WAL, even if it has no key.
    pub polled_key: Option<Vec<i16>>,
    pub polled_cursor: Option<i16>,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Override {
    pub attnum: i16,
    pub name: String,
    pub bq_type: Type,
}

/// A column that must not leave in clear.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Hidden {
    pub attnum: i16,
    /// As it was given. Any column that takes this name is hidden too: migrations replace columns that way.
    pub name: String,
    pub treatment: Treatment,
}

/// From the one that tells most to the one that tells least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Treatment {
    Clear,
    Sha256,
    Null,
    Exclude,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Filter {
    /// As the user wrote it, for display.
    pub text: String,
    /// With names qualified, constants in a fixed style, and `$n` for the nth of `columns`.
    pub expression: String,
    pub columns: Vec<i16>,
    /// The role that it runs as.
    #[serde(skip_serializing)]
    pub author: u32,
    /// Tells it from the table's other filters.
    #[serde(skip_serializing)]
    pub id: i32,
    /// What the names in `expression` meant when it was written.
    #[serde(skip_serializing)]
    pub objects: Vec<Object>,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct Object {
    pub kind: ObjectKind,
    pub oid: u32,
    /// As the expression has it. A label's is followed by `::` and its type's.
    pub name: String,
    /// For an enum, the table and the attnum of a column of the filter that had this type.
    pub column: Option<(u32, i16)>,
}

impl Treatment {
    /// Whether anything of the column's values is sent.
    pub fn is_read(self) -> bool {
        self <= Treatment::Sha256
    }
}

impl Options {
    pub fn treatment(&self, attnum: i16, name: &str) -> Treatment {
        if self.columns.as_ref().is_some_and(|columns| !columns.contains(&attnum)) {
            return Treatment::Exclude;
        }
        let hidden = self.hidden.iter().filter(|hidden| hidden.attnum == attnum || hidden.name == name);
        hidden.map(|hidden| hidden.treatment).max().unwrap_or(Treatment::Clear)
    }

    pub fn printing(&self) -> Printing<'_> {
        Printing { reader: self.added_by, salt: self.salt.as_deref() }
    }

    pub fn filters_by(&self, attnum: i16) -> bool {
        self.filter.as_ref().is_some_and(|filter| filter.columns.contains(&attnum))
    }
}
