//! GoogleSQL that reads a history as the table that it records.
//!
//! The rows say which generation, key and place each has, so a query needs to be told only how
//! today's columns are stored. It stays right while copies begin, end and are abandoned.

mod base;
mod column;
mod erasure;
mod feed;
mod forgetting;
mod gaps;
mod lineage;
mod model;
mod moves;
mod present;
mod query;
mod retention;
mod screen;
mod selection;
mod versions;

use sha2::{Digest, Sha256};

pub use self::base::{GONE, NEW, OLD};
pub use self::column::Column;
pub use self::erasure::Erasing;
pub use self::lineage::Lineage;
pub use self::model::{AsOf, Model};
pub use self::screen::Screen;
pub use self::selection::Selection;

/// What follows a history's name in the names of its other objects.
pub const CURRENT: &str = "_current";
/// What `_current` of a compacted history reads. It can change where an authorized view cannot.
pub const BODY: &str = "_current__body";
pub const VERSIONS: &str = "_versions";
pub const COMPACTED: &str = "_compacted";
/// Of all its tables and views, those that read before those that they read.
pub const SUFFIXES: [&str; 5] = [VERSIONS, CURRENT, BODY, COMPACTED, ""];

/// A history's table functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    AsOf,
    Changes,
}

impl Function {
    pub const ALL: [Self; 2] = [Self::AsOf, Self::Changes];

    /// A function's name may have only 256 ASCII letters, digits and underscores, which a table's need not.
    pub fn name(self, bq_name: &str) -> String {
        let suffix = if self == Self::AsOf { "_as_of" } else { "_changes" };
        let fits = |c: char| c.is_ascii_alphanumeric() || c == '_';
        if bq_name.len() + suffix.len() <= 256 && bq_name.chars().all(fits) {
            return format!("{bq_name}{suffix}");
        }
        let mended: String = bq_name.chars().take(200).map(|c| if fits(c) { c } else { '_' }).collect();
        format!("{mended}_{}{suffix}", const_hex::encode(&Sha256::digest(bq_name)[..4]))
    }

    /// Each is a TIMESTAMP.
    pub fn arguments(self) -> &'static [&'static str] {
        match self {
            Self::AsOf => &[model::AS_OF_ARGUMENT],
            Self::Changes => &[feed::AFTER, feed::THROUGH],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_a_function_cannot_have_stay_apart() {
        assert_eq!(Function::AsOf.name("orders_2"), "orders_2_as_of");
        let names =
            ["a-b", "a b", "заказы", "товары", &"x".repeat(251)].map(|name| Function::AsOf.name(name));
        assert_eq!(std::collections::HashSet::from(names.clone()).len(), names.len());
        assert!(names.iter().all(|name| name.is_ascii() && name.len() <= 256 && name.ends_with("_as_of")));
    }
}
