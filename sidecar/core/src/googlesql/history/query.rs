//! The queries over a history, as chains of steps.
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

use bq_cdc_bigquery_types::{TableRef, quote_identifier, quote_string};
use bq_cdc_protocol::types::Type;

use super::model::{AS_OF_ARGUMENT, PLACE};
use super::{AsOf, Column, Lineage, Model, moves};
use crate::googlesql::{comment, gate};
use crate::layout::{self, EXACT, KEY, KEY_PREFIX_DIGITS, SEQUENCE_NUMBER};
use crate::state::Kinds;
use crate::state::kept::{Leaves, Sealed};

const VALID_FROM: &str = "valid_from";
const VALID_TO: &str = "valid_to";

/// A row for each generation and each TRUNCATE. `since` sorts before the rows that follow from it.
const MARKS: &str = "marks AS (
  SELECT IF(change = 'TRUNCATE', place, generation) AS since,
    LOGICAL_OR(completes) AS is_complete, LOGICAL_OR(copied) AS has_copy,
    MIN(IF(copied OR change = 'TRUNCATE', committed, NULL)) AS began,
    SPLIT(MIN(CONCAT(place, ' ', shape)), ' ')[OFFSET(1)] AS first_shape
  FROM stored GROUP BY since)";

/// Which marks start a segment. The first generation does so without a complete copy while it is all
/// there is, or if it had no row to copy, for which release 0.1.0 wrote no marker.
const IS_SOUND: &str = "is_complete
        OR (since = MIN(since) OVER () AND NOT (has_copy AND LOGICAL_OR(is_complete) OVER ()))";
const IS_FIRST: &str = "since = MIN(since) OVER ()";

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

impl Model {
    /// The source's rows, with `_etl_exact` and `_etl_key`: now, or as of a position.
    pub fn current(&self, before: Option<AsOf>) -> String {
        let condition = before.map(|at| format!("{PLACE} < {}", quote_string(&at.place())));
        self.live_rows(condition.as_deref(), IS_SOUND, &format!("{EXACT}, row_key AS {KEY}"))
    }

    /// As [`Model::current`], from the rows `h` of one generation for which `condition` holds. They
    /// need not have a complete copy. The history must have no kept rows.
    pub fn replay(&self, condition: &str) -> String {
        self.live_rows(Some(condition), IS_FIRST, &format!("{EXACT}, row_key AS {KEY}"))
    }

    /// The query of `<name>_current`.
    pub fn current_view(&self) -> String {
        self.gated(self.live_rows(None, IS_SOUND, EXACT), &self.names(), &[(EXACT, Type::Json)])
    }

    /// Has a view with these columns fail while the history has no complete copy, or where a policy would make it wrong.
    fn gated(&self, query: String, names: &[String], own: &[(&str, Type)]) -> String {
        let has_copy = || {
            let table = self.table.quoted();
            (
                format!("(SELECT LOGICAL_OR(h._etl_copy_complete) AS _etl_whole FROM {table} AS h)"),
                gate::NO_COPY.into(),
            )
        };
        let Some((is_whole, message)) = self.screening().or_else(|| (!self.is_whole).then(has_copy)) else {
            return query;
        };
        let columns = names.iter().map(String::as_str).zip(self.columns.iter().map(|column| column.bq_type));
        format!(
            "{query}\nUNION ALL\n{}",
            gate::query(columns.chain(own.iter().copied()), &is_whole, &message)
        )
    }

    fn live_rows(&self, condition: Option<&str>, counts: &str, own: &str) -> String {
        let steps = [self.segments(condition, counts, false), self.threads()].concat();
        self.finish(&steps, &self.names(), own, "replayed WHERE is_last AND NOT gone")
    }

    /// The query of `<name>_versions`. A version never starts before the one that it replaces, or
    /// outside its segment, whatever the commits' times.
    pub fn versions_view(&self) -> String {
        let own = format!(
            "LEAST(started, IFNULL(ended, started)) AS {VALID_FROM},
  COALESCE(LEAST(GREATEST(started, replaced), ended), GREATEST(started, replaced), ended) AS {VALID_TO},
  {SEQUENCE_NUMBER}, {EXACT}"
        );
        let steps = [self.segments(None, IS_SOUND, true), self.threads()].concat();
        let query = self.finish(&steps, &self.version_names(), &own, "replayed WHERE NOT gone");
        let own = [
            (VALID_FROM, Type::Timestamp),
            (VALID_TO, Type::Timestamp),
            (SEQUENCE_NUMBER, Type::String),
            (EXACT, Type::Json),
        ];
        comment::write(&Lineage::of(self), &self.gated(query, &self.version_names(), &own))
    }

    /// The body of `<name>_as_of`, which fails for a time that the history does not know.
    pub fn as_of(&self, versions: &TableRef) -> String {
        let (names, stored) = (self.names(), self.version_names());
        let item = |(stored, name): (&String, &String)| {
            format!("{} AS {}, ", quote_identifier(stored), quote_identifier(name))
        };
        let items: String = stored.iter().zip(&names).map(item).collect();
        let columns = self.columns.iter().map(|column| (column.name.as_str(), column.bq_type));
        format!(
            "SELECT {items}{EXACT} FROM {} AS _etl_row
WHERE {VALID_FROM} <= {AS_OF_ARGUMENT} AND ({VALID_TO} IS NULL OR {VALID_TO} > {AS_OF_ARGUMENT})
UNION ALL
{}",
            versions.quoted(),
            gate::query(columns.chain([(EXACT, Type::Json)]), &self.knowledge(), "_etl_fault")
        )
    }

    /// The last state of each key that has a row `h` for which `condition` holds: the columns of
    /// [`Model::current`], and `_etl_gone` for a key that was deleted. `base` is a FROM item: the state before
    /// those rows, which must be of one segment, and gives the large values that they left out.
    pub fn net_changes(&self, condition: &str, base: &str) -> String {
        let aliases: String = self.columns.iter().map(|column| format!(", {}", column.alias())).collect();
        let mut changes = format!(
            "SELECT 0 AS segment, place, row_key, gone, kept, committed, committed AS began, {EXACT}{aliases}
  FROM stored WHERE change NOT IN ('TRUNCATE', 'RESYNC')"
        );
        if self.carries() {
            let cells: String =
                self.names().iter().map(|name| format!(", b.{}", quote_identifier(name))).collect();
            changes += &format!(
                "
  UNION ALL
  SELECT 0, '', b.{KEY}, FALSE, ARRAY<STRING>[], NULL, NULL, b.{EXACT}{cells}
  FROM {base} AS b
  JOIN (SELECT DISTINCT row_key FROM stored WHERE change = 'UPDATE-DELETE' OR ARRAY_LENGTH(kept) > 0) AS k
    ON k.row_key = b.{KEY}"
            );
        }
        let keyed = Self { kinds: Kinds { keyed: true, keyless: false }, ..self.clone() };
        let mut steps = vec![self.stored(Some(condition)), format!("changes AS (\n  {changes})")];
        steps.extend(keyed.threads());
        steps.push(
            "latest AS (
  SELECT * FROM replayed WHERE place != '' QUALIFY ROW_NUMBER() OVER (PARTITION BY row_key ORDER BY place DESC) = 1)"
                .into(),
        );
        keyed.finish(
            &steps,
            &self.names(),
            &format!("{EXACT}, row_key AS {KEY}, gone AS _etl_gone"),
            "latest",
        )
    }

    fn names(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.name.clone()).collect()
    }

    /// The columns' names in `<name>_versions`, where two are taken.
    pub fn version_names(&self) -> Vec<String> {
        let (names, own) = (self.names(), [VALID_FROM, VALID_TO].map(String::from));
        let name = |name: &String| match own.contains(&layout::folded(name)) {
            true => layout::free_name(name, names.iter()),
            false => name.clone(),
        };
        names.iter().map(name).collect()
    }

    /// Whether a row can lack a value that an earlier one has.
    fn carries(&self) -> bool {
        self.columns.iter().any(|column| self.carries_over(column))
    }

    fn carries_over(&self, column: &Column) -> bool {
        self.kinds.keyed && column.can_be_unchanged()
    }

    /// The step `stored`: the history's rows, with today's columns. `kept` names the values that an
    /// earlier row has, which is none for a row that has just entered a filter.
    fn stored(&self, condition: Option<&str>) -> String {
        let item = |column: &Column| format!(",\n    {} AS {}", column.value("h"), column.alias());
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
    h._etl_source_timestamp AS committed, h.{SEQUENCE_NUMBER}, h.{EXACT}{leaves}{}
  FROM {} AS h{})",
            self.columns.iter().map(item).collect::<String>(),
            self.rows,
            condition.map(|condition| format!(" WHERE {condition}")).unwrap_or_default()
        )
    }

    /// The steps up to `changes`: the rows of every segment, or only of the last, each with its own.
    /// A binary search finds it, where a join would compare each row with each TRUNCATE.
    fn segments(&self, condition: Option<&str>, counts: &str, wants_all: bool) -> Vec<String> {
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
    {began} AS began, {ended} AS ended
  FROM {bucketed}
  WHERE {is_row})"
            ),
            true => format!(
                "changes AS (
  SELECT * EXCEPT (places, shapes, times, segment), IF(is_kept, ARRAY_LENGTH(places), segment) AS segment,
    {began} AS began, IF(is_kept, NULL, {ended}) AS ended
  FROM (SELECT *, {is_kept} AS is_kept
    FROM {bucketed})
  WHERE {is_row}{})",
                if wants_all { "" } else { " AND (is_kept OR segment = ARRAY_LENGTH(places))" }
            ),
        };
        vec![self.stored(condition), MARKS.into(), all_starts, bounds, changes]
    }

    /// The steps from `changes` to `replayed`, in which each row is whole and knows what follows it.
    fn threads(&self) -> Vec<String> {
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
  SELECT * EXCEPT (thread), IFNULL(thread, TO_BASE64(SHA256(TO_JSON_STRING(STRUCT({}))))) AS identity
  FROM ({threads}) AS t)",
                self.fingerprint()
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

    /// What tells rows without a key apart. As text, JSON's null and SQL's would be one.
    fn fingerprint(&self) -> String {
        let parts = |column: &Column| match (column.alias(), column.bq_type) {
            (alias, Type::Bool | Type::Int64 | Type::Float64) => alias,
            (alias, Type::Json) => format!("{alias}, {alias} IS NULL, {}", column.exact("t")),
            (alias, _) => format!("{alias}, {}", column.exact("t")),
        };
        std::iter::once("0".into()).chain(self.columns.iter().map(parts)).collect::<Vec<_>>().join(", ")
    }

    /// The query that gives the columns of a step after `replayed` these names.
    fn finish(&self, steps: &[String], names: &[String], own: &str, from: &str) -> String {
        let item = |(column, name): (&Column, &String)| match (column.alias(), quote_identifier(name)) {
            (alias, name) if self.carries_over(column) => format!("k{alias}.{alias} AS {name}, "),
            (alias, name) => format!("{alias} AS {name}, "),
        };
        let items: String = self.columns.iter().zip(names).map(item).collect();
        format!("WITH {}\nSELECT {items}\n  {own}\nFROM {from}", steps.join(",\n"))
    }
}
