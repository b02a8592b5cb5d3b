//! What BigQuery accepts as the name of a dataset, table, column, label or job.

use std::fmt;

use serde::Deserialize;
use unicode_general_category::get_general_category;

use crate::error::{ApiError, ApiResult, require};

const RESERVED_PREFIXES: [&str; 9] = [
    "_TABLE_",
    "_FILE_",
    "_PARTITION",
    "_ROW_TIMESTAMP",
    "__ROOT__",
    "_COLIDENTIFIER",
    "_CHANGE_SEQUENCE_NUMBER",
    "_CHANGE_TYPE",
    "_CHANGE_TIMESTAMP",
];

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct TableId {
    pub project: String,
    pub dataset: String,
    pub table: String,
}

impl TableId {
    pub fn new(project: &str, dataset: &str, table: &str) -> Self {
        Self { project: project.to_owned(), dataset: dataset.to_owned(), table: table.to_owned() }
    }

    /// Parses `projects/P/datasets/D/tables/T`.
    pub fn from_path(path: &str) -> Option<Self> {
        match path.split('/').collect::<Vec<_>>()[..] {
            ["projects", project, "datasets", dataset, "tables", table] => {
                Some(Self::new(project, dataset, table))
            }
            _ => None,
        }
    }

    pub fn from_dotted(name: &str) -> ApiResult<Self> {
        match name.rsplitn(3, '.').collect::<Vec<_>>()[..] {
            [table, dataset, project] => Ok(Self::new(project, dataset, table)),
            _ => Err(ApiError::invalid("The table must be given as PROJECT.DATASET.TABLE")),
        }
    }

    pub fn path(&self) -> String {
        format!("projects/{}/datasets/{}/tables/{}", self.project, self.dataset, self.table)
    }

    pub fn dotted(&self) -> String {
        format!("{}.{}.{}", self.project, self.dataset, self.table)
    }
}

impl fmt::Display for TableId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}.{}", self.project, self.dataset, self.table)
    }
}

/// A letter, mark, number, connector, dash or space of any script.
fn is_flexible(character: char) -> bool {
    let category = get_general_category(character).abbreviation();
    category.starts_with(['L', 'M', 'N']) || matches!(category, "Pc" | "Pd" | "Zs")
}

pub fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

pub fn check_dataset(name: &str) -> ApiResult<()> {
    let valid =
        (1..=1024).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    require(valid, || {
        format!("Invalid dataset ID {name:?}. Use at most 1024 letters, digits and underscores.")
    })
}

pub fn check_table(name: &str) -> ApiResult<()> {
    require((1..=1024).contains(&name.len()) && name.chars().all(is_flexible), || {
        format!("Invalid table ID {name:?}.")
    })
}

pub fn check_routine(name: &str) -> ApiResult<()> {
    let valid =
        (1..=256).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    require(valid, || {
        format!("Invalid routine ID {name:?}. Use at most 256 letters, digits and underscores.")
    })
}

pub fn check_job(name: &str) -> ApiResult<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    require((1..=1024).contains(&name.len()) && name.chars().all(allowed), || {
        format!("Invalid job ID {name:?}.")
    })
}

pub fn check_column(name: &str) -> ApiResult<()> {
    let allowed = |c: char| is_flexible(c) || c.is_whitespace() || "&%=+:'<>#|".contains(c);
    require((1..=300).contains(&name.chars().count()) && name.chars().all(allowed), || {
        format!("Invalid field name {name:?}. Use only the allowed characters, and at most 300.")
    })?;
    let upper = name.to_ascii_uppercase();
    require(!RESERVED_PREFIXES.iter().any(|prefix| upper.starts_with(prefix)), || {
        format!(
            "Invalid field name {name:?}. Field names may not start with {}.",
            RESERVED_PREFIXES.join(", ")
        )
    })
}

pub fn check_label(key: &str, value: &str) -> ApiResult<()> {
    let letter = |c: char| matches!(get_general_category(c).abbreviation(), "Ll" | "Lo");
    let valid = |text: &str| {
        text.chars().count() <= 63
            && text.chars().all(|c| letter(c) || c.is_numeric() || c == '_' || c == '-')
    };
    require(key.starts_with(letter) && valid(key), || format!("Label key {key:?} is invalid."))?;
    require(valid(value), || format!("Label value {value:?} is invalid."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_may_be_flexible_but_not_reserved() {
        for name in ["a", "1st", "größe", "名前", "a b-c", "50%", "_change", &"é".repeat(300)] {
            assert!(check_column(name).is_ok(), "{name}");
        }
        for name in ["", "a.b", "a$", "a`", "😀", "_change_type", "_PartitionTime", &"a".repeat(301)] {
            assert!(check_column(name).is_err(), "{name}");
        }
    }

    #[test]
    fn table_names_are_measured_in_bytes() {
        assert!(check_table(&"é".repeat(512)).is_ok());
        assert!(check_table(&"é".repeat(513)).is_err());
        assert!(check_table("a$b").is_err());
        assert!(check_table("a-b c").is_ok() && check_dataset("a-b").is_err());
    }

    #[test]
    fn labels_are_short_and_lowercase() {
        assert!(check_label("bq_cdc-mode", "").is_ok());
        assert!(check_label("Mode", "a").is_err());
        assert!(check_label("1a", "a").is_err());
        assert!(check_label("mode", "A").is_err());
        assert!(check_label("mode", &"a".repeat(64)).is_err());
    }
}
