//! The steps that the queries over a history share.
//!
//! A *segment* is a run of rows that needs none before it. It starts with a complete copy or a
//! TRUNCATE, and takes in the changes of later generations whose copies are not complete, unless
//! they have another kind of key. Within a segment, a *thread* is one source row's changes: those of
//! its key or, without one, the nth insert and the nth delete of the same values.
//!
//! The [kept](crate::state::kept) rows of earlier segments count as the first of the last one.
//!
//! No step has a correlated subquery or partitions by a source column, and with a key the values
//! pass through one window only.

use bq_cdc_bigquery_types::{quote_identifier, quote_string};
use bq_cdc_protocol::types::Type;

use super::model::PLACE;
use super::{AsOf, Column, Model, moves};
use crate::googlesql::{gate, native};
use crate::layout::{EXACT, KEY, KEY_PREFIX_DIGITS, SEQUENCE_NUMBER};
use crate::state::kept::{Leaves, Sealed};

/// Which marks start a segment. The first generation does so without a complete copy while it is all
/// there is, or if it had no row to copy, for which release 0.1.0 wrote no marker.
pub(super) const IS_SOUND: &str = "is_complete
        OR (since = MIN(since) OVER () AND NOT (has_copy AND LOGICAL_OR(is_complete) OVER ()))";
pub(super) const IS_FIRST: &str = "since = MIN(since) OVER ()";

const LAST_START: &str = "(SELECT * FROM starts ORDER BY since DESC LIMIT 1)";

/// Whether the history's row `h` is of one of these partitions.
fn is_sealed(Sealed { field, leaves, .. }: &Sealed) -> String {
    let (operator, leaves) = match leaves {
        Leaves::Only(leaves) | Leaves::Foreign(leaves) => ("IN", leaves),
        Leaves::AllBut(leaves) => ("NOT IN", leaves),
    };
    let list: String = leaves.iter().map(|leaf| format!(", {leaf}")).collect();
    format!("IFNULL(h.{} {operator} (0{list}), FALSE)", quote_identifier(field))
}

fn hash(values: impl Iterator<Item = String>) -> String {
    format!("SHA256(TO_JSON_STRING(STRUCT({})))", Vec::from_iter(values).join(", "))
}

impl Model {
    pub(super) fn names(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.name.clone()).collect()
    }

    /// Whether a row can lack a value that an earlier one has.
    pub(super) fn carries(&self) -> bool {
        self.columns.iter().any(|column| self.carries_over(column))
    }

    fn carries_over(&self, column: &Column) -> bool {
        self.may_lack_values && self.kinds.keyed && column.can_be_unchanged()
    }

    /// The step `stored`: the history's rows, with today's columns. `kept` names the values that an
    /// earlier row has, which is none for a row that has just entered a filter.
    pub(super) fn stored(&self, condition: Option<&str>) -> String {
        let item = |column: &Column| {
            format!(",\n    {} AS {}", native::value(column.native, column.stored("h")), column.alias())
        };
        let natives = self.columns.iter().filter_map(|column| {
            Some(native::Cell {
                field: column.fields.last().map_or(&column.name, |field| &field.name),
                native: column.native?,
                stored: column.stored("h"),
                former_text: column.former_text("h"),
            })
        });
        let exact = native::exact("h", natives);
        let has_leaf =
            |(number, sealed): (usize, &Sealed)| format!(",\n    {} AS sealed{number}", is_sealed(sealed));
        let leaves: String = self.kept.sealed.iter().enumerate().map(has_leaf).collect();
        let completes = self.completes();
        format!(
            "stored AS (
  SELECT {PLACE} AS place, h._etl_sort_keys[OFFSET(0)] AS generation,
    STARTS_WITH(h._etl_sort_keys[OFFSET(2)], 'copy/') AS copied, {completes} AS completes,
    h._etl_change_type AS change, h._etl_change_type IN ('DELETE', 'UPDATE-DELETE') AS gone,
    h.{KEY} AS row_key, IFNULL(LEFT(h.{KEY}, {KEY_PREFIX_DIGITS}), '') AS shape,
    IF(h._etl_change_type = 'UPDATE-INSERT', h._etl_unchanged, []) AS kept,
    h._etl_source_timestamp AS committed, h.{SEQUENCE_NUMBER}, {exact}{leaves}{}{}
  FROM {} AS h{})",
            self.extras,
            self.columns.iter().map(item).collect::<String>(),
            self.rows,
            condition.map(|condition| format!(" WHERE {condition}")).unwrap_or_default()
        )
    }

    /// The step `marks`: a row for each generation and each TRUNCATE. `since` sorts before the rows that follow from it.
    /// The base table stands for the complete copy of the generation that a tail begins in.
    fn marks(&self) -> String {
        let rows = self.origin.as_ref().map_or("stored".into(), |(generation, shape)| {
            format!(
                "(SELECT change, place, generation, completes, copied, committed, shape FROM stored
    UNION ALL SELECT 'RESYNC', '{generation:016x}', '{generation:016x}', TRUE, FALSE, NULL, {})",
                quote_string(shape)
            )
        });
        format!(
            "marks AS (
  SELECT IF(change = 'TRUNCATE', place, generation) AS since,
    LOGICAL_OR(completes) AS is_complete, LOGICAL_OR(copied) AS has_copy,
    MIN(IF(copied OR change = 'TRUNCATE', committed, NULL)) AS began,
    SPLIT(MIN(CONCAT(place, ' ', shape)), ' ')[OFFSET(1)] AS first_shape
  FROM {rows} GROUP BY since)"
        )
    }

    /// The steps up to `changes`: the rows of every segment, or only of the last, each with its own.
    /// A binary search finds it, where a join would compare each row with each TRUNCATE.
    pub(super) fn segments(&self, condition: Option<&str>, counts: &str, wants_all: bool) -> Vec<String> {
        let starts = if wants_all || self.has_kept_rows() { "starts" } else { LAST_START };
        // Times are made to rise, since a clock need not.
        let all_starts = format!(
            "starts AS (
  SELECT since, shape, MAX(IFNULL(began, TIMESTAMP '0001-01-01 00:00:00+00')) OVER (ORDER BY since) AS began
  FROM (
    SELECT since, began, FIRST_VALUE(first_shape) OVER (PARTITION BY LEFT(since, 16) ORDER BY since) AS shape,
      LENGTH(since) > 16 OR {counts} AS counts
    FROM marks)
  WHERE counts)"
        );
        let bounds = format!(
            "bounds AS (
  SELECT ARRAY_AGG(since ORDER BY since) AS places, ARRAY_AGG(shape ORDER BY since) AS shapes,
    ARRAY_AGG(began ORDER BY since) AS times
  FROM {starts})"
        );
        let bucketed = "(SELECT *, RANGE_BUCKET(place, places) AS segment FROM stored CROSS JOIN bounds)";
        let is_row = "change NOT IN ('TRUNCATE', 'RESYNC') AND shape = shapes[SAFE_ORDINAL(segment)]
    AND (NOT copied OR generation = places[SAFE_ORDINAL(segment)])";
        let (began, ended) = ("times[SAFE_ORDINAL(segment)]", "times[SAFE_ORDINAL(segment + 1)]");
        let in_segment = |(number, Sealed { at: (generation, lsn, ordinal), .. }): (usize, &Sealed)| {
            let place = AsOf { generation: *generation, lsn: *lsn }.place();
            format!("sealed{number} AND segment = RANGE_BUCKET('{place}/{ordinal:016x}', places)")
        };
        let is_kept =
            self.kept.sealed.iter().enumerate().map(in_segment).collect::<Vec<_>>().join("\n    OR ");
        let changes = match self.has_kept_rows() {
            false => format!(
                "changes AS (
  SELECT * EXCEPT (places, shapes, times),
    {began} AS began, {ended} AS ended, copied AND segment = 1 AS is_first
  FROM {bucketed}
  WHERE {is_row})"
            ),
            true => format!(
                "changes AS (
  SELECT * EXCEPT (places, shapes, times, segment), IF(is_kept, ARRAY_LENGTH(places), segment) AS segment,
    {began} AS began, IF(is_kept, NULL, {ended}) AS ended, copied AND segment = 1 AS is_first
  FROM (SELECT *, {is_kept} AS is_kept
    FROM {bucketed})
  WHERE {is_row}{})",
                if wants_all { "" } else { " AND (is_kept OR segment = ARRAY_LENGTH(places))" }
            ),
        };
        vec![self.stored(condition), self.marks(), all_starts, bounds, changes]
    }

    /// The steps from `changes` to `replayed`, in which each row is whole and knows what follows it.
    pub(super) fn threads(&self) -> Vec<String> {
        let mut steps = Vec::new();
        let mut threads = "SELECT *, row_key AS thread FROM changes".to_owned();
        if self.carries() {
            steps = moves::steps();
            threads = "SELECT c.*, IFNULL(s.thread, c.row_key) AS thread FROM changes AS c
  LEFT JOIN stretches AS s ON s.row_key = c.row_key AND s.since <= c.place AND c.place < s.ends"
                .into();
        }
        if self.kinds.keyless {
            steps.push(format!(
                "twins AS (
  SELECT * EXCEPT (thread), IFNULL(thread, TO_BASE64({})) AS identity
  FROM ({threads}) AS t)",
                self.digest()
            ));
            threads = "SELECT *, IF(row_key IS NULL,
    CONCAT(identity, CAST(ROW_NUMBER() OVER (PARTITION BY segment, identity, gone ORDER BY place) AS STRING)),
    identity) AS thread
  FROM twins"
                .into();
        }
        // The STRUCT tells a NULL that was written from a value that was left out.
        let carry = |column: &Column| {
            let (alias, is_kept) = (column.alias(), column.is_among("kept"));
            format!(
                "\n    LAST_VALUE(IF(gone OR {is_kept}, NULL, STRUCT({alias})) IGNORE NULLS) OVER w AS k{alias},"
            )
        };
        let carried: String =
            self.columns.iter().filter(|column| self.carries_over(column)).map(carry).collect();
        steps.push(format!("threads AS (\n  {threads})"));
        steps.push(format!(
            "replayed AS (
  SELECT *,{carried}
    LEAD(place) OVER w IS NULL AS is_last, LEAD(committed) OVER w AS replaced,
    GREATEST(began, MAX(committed) OVER w) AS started
  FROM threads WINDOW w AS (PARTITION BY segment, thread ORDER BY place))"
        ));
        steps
    }

    /// The step `spans`: each row of `replayed` with its whole values under their aliases, and with the times between
    /// which it held. It never starts before the one that it replaces, or outside its segment, whatever the commits' times.
    pub(super) fn spans(&self) -> String {
        let whole = |column: &Column| format!("k{0}.{0} AS {0}", column.alias());
        let carried =
            Vec::from_iter(self.columns.iter().filter(|column| self.carries_over(column)).map(whole));
        format!(
            "spans AS (
  SELECT *{},
    LEAST(started, IFNULL(ended, started)) AS valid_from,
    COALESCE(LEAST(GREATEST(started, replaced), ended), GREATEST(started, replaced), ended) AS valid_to
  FROM replayed)",
            if carried.is_empty() { String::new() } else { format!(" REPLACE ({})", carried.join(", ")) }
        )
    }

    /// The steps up to `spans`, for every segment of the rows `h` for which `condition` holds.
    pub(super) fn all_spans(&self, condition: Option<&str>) -> Vec<String> {
        [self.segments(condition, IS_SOUND, true), self.threads(), vec![self.spans()]].concat()
    }

    pub(super) fn key_columns(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| self.key.contains(&column.attnum))
    }

    /// Tells the source's row that the row `t` is of. Unlike `row_key`, it outlasts a restore and a new type of the key.
    pub(super) fn row_id(&self) -> String {
        let parts = |column: &Column| format!("{}, {}", column.comparable(), column.exact("t"));
        match self.key[..] {
            [] => "place".into(),
            _ if self.shows_key() => format!("TO_BASE64({})", hash(self.key_columns().map(parts))),
            _ => "row_key".into(),
        }
    }

    /// Equal for the rows `t` that show the same, whichever fields have held their values and their exact texts.
    pub(super) fn digest(&self) -> String {
        let all = format!("IFNULL(t.{EXACT}, JSON '{{}}')");
        let others = match &self.former_fields[..] {
            [] => all,
            names => format!(
                "JSON_REMOVE({all}, {})",
                Vec::from_iter(names.iter().map(|name| native::path(name))).join(", ")
            ),
        };
        let moved =
            self.columns.iter().filter(|column| column.fields.len() > 1).map(|column| column.exact("t"));
        hash(self.columns.iter().map(Column::comparable).chain(moved).chain([others]))
    }

    /// The query that gives the columns of `spans`, or of a step after that, these names.
    pub(super) fn finish(&self, steps: &[String], names: &[String], own: &str, from: &str) -> String {
        let item = |(column, name): (&Column, &String)| {
            format!("{} AS {}, ", column.alias(), quote_identifier(name))
        };
        let items: String = self.columns.iter().zip(names).map(item).collect();
        format!("WITH {}\nSELECT {items}\n  {own}\nFROM {from}", steps.join(",\n"))
    }

    /// Has a query with these columns fail while the history has no complete copy, where a policy would make it
    /// wrong, and where the gate `also` does. A gate is a FROM item and a message for [`gate::query`].
    pub(super) fn gated(
        &self,
        query: String,
        names: &[String],
        own: &[(&str, Type)],
        also: Option<(String, String)>,
    ) -> String {
        let has_copy = || {
            let table = self.table.quoted();
            (
                format!("(SELECT LOGICAL_OR(h._etl_copy_complete) AS _etl_whole FROM {table} AS h)"),
                gate::NO_COPY.into(),
            )
        };
        let first =
            self.screen.gate(&self.table, !self.key.is_empty()).or_else(|| (!self.is_whole).then(has_copy));
        let verdict = |(is_whole, message): &(String, String)| {
            format!("(SELECT IF(_etl_whole, NULL, {message}) FROM {is_whole})")
        };
        let (is_whole, message) = match (first, also) {
            (None, None) => return query,
            (Some(only), None) | (None, Some(only)) => only,
            (Some(first), Some(second)) => {
                let fault = format!("IFNULL({}, {})", verdict(&first), verdict(&second));
                (
                    format!(
                        "(SELECT _etl_fault IS NULL AS _etl_whole, _etl_fault FROM UNNEST([{fault}]) AS _etl_fault)"
                    ),
                    "_etl_fault".into(),
                )
            }
        };
        let columns = names.iter().map(String::as_str).zip(self.columns.iter().map(Column::type_name));
        let own = own.iter().map(|&(name, bq_type)| (name, bq_type.name().into()));
        format!("{query}\nUNION ALL\n{}", gate::query(columns.chain(own), &is_whole, &message))
    }
}
