//! Which partitions of a base table a job changes.
//!
//! BigQuery prunes by constants alone, and a delete does not say which partition its row is in. So a query first finds
//! the partitions that the job's rows enter and leave, and the job then names them.

use bq_cdc_bigquery_types::{Table as Object, quote_identifier, quote_string};
use bq_cdc_protocol::limits::{MAX_PARTITIONS, MAX_PARTITIONS_OF_A_JOB};

/// A job names its partitions four times, and may have a megabyte.
const MAX_RANGES: usize = 500;
/// BigQuery has partitions for the years 1960 to 2159, one for all other values and one for NULL. By month, that makes 2,402.
const OTHER: &str = "other";

/// How a table is partitioned.
pub struct Scheme<'a> {
    pub column: &'a str,
    type_name: &'a str,
    unit: &'a str,
}

/// A row of the survey.
struct Partition {
    /// `None` is that of NULL.
    start: Option<String>,
    end: Option<String>,
    changes: bool,
    rows: u64,
}

/// In order of time.
pub struct Survey(Vec<Partition>);

impl<'a> Scheme<'a> {
    pub fn of(table: &'a Object) -> Option<Self> {
        let partitioning = table.partitioning.as_ref()?;
        let field = table.fields.iter().find(|field| field.name == partitioning.column)?;
        Some(Self { column: &field.name, type_name: &field.type_name, unit: &partitioning.unit })
    }

    pub fn can_have_too_many(&self) -> bool {
        matches!(self.unit, "HOUR" | "DAY")
    }

    /// The query for [`Survey::read`]. `rows` gives a `value` of the column, whether the job `changes` its partition,
    /// and whether the table `has` that row.
    pub fn survey(&self, rows: &str) -> String {
        let (zone, unit) = (if self.type_name == "TIMESTAMP" { ", 'UTC'" } else { "" }, self.unit);
        format!(
            "SELECT IF(is_other, '{OTHER}', CAST(start AS STRING)), CAST(DATETIME_ADD(start, INTERVAL 1 {unit}) AS STRING),
  LOGICAL_OR(changes), COUNTIF(has)
FROM (SELECT *, IF(is_other, NULL, DATETIME_TRUNC(DATETIME(value{zone}), {unit})) AS start
  FROM (SELECT *, EXTRACT(YEAR FROM DATETIME(value{zone})) NOT BETWEEN 1960 AND 2159 AS is_other FROM (\n{rows}\n)))
GROUP BY is_other, start ORDER BY start LIMIT {}",
            MAX_PARTITIONS + 1
        )
    }

    /// Holds for a row of this alias in one of the partitions that the job changes.
    pub fn condition(&self, row: &str, Survey(partitions): &Survey) -> String {
        let column = format!("{row}.{}", quote_identifier(self.column));
        let constant = |time: &str| {
            let text = match self.type_name {
                "DATE" => time.chars().take(10).collect(),
                "TIMESTAMP" => format!("{time}+00"),
                _ => time.into(),
            };
            format!("{} {}", self.type_name, quote_string(&text))
        };
        let (mut tests, mut ranges) = (Vec::new(), Vec::<(&str, &str)>::new());
        for partition in partitions.iter().filter(|partition| partition.changes) {
            match (partition.start.as_deref(), partition.end.as_deref(), ranges.len()) {
                (Some(start), Some(end), count) => match ranges.last_mut() {
                    Some(last) if last.1 == start || count == MAX_RANGES => last.1 = end,
                    _ => ranges.push((start, end)),
                },
                (Some(_), None, _) => tests.push(format!(
                    "{column} < {} OR {column} >= {}",
                    constant("1960-01-01 00:00:00"),
                    constant("2160-01-01 00:00:00")
                )),
                (None, ..) => tests.push(format!("{column} IS NULL")),
            }
        }
        tests.extend(
            ranges.iter().map(|(start, end)| {
                format!("{column} >= {} AND {column} < {}", constant(start), constant(end))
            }),
        );
        // Such a job changes nothing, and this reads one partition at most.
        if tests.is_empty() { format!("({column} IS NULL)") } else { format!("({})", tests.join(" OR ")) }
    }
}

impl Survey {
    /// `None` if these are not the rows of [`Scheme::survey`].
    pub fn read(rows: Vec<Vec<Option<String>>>) -> Option<Self> {
        let partition = |row: Vec<Option<String>>| {
            let [start, end, changes, rows] = <[_; 4]>::try_from(row).ok()?;
            Some(Partition { start, end, changes: changes?.parse().ok()?, rows: rows?.parse().ok()? })
        };
        rows.into_iter().map(partition).collect::<Option<_>>().map(Self)
    }

    /// Whether the job and its table stay within BigQuery's limits. Splitting the job would show readers half a compaction.
    pub fn fits(&self) -> bool {
        let changed = self.0.iter().filter(|partition| partition.changes).count();
        changed as u64 <= MAX_PARTITIONS_OF_A_JOB && self.0.len() as u64 <= MAX_PARTITIONS
    }

    /// Of the table's rows, those in the partitions that the job changes.
    pub fn share(&self) -> Option<f32> {
        let rows = |only_changed: bool| {
            self.0.iter().filter(|it| it.changes || !only_changed).map(|it| it.rows).sum::<u64>()
        };
        (rows(false) > 0).then(|| rows(true) as f32 / rows(false) as f32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_become_one_range_and_the_two_odd_partitions_are_named() {
        let day = |day: u8| Some(format!("2026-01-0{day} 00:00:00"));
        let row = |start, end, changes: bool| vec![start, end, Some(changes.to_string()), Some("2".into())];
        let days = (1..=4).map(|number| row(day(number), day(number + 1), number != 3));
        let rows = [row(None, None, true), row(Some(OTHER.into()), None, true)].into_iter().chain(days);
        let survey = Survey::read(rows.collect()).unwrap();
        let condition = Scheme { column: "d", type_name: "DATE", unit: "DAY" }.condition("t", &survey);
        let expected = "(d IS NULL OR d < '1960-01-01' OR d >= '2160-01-01' OR d >= '2026-01-01' AND d < '2026-01-03' \
                        OR d >= '2026-01-04' AND d < '2026-01-05')";
        assert_eq!(condition.replace("t.`d`", "d").replace("DATE ", ""), expected);
        assert_eq!(survey.share(), Some(10.0 / 12.0));
    }
}
