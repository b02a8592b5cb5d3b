//! The words that options choose among. Letter case and surrounding spaces never matter in them.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::expression::literal;

/// The first spelling is the word's own. The others are accepted too.
macro_rules! keywords {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal $(| $also:literal)*,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $word)] $variant,)*
        }

        impl $name {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }

            pub fn find(typed: &str) -> Option<Self> {
                let typed = typed.trim().replace(['-', ' '], "_");
                let mut spellings = [$(($word, Self::$variant), $(($also, Self::$variant),)*)*].into_iter();
                spellings.find(|(word, _)| word.eq_ignore_ascii_case(&typed)).map(|(_, found)| found)
            }

            /// The hint lists every choice, since suggesting one could suggest the opposite of what was meant.
            pub fn parse(option: &str, typed: &str) -> Result<Self, Error> {
                Self::find(typed).ok_or_else(|| {
                    Error::invalid(
                        &format!("{option} {}", literal(&format!("{typed:.100}"))),
                        format!("There is no such {option}."),
                        format!("Choose one of: {}.", [$($word),*].join(", ")),
                    )
                })
            }
        }
    };
}

keywords! {
    WriteMode {
        CurrentState = "current_state" | "mirror",
        AppendOnly = "append_only" | "history",
    }
}

keywords! {
    /// How changes are found.
    Capture {
        Wal = "wal",
        /// Upserts the rows whose cursor has moved.
        Poll = "poll",
        /// Every read is a generation.
        Full = "full",
    }
}

keywords! {
    Granularity {
        Hour = "hour",
        Day = "day" | "date",
        Month = "month",
        Year = "year",
    }
}

keywords! {
    /// What is sent of a column, from the one that tells most to the one that tells least.
    Treatment {
        Clear = "clear",
        Sha256 = "sha256" | "sha_256",
        Null = "null",
        Exclude = "exclude",
    }
}

impl Treatment {
    /// Whether anything of the column's values is sent.
    pub fn is_read(self) -> bool {
        self <= Treatment::Sha256
    }
}

keywords! {
    /// What becomes of the rows that BigQuery got before more was hidden.
    OldRows {
        Keep = "keep",
        Delete = "delete",
    }
}

keywords! {
    /// A type of BigQuery, also by the older name that its console shows.
    Type {
        Bool = "BOOL" | "BOOLEAN",
        Int64 = "INT64" | "INTEGER",
        Float64 = "FLOAT64" | "FLOAT",
        Numeric = "NUMERIC",
        BigNumeric = "BIGNUMERIC",
        String = "STRING",
        Bytes = "BYTES",
        Date = "DATE",
        Time = "TIME",
        DateTime = "DATETIME",
        Timestamp = "TIMESTAMP",
        Json = "JSON",
    }
}

keywords! {
    /// A type that views give a column, whose values are stored as JSON or as text.
    NativeType {
        Array = "ARRAY",
        Interval = "INTERVAL",
        Geography = "GEOGRAPHY",
        /// Whichever of them suits the column.
        Any = "native",
    }
}

/// What `column_types` can choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ColumnType {
    Stored(Type),
    Native(NativeType),
}

impl ColumnType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stored(stored) => stored.name(),
            Self::Native(native) => native.name(),
        }
    }

    pub fn parse(option: &str, typed: &str) -> Result<Self, Error> {
        let stored = || Type::parse(option, typed).map(Self::Stored);
        NativeType::find(typed).map_or_else(stored, |native| Ok(Self::Native(native))).map_err(|error| {
            Error { hint: error.hint.replace('.', ", ARRAY, INTERVAL, GEOGRAPHY, native."), ..error }
        })
    }

    /// Whether a column of the type `other` is what this asks for.
    pub fn accepts(self, other: Self) -> bool {
        self == other || matches!((self, other), (Self::Native(NativeType::Any), Self::Native(_)))
    }
}

keywords! {
    /// Which types the columns have that `column_types` does not name.
    Types {
        Standard = "standard" | "default",
        Native = "native",
    }
}

keywords! {
    /// Whether a history's present rows include those that were deleted.
    Deletes {
        Hard = "hard",
        Soft = "soft",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_spaces_and_hyphens_do_not_matter() {
        for typed in ["APPEND_ONLY", " append-only\r\n", "Append Only", "history"] {
            assert_eq!(WriteMode::find(typed), Some(WriteMode::AppendOnly), "{typed}");
        }
        assert_eq!(Treatment::find("SHA-256"), Some(Treatment::Sha256));
        assert_eq!(Type::find(" integer"), Some(Type::Int64));
    }

    #[test]
    fn an_unknown_word_gets_every_choice() {
        let hint = WriteMode::parse("write_mode", "log").unwrap_err().hint;
        assert_eq!(hint, "Choose one of: current_state, append_only.");
    }
}
