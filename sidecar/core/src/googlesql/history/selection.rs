//! The keys of some erasures, as a condition on a table's rows `h`.
//!
//! BigQuery keeps the text of a job for six months. So a value that is text stands in it only as a digest.

use std::collections::{BTreeMap, BTreeSet};

use bq_cdc_bigquery_types::{TableRef, quote_identifier};
use bq_cdc_protocol::erasure::{Erasure, Form, KeyColumn};
use bq_cdc_protocol::message::Problem;
use bq_cdc_protocol::rows::{Cell, Reader};
use bq_cdc_protocol::schema::HASHED;
use bq_cdc_protocol::types::Type;
use sha2::{Digest, Sha256};

use super::Column;
use crate::encode::{Value, constant, convert, untranslatable};
use crate::layout::Mapped;

/// A query may have a megabyte, of which the rest takes up to a quarter.
const MAX_BYTES: usize = 500 << 10;

/// Of [`Selection::ids`], each of which takes 48 bytes.
const MAX_IDS: usize = 10_000;

#[derive(Default)]
pub struct Selection {
    pub condition: String,
    /// For each column whose [other form](KeyColumn::other) is withheld: its name, and what holds for a row in that form.
    pub doubts: Vec<(String, String)>,
    /// A column has values both hashed and in clear.
    pub has_two_forms: bool,
    /// It also picks the last row that has had each of these keys.
    pub(super) ids: Vec<String>,
    /// Of the last request.
    pub(super) requested_at: i64,
}

/// Expressions over a row, and the constants that they equal in a row that is picked.
type Terms = (Vec<String>, Vec<String>);

impl Selection {
    /// As few as fit their queries. `find` gives a key's column as the table has it. A table without one has no such row.
    pub fn of(
        erasures: &[Erasure],
        find: impl Fn(&KeyColumn) -> Option<Column>,
    ) -> Result<Vec<Self>, Problem> {
        let (mut all, mut doubts, mut has_two_forms) = (BTreeSet::new(), BTreeSet::new(), false);
        for erasure in erasures {
            let columns: Option<Vec<_>> = erasure.columns.iter().map(|key| Some((key, find(key)?))).collect();
            let Some(columns) = columns else { continue };
            let withheld = columns.iter().filter(|(key, _)| key.withholds_other);
            doubts.extend(
                withheld.filter_map(|(key, column)| Some((key.name.clone(), has_other_form(key, column)?))),
            );
            has_two_forms |= erasure.columns.iter().any(|key| key.other.is_some());
            for number in 0..erasure.columns.first().map_or(0, |first| first.sent.cells.len()) {
                all.extend(terms(&columns, number)?);
            }
        }
        let requested_at = erasures.iter().map(|erasure| erasure.requested_at).max().unwrap_or_default();
        let doubts = Vec::from_iter(doubts);
        let selection = |condition| Self {
            condition,
            doubts: doubts.clone(),
            has_two_forms,
            ids: Vec::new(),
            requested_at,
        };
        Ok(conditions(all).into_iter().map(selection).collect())
    }

    /// For an earlier history of the same source: the rows that a later one got with a copy. See [`super::Erasing::roots`].
    pub fn inherited(ids: &[String]) -> impl Iterator<Item = Self> {
        ids.chunks(MAX_IDS).map(|ids| Self { condition: "FALSE".into(), ids: ids.into(), ..Self::default() })
    }

    /// As [`super::Erasing::survey`], for a table that is no history.
    pub fn count(&self, table: &TableRef) -> String {
        let doubts: String =
            self.doubts.iter().map(|(_, condition)| format!(", COUNTIF({condition})")).collect();
        format!("SELECT COUNT(*), COUNTIF({}), 0, 0{doubts} FROM {} AS h", self.condition, table.quoted())
    }
}

/// Each is short enough for a query, and together they pick all.
fn conditions(all: BTreeSet<Terms>) -> Vec<String> {
    let (mut chunks, mut bytes) = (Vec::<BTreeMap<_, Vec<_>>>::new(), MAX_BYTES);
    for (items, constants) in all {
        if bytes >= MAX_BYTES {
            chunks.push(BTreeMap::new());
            bytes = 0;
        }
        let tuple = format!("({})", constants.join(", "));
        bytes += tuple.len() + 2;
        if let Some(lists) = chunks.last_mut() {
            lists.entry(items).or_default().push(tuple);
        }
    }
    let test = |(items, tuples): (Vec<String>, Vec<String>)| {
        format!("({}) IN ({})", items.join(", "), tuples.join(", "))
    };
    chunks.into_iter().map(|lists| Vec::from_iter(lists.into_iter().map(test)).join(" OR ")).collect()
}

/// For the key with this number, in each mixture of its columns' forms.
fn terms(columns: &[(&KeyColumn, Column)], number: usize) -> Result<Vec<Terms>, Problem> {
    let malformed = || {
        Problem::new(
            "a row of bq_cdc.erasure_log is malformed",
            "Withdraw it with bq_cdc.cancel_erasure, and call bq_cdc.erase again.",
        )
    };
    columns.iter().try_fold(vec![Terms::default()], |earlier, (key, column)| {
        let mut longer = Vec::new();
        for form in std::iter::once(&key.sent).chain(&key.other) {
            let (item, constant) = term(column, form, number).ok_or_else(malformed)?;
            let extend = |(items, constants): &Terms| {
                (
                    [&items[..], std::slice::from_ref(&item)].concat(),
                    [&constants[..], std::slice::from_ref(&constant)].concat(),
                )
            };
            longer.extend(earlier.iter().map(extend));
        }
        Ok(longer)
    })
}

/// A flagged value is told by its exact text, since others may have the same stand-in.
fn term(
    column: &Column,
    &Form { kind, bq_type, ref cells }: &Form,
    number: usize,
) -> Option<(String, String)> {
    let (cell, mut scratch) = (const_hex::decode(cells.get(number)?).ok()?, Vec::new());
    let converted = match Reader(&cell).cell(kind.width()).ok()? {
        Cell::Value(cell) => convert(kind, bq_type, cell, &mut scratch),
        Cell::Untranslatable(cell) => untranslatable(kind, cell, &mut scratch),
        _ => return None,
    };
    let hashed = |item: &str, text: &[u8]| {
        (
            format!("TO_HEX(LEFT(SHA256({item}), 16))"),
            format!("'{}'", const_hex::encode(&Sha256::digest(text)[..16])),
        )
    };
    let (exact, stored) = (column.exact("h"), Column { bq_type, ..column.clone() }.stored("h"));
    let unflagged = format!("IF({exact} IS NULL, {stored}, NULL)");
    match converted {
        (_, Some(flag)) => Some(hashed(&exact, flag.exact.as_bytes())),
        (Value::Text(text), None) if matches!(bq_type, Type::String | Type::Bytes) => {
            Some(hashed(&unflagged, text))
        }
        (value, None) => Some((unflagged, constant(value, bq_type)?)),
    }
}

/// `None` if no field of the column can have it.
fn has_other_form(key: &KeyColumn, column: &Column) -> Option<String> {
    let test = |field: &Mapped| {
        let cell = format!("h.{}", quote_identifier(&field.name));
        let is_hash = format!("REGEXP_CONTAINS({cell}, '^[0-9a-f]{{64}}$')");
        match (key.sent.kind == HASHED, field.bq_type) {
            (true, Type::String) => Some(format!("NOT {is_hash}")),
            (true, _) => Some(format!("{cell} IS NOT NULL")),
            (false, Type::String) => Some(is_hash),
            (false, _) => None,
        }
    };
    let tests = Vec::from_iter(column.fields.iter().filter_map(test));
    (!tests.is_empty()).then(|| tests.join(" OR "))
}
