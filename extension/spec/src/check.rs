//! Which options are valid: on their own, and for the columns of one table.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::expression::literal;
use crate::value::Interval;
use crate::{Capture, ColumnType, Error, Granularity, Spec, Treatment, Type, WriteMode, names};

const DAY: f64 = 86_400.0;
const MAX_FILTER_BYTES: usize = 64 << 10;

/// What the checks need to know of a table.
pub struct Shape {
    /// As it is written in SQL.
    pub name: String,
    pub is_partitioned: bool,
    /// Each with the types that it can have in BigQuery, the usual one first.
    pub columns: Vec<(String, Vec<ColumnType>)>,
}

impl Shape {
    /// The column of exactly this name, or else the only one that differs in letter case, spaces or quotes.
    pub fn find(&self, typed: &str) -> Option<&str> {
        let loose = |name: &str| name.trim().trim_matches('"').to_lowercase();
        let names = || self.columns.iter().map(|(name, _)| name.as_str());
        names().find(|name| *name == typed).or_else(|| {
            let mut alike = names().filter(|name| loose(name) == loose(typed));
            alike.next().filter(|_| alike.next().is_none())
        })
    }

    fn types(&self, name: &str) -> &[ColumnType] {
        self.columns.iter().find(|(other, _)| other == name).map_or(&[], |(_, types)| types)
    }

    pub fn lacks(&self, option: &str, typed: &str) -> Error {
        Error::new(
            Error::UNDEFINED_COLUMN,
            format!("{option} names the column \"{typed:.100}\", which it does not have."),
            format!("Spell it as Postgres stores it. To list the columns, run: \\d {}", self.name),
        )
    }

    /// The options with each column's name as Postgres stores it.
    pub fn resolve(&self, spec: &Spec) -> Result<Spec, Error> {
        let partition_by = spec.partition_by.as_ref().map(|by| by.split(|name| self.find(name).is_some()));
        let mut missing = None;
        let resolved =
            Spec { partition_by: partition_by.transpose()?, ..spec.clone() }.map_columns(|option, typed| {
                let found = self.find(typed);
                missing = missing.take().or_else(|| found.is_none().then(|| self.lacks(option, typed)));
                found.map(String::from)
            });
        missing.map_or(Ok(()), Err)?;
        let sizes = |spec: &Spec| {
            (spec.mask.as_ref().map(|mask| mask.len()), spec.column_types.as_ref().map(|types| types.len()))
        };
        match sizes(spec) == sizes(&resolved) {
            true => Ok(resolved),
            false => Err(Error::new(
                Error::INVALID_PARAMETER,
                "mask or column_types names one column in two spellings.",
                "Name each column once.",
            )),
        }
    }
}

fn check_dataset(dataset: &str) -> Result<(), Error> {
    match (1..=1024).contains(&dataset.len())
        && dataset.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    {
        true => Ok(()),
        false => Err(Error::invalid(
            &format!("BigQuery dataset {}", literal(&format!("{dataset:.100}"))),
            "A dataset name has 1 to 1,024 ASCII letters, digits and underscores.",
            "Give the name alone, without the project: dataset => 'replica'",
        )),
    }
}

/// The arguments of `set_destination`.
#[derive(Deserialize, Serialize)]
pub struct Destination {
    project: Option<String>,
    dataset: Option<String>,
    location: Option<String>,
}

impl Destination {
    /// Without the spaces around each name, and with the project in lower case.
    pub fn checked(self) -> Result<Self, Error> {
        let project = self.project.as_deref().unwrap_or_default().trim().to_lowercase();
        let dataset = self.dataset.as_deref().unwrap_or_default().trim();
        let location = self.location.as_deref().map(str::trim);
        let is_label = |text: &str| {
            (1..=63).contains(&text.len())
                && !text.ends_with('-')
                && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        };
        let is_name = |text: &str| is_label(text) && text.starts_with(|c: char| c.is_ascii_alphabetic());
        // Only a domain, as in example.com:shop, can come before a colon.
        let is_project = project.split_once(':').map_or(is_name(&project), |(domain, id)| {
            domain.contains('.') && domain.split('.').all(is_label) && is_name(id)
        });
        let quoted = |what: &str, text: &str| format!("BigQuery {what} {}", literal(&format!("{text:.100}")));
        if !is_project {
            let detail = "A project ID has letters, digits and hyphens, and starts with a letter. The dataset is given apart.";
            let hint = "Give the project's ID, not its name or number: gcloud projects list";
            return Err(Error::invalid(&quoted("project", &project), detail, hint));
        }
        check_dataset(dataset)?;
        if let Some(location) = location.filter(|location| location.len() < 2 || !is_name(location)) {
            let detail = "A location is a region or multi-region, such as europe-west1 or US.";
            let hint = "Leave it out to use the dataset's own, or BigQuery's default for a new one.";
            return Err(Error::invalid(&quoted("location", location), detail, hint));
        }
        Ok(Self {
            project: Some(project),
            dataset: Some(dataset.into()),
            location: location.map(String::from),
        })
    }
}

fn check_range(
    option: &str,
    value: Option<Interval>,
    range: RangeInclusive<f64>,
    words: &str,
) -> Result<(), Error> {
    match value.filter(|value| !range.contains(&value.0)) {
        Some(value) => Err(Error::invalid(
            &format!("{option} '{value}'"),
            format!("It must be between {words}."),
            format!("For example: {option} => '{}'", if option == "retain" { "90 days" } else { "15 min" }),
        )),
        None => Ok(()),
    }
}

fn has_repeats(names: &[String]) -> bool {
    names.iter().collect::<BTreeSet<_>>().len() < names.len()
}

impl Spec {
    /// Refuses options that no table could have.
    pub fn check(&self) -> Result<(), Error> {
        self.dataset.as_deref().map_or(Ok(()), check_dataset)?;
        check_range("max_staleness", self.max_staleness, 0.0..=DAY, "zero and one day")?;
        check_range("compact_every", self.compact_every, 1.0..=31.0 * DAY, "one second and 31 days")?;
        check_range("retain", self.retain, 1.0..=36_525.0 * DAY, "one second and 100 years")?;
        check_range("every", self.every, 1.0..=31.0 * DAY, "one second and 31 days")?;
        check_range("reconcile_every", self.reconcile_every, 1.0..=31.0 * DAY, "one second and 31 days")?;
        check_range("look_back", self.look_back, 0.0..=31.0 * DAY, "zero and 31 days")?;
        let is_history = self.mode() == WriteMode::AppendOnly;
        let (what, detail, hint): (_, String, _) = if self
            .bq_name
            .as_ref()
            .is_some_and(|name| !names::is_table_name(name))
        {
            let limit = names::MAX_TABLE_NAME_BYTES;
            let detail = format!(
                "bq_name must have 1 to {limit} bytes of letters, digits, underscores, dashes and spaces."
            );
            ("bq_name", detail, "Leave it out, or give another.")
        } else if self.bq_name.as_ref().is_some_and(|name| name.starts_with(names::SYNC_VIEW)) {
            (
                "bq_name",
                format!("Names that begin with {} are bq_cdc's own.", names::SYNC_VIEW),
                "Give the table another bq_name.",
            )
        } else if self.has_soft_deletes() && !is_history {
            let detail = "A mirror keeps nothing of a deleted row.";
            let hint = "Add the table with write_mode => 'append_only', and query <name>_current, or <name>_compacted with compact_every.";
            ("deletes => 'soft' for a mirror", detail.into(), hint)
        } else if self.row_filter.as_ref().is_some_and(|text| text.len() > MAX_FILTER_BYTES) {
            let detail = format!("A row filter may have up to {MAX_FILTER_BYTES} bytes.");
            ("row_filter", detail, "Keep the verdict in a column, and filter by that.")
        } else if self.max_staleness.is_some() && is_history {
            let detail = "It lets queries on a mirror skip recent changes. A history has none to merge.";
            let hint = "Leave it out. For a plain table that trails the history, use compact_every.";
            ("max_staleness for a history", detail.into(), hint)
        } else if self.compact_every.is_some() && !is_history {
            let detail = "Compaction merges a history into a plain table, and a mirror keeps no history.";
            (
                "compact_every for a mirror",
                detail.into(),
                "Add write_mode => 'append_only', or use max_staleness.",
            )
        } else if self.retain.is_some() && !is_history {
            let detail = "It deletes a history's old versions, and a mirror keeps none.";
            ("retain for a mirror", detail.into(), "Leave it out, or add write_mode => 'append_only'.")
        } else if self.cluster_by.as_ref().is_some_and(|names| names.len() > 4 || has_repeats(names)) {
            let detail = "BigQuery clusters by up to four columns, each named once.";
            ("cluster_by", detail.into(), "Keep those that queries filter on most, the most selective first.")
        } else if self.key.as_ref().is_some_and(|names| names.is_empty() || has_repeats(names)) {
            let detail = "A key names at least one column, and each only once.";
            ("key", detail.into(), "For example: key => '{order_id, line}'")
        } else if self.columns.is_some()
            && self.exclude_columns.as_ref().is_some_and(|names| !names.is_empty())
        {
            let detail = "columns and exclude_columns do not go together: one leaves out new columns, and the other sends them.";
            ("exclude_columns", detail.into(), "Give one of them. With alter_table, name the other in reset.")
        } else {
            return self.check_capture();
        };
        Err(Error::invalid(what, detail, hint))
    }

    fn check_capture(&self) -> Result<(), Error> {
        let for_poll = [
            ("cursor_column", self.cursor_column.is_some()),
            ("look_back", self.look_back.is_some()),
            ("reconcile_every", self.reconcile_every.is_some()),
            ("send_filtered_keys", self.sends_filtered_keys()),
        ];
        let for_both = [("key", self.key.is_some()), ("every", self.every.is_some())];
        let strays = match self.capture() {
            Capture::Poll => Vec::new(),
            Capture::Full => for_poll.into(),
            Capture::Wal => [&for_poll[..], &for_both].concat(),
        };
        let capture = self.capture().name();
        if let Some((stray, _)) = strays.into_iter().find(|(_, is_given)| *is_given) {
            let detail = "cursor_column, look_back, reconcile_every and send_filtered_keys are for poll. \
                          key and every are for poll and full.";
            Err(Error::new(Error::INVALID_PARAMETER, detail, "Leave it out, or add capture => 'poll'.")
                .saying(format!("{stray} does not go with capture => '{capture}'")))
        } else if self.is_polled() && self.mode() == WriteMode::AppendOnly {
            let detail =
                "append_only holds every change, and reading a source now and then sees only some of them.";
            Err(Error::new(
                "0A000",
                detail,
                "Use write_mode => 'current_state', or capture => 'wal' on a logged table.",
            )
            .saying(format!("capture => '{capture}' cannot keep a history")))
        } else {
            Ok(())
        }
    }

    /// Fills in the defaults that need no table, and rounds the intervals.
    pub fn with_defaults(mut self) -> Self {
        self.write_mode = Some(self.mode());
        match self.capture() {
            Capture::Wal => {}
            Capture::Full => self.every = self.every.or(Some(Interval(3600.0))),
            Capture::Poll => {
                self.every = self.every.or(Some(Interval(60.0)));
                self.look_back = self.look_back.or(Some(Interval(300.0)));
                self.reconcile_every = self.reconcile_every.or(Some(crate::polling::RECONCILE_EVERY));
            }
        }
        for interval in [
            &mut self.compact_every,
            &mut self.retain,
            &mut self.every,
            &mut self.look_back,
            &mut self.reconcile_every,
        ]
        .into_iter()
        .flatten()
        {
            interval.0 = interval.0.ceil();
        }
        self.max_staleness.iter_mut().for_each(|staleness| staleness.0 = staleness.0.floor());
        self.tidy()
    }

    /// Refuses options that do not suit the table's columns, of which `treatment` says what is sent.
    pub fn check_columns(&self, shape: &Shape, treatment: impl Fn(&str) -> Treatment) -> Result<(), Error> {
        if self.keeps_detached() && (self.is_polled() || !shape.is_partitioned) {
            let lack = if self.is_polled() { "followed in the WAL" } else { "partitioned" };
            let detail = "keep_detached keeps the rows of partitions that are detached or dropped.";
            let call = Self { keep_detached: None, ..self.clone() }.call("add_table", &shape.name);
            return Err(Error::new(Error::INVALID_PARAMETER, detail, format!("Run: {call}"))
                .saying(format!("table \"{}\" is not {lack}", shape.name)));
        }
        for (name, &chosen) in self.column_types.iter().flatten() {
            if !shape.types(name).iter().any(|&suited| chosen.accepts(suited)) {
                let detail = format!("Its column \"{name}\" cannot be {} in BigQuery.", chosen.name());
                return Err(Error::new(
                    "42804",
                    detail,
                    format!("Choose one of: {}.", list(shape.types(name).iter().map(|suited| suited.name()))),
                ));
            } else if chosen != ColumnType::Stored(Type::String) && treatment(name) == Treatment::Sha256 {
                let detail = format!("Its column \"{name}\" is hashed, and a hash is a STRING.");
                return Err(Error::new(
                    Error::INVALID_PARAMETER,
                    detail,
                    "Leave the column out of column_types.",
                ));
            }
        }
        if !shape.columns.is_empty() && !shape.columns.iter().any(|(name, _)| treatment(name).is_read()) {
            let detail = "These options leave no value to send.";
            return Err(Error::new(Error::INVALID_PARAMETER, detail, "Send at least one column."));
        }
        if let Some(by) = &self.partition_by {
            let types = [Type::Date, Type::DateTime, Type::Timestamp];
            let types = &types[usize::from(by.granularity == Some(Granularity::Hour))..];
            self.check_layout("partition_by", &by.column, types, shape, treatment(&by.column))?;
        }
        use Type::{BigNumeric, Bool, Date, DateTime, Int64, Numeric, String, Timestamp};
        let types = [BigNumeric, Bool, Date, DateTime, Int64, Numeric, String, Timestamp];
        let mut cluster = self.cluster_by.iter().flatten();
        cluster.try_for_each(|name| self.check_layout("cluster_by", name, &types, shape, treatment(name)))
    }

    fn check_layout(
        &self,
        option: &str,
        name: &str,
        types: &[Type],
        shape: &Shape,
        how: Treatment,
    ) -> Result<(), Error> {
        let sent = match how {
            Treatment::Sha256 => Some(ColumnType::Stored(Type::String)),
            _ => self.type_of(&name.into(), shape.types(name)),
        };
        match (how, sent) {
            (Treatment::Exclude, _) | (_, None) => Err(Error::new(
                Error::UNDEFINED_COLUMN,
                format!(
                    "{option} names the column \"{name}\", which is not among those that the table sends."
                ),
                "Choose another column.",
            )),
            (Treatment::Null, _) => {
                let detail = format!("Column \"{name}\" is masked, and will always be NULL.");
                Err(Error::invalid(option, detail, "Choose another column."))
            }
            (_, Some(sent)) if !types.iter().any(|&suited| sent == ColumnType::Stored(suited)) => {
                Err(Error::invalid(
                    option,
                    format!(
                        "Column \"{name}\" is {} in BigQuery, which takes only these here: {}.",
                        sent.name(),
                        list(types.iter().map(|suited| suited.name()))
                    ),
                    "Choose another column, or give this one another type with column_types.",
                ))
            }
            _ => Ok(()),
        }
    }
}

fn list(names: impl Iterator<Item = &'static str>) -> String {
    Vec::from_iter(names).join(", ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::testing::{shape, spec};

    #[test]
    fn a_name_may_differ_in_case_or_spaces_unless_that_is_ambiguous() {
        let shape = shape(&["Email", "tag", "Tag", "day(x)"]);
        let found = [" email ", "\"Email\"", "Tag", "TAG"].map(|typed| shape.find(typed));
        assert_eq!(found, [Some("Email"), Some("Email"), Some("Tag"), None]);
        assert!(shape.resolve(&spec(json!({"mask": {"email": "null", "EMAIL": "sha256"}}))).is_err());
        let column = |typed| {
            shape.resolve(&spec(json!({"partition_by": typed}))).unwrap().partition_by.unwrap().column
        };
        assert_eq!([column("day(x)"), column(" MONTH( email )")], ["day(x)", "Email"]);
    }

    #[test]
    fn options_that_no_table_could_have_are_refused() {
        for options in [
            json!({"bq_name": " "}),
            json!({"dataset": "a.b"}),
            json!({"every": "60 s"}),
            json!({"capture": "full", "look_back": "60 s"}),
            json!({"capture": "full", "every": "0.5 s"}),
            json!({"capture": "poll", "write_mode": "history"}),
            json!({"compact_every": "60 s"}),
            json!({"deletes": "soft"}),
            json!({"bq_name": "_bq_cdc_sync"}),
            json!({"columns": ["a"], "exclude_columns": ["b"]}),
            json!({"cluster_by": ["a", "a"]}),
        ] {
            assert!(spec(options.clone()).check().is_err(), "{options}");
        }
        assert_eq!(spec(json!({"bq_name": "orders ", "capture": "POLL", "every": "60 s"})).check(), Ok(()));
    }
}
