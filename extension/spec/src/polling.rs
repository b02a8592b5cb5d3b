//! The key and the cursor of a source that is read at intervals.

use serde::Deserialize;

use crate::expression::literal;
use crate::value::{Column, Interval};
use crate::{Capture, Error, Spec, WriteMode};

/// The default.
pub(crate) const RECONCILE_EVERY: Interval = Interval(86_400.0);

/// What the catalog says of a source, as `bq_cdc._polling_facts` gives it.
#[derive(Deserialize)]
pub struct Facts {
    pub name: String,
    /// Whether it can have triggers that set a column.
    pub is_table: bool,
    pub unique_key: Option<Vec<String>>,
    /// The same, among the columns that are NOT NULL.
    pub strict_key: Option<Vec<String>>,
    /// The column that is most likely to move with every change.
    pub suggested: Option<String>,
    pub columns: Vec<Candidate>,
}

/// What speaks for and against a column as a cursor.
#[derive(Default, Deserialize)]
pub struct Candidate {
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
    pub is_time: bool,
    pub is_number: bool,
    pub marks_deletion: bool,
    pub is_named_for_updates: bool,
    pub has_trigger: bool,
}

/// Why a cursor may miss updates.
#[derive(Debug, PartialEq)]
pub enum Doubt {
    DoesNotMove,
    NoTrigger,
}

impl Facts {
    /// Fills in the key, and refuses a cursor that cannot work.
    pub fn complete(&self, spec: &mut Spec) -> Result<Option<Doubt>, Error> {
        let (table, is_full) = (&self.name, spec.capture() == Capture::Full);
        spec.key =
            spec.key.take().or_else(|| if is_full { &self.strict_key } else { &self.unique_key }.clone());
        if is_full {
            return Ok(None);
        }
        let Some(key) = &spec.key else {
            let detail =
                "It has no primary key or unique index, and polling finds the row to replace by its key.";
            let hint = "Name the columns that identify a row, as in key => '{id}', or use capture => 'full'.";
            let error = Error::new(Error::NOT_IN_PREREQUISITE_STATE, detail, hint);
            return Err(error.saying(format!("cannot poll \"{table}\" without a key")));
        };
        let refuse = |detail: &str| Error::new(Error::INVALID_PARAMETER, detail, self.instead());
        let named =
            |column: &&Candidate| spec.cursor_column.as_ref().is_some_and(|cursor| cursor.0 == column.name);
        let Some(cursor) = self.columns.iter().find(named) else {
            let error = refuse("Polling finds changed rows by a column that grows with every change.");
            return Err(error.saying(format!("cannot poll \"{table}\" without a cursor_column")));
        };
        let is_in_key = key.contains(&cursor.name);
        let fault = if cursor.type_name == "date" {
            "It is a date, so it cannot tell apart the changes of one day.".into()
        } else if !cursor.is_time && !cursor.is_number {
            format!("It is of type {}. A cursor is a timestamp or an integer.", cursor.type_name)
        } else if is_in_key && key.len() > 1 {
            "It is one part of a composite key, so new rows do not come in its order.".into()
        } else if cursor.marks_deletion {
            "By its name it marks a soft delete, so it is NULL or unchanged in every other row.".into()
        } else if cursor.has_trigger {
            return Ok(None);
        } else if is_in_key || !cursor.is_named_for_updates {
            return Ok(Some(Doubt::DoesNotMove));
        } else {
            return Ok(self.is_table.then_some(Doubt::NoTrigger));
        };
        Err(refuse(&fault).saying(format!("column \"{}\" of \"{table}\" cannot be a cursor", cursor.name)))
    }

    /// The hint for a cursor that will not do.
    pub fn instead(&self) -> String {
        let first = match &self.suggested {
            Some(column) => format!("Use cursor_column => {}", literal(column)),
            None => "Add a timestamp that every INSERT and UPDATE sets".into(),
        };
        format!("{first}, or use capture => 'full'.")
    }
}

impl Spec {
    /// The same options for a source that is read whole each time.
    pub fn in_full(&self) -> Self {
        Self { capture: Some(Capture::Full), ..self.polled(None).without_polling() }.with_defaults()
    }

    /// Without the options that hold for one kind of capture, and do not carry over to another.
    pub(crate) fn without_polling(self) -> Self {
        Self {
            cursor_column: None,
            look_back: None,
            every: None,
            reconcile_every: None,
            send_filtered_keys: None,
            ..self
        }
    }

    /// The same options for a source that is polled by this cursor.
    pub fn polled(&self, cursor: Option<&str>) -> Self {
        Self {
            capture: Some(Capture::Poll),
            cursor_column: cursor.map(|name| Column(name.into())),
            ..self.in_mode(WriteMode::CurrentState)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::spec;

    #[test]
    fn a_cursor_is_refused_doubted_or_trusted() {
        let time = |name: &str| Candidate { name: name.into(), is_time: true, ..Candidate::default() };
        let columns = vec![
            Candidate { has_trigger: true, ..time("stamped") },
            Candidate { is_named_for_updates: true, ..time("updated_at") },
            Candidate { marks_deletion: true, ..time("deleted_at") },
            time("created_at"),
        ];
        let key = Some(vec!["id".into()]);
        let facts = Facts {
            name: "t".into(),
            is_table: true,
            unique_key: key,
            strict_key: None,
            suggested: None,
            columns,
        };
        let outcome =
            |cursor| facts.complete(&mut spec(json!({"capture": "poll", "cursor_column": cursor}))).ok();
        assert_eq!(
            ["stamped", "updated_at", "created_at", "deleted_at"].map(outcome),
            [Some(None), Some(Some(Doubt::NoTrigger)), Some(Some(Doubt::DoesNotMove)), None]
        );
    }
}
