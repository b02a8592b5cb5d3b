//! How a table in BigQuery is partitioned and clustered.
//!
//! The options name columns that may since have been dropped or given a type that BigQuery cannot
//! use for this. Replication then goes on without them.

use bq_cdc_bigquery_types::Partitioning;
use bq_cdc_protocol::intent::{Granularity, Placement};
use bq_cdc_protocol::schema::Schema;
use bq_cdc_protocol::types::Type;

use crate::layout::Mapped;

const MAX_CLUSTERING_COLUMNS: usize = 4;

fn can_cluster(bq_type: Type) -> bool {
    !matches!(bq_type, Type::Float64 | Type::Bytes | Type::Time | Type::Json)
}

fn can_partition(bq_type: Type, granularity: Granularity) -> bool {
    matches!(bq_type, Type::DateTime | Type::Timestamp)
        || bq_type == Type::Date && granularity != Granularity::Hour
}

/// A column that has been dropped still serves while the table has it, which spares a copy.
pub fn partitioning(placement: &Placement, columns: &[Mapped]) -> Option<Partitioning> {
    let partition = placement.partition?;
    let column = columns.iter().find(|column| column.attnum == partition.attnum)?;
    let unit = match partition.granularity {
        Granularity::Hour => "HOUR",
        Granularity::Day => "DAY",
        Granularity::Month => "MONTH",
        Granularity::Year => "YEAR",
    };
    can_partition(column.bq_type, partition.granularity).then(|| Partitioning::new(&column.name, unit))
}

/// The chosen columns or, failing those, as much of the key as BigQuery can cluster by.
pub fn clustering(placement: &Placement, schema: &Schema, columns: &[Mapped]) -> Vec<String> {
    let usable = |attnums: &[i16]| {
        let present = attnums.iter().filter_map(|&attnum| schema.column(attnum));
        let found = present
            .filter(|column| can_cluster(column.bq_type) && column.native().is_none())
            .filter_map(|column| {
                columns.iter().find(|found| (found.attnum, found.bq_type) == (column.attnum, column.bq_type))
            });
        found.take(MAX_CLUSTERING_COLUMNS).map(|column| column.name.clone()).collect::<Vec<_>>()
    };
    Some(usable(&placement.cluster))
        .filter(|chosen| !chosen.is_empty())
        .unwrap_or_else(|| usable(&schema.key))
}

/// For each option that cannot be followed, why. A column that the stream has yet to bring is no fault.
pub fn ignored(placement: &Placement, schema: &Schema) -> Vec<String> {
    let ignore = |option: &str, attnum: i16, suits: &dyn Fn(Type) -> bool| match schema.column(attnum) {
        Some(column) if !suits(column.bq_type) => Some(format!(
            "{option} goes without column \"{}\", which is now {} in BigQuery.",
            column.name,
            column.bq_type.name()
        )),
        None if attnum <= schema.last_attnum => Some(format!("{option} goes without a column that is gone.")),
        _ => None,
    };
    let partition = placement.partition.and_then(|partition| {
        ignore("partition_by", partition.attnum, &|bq_type| can_partition(bq_type, partition.granularity))
    });
    let cluster = placement.cluster.iter().filter_map(|&attnum| ignore("cluster_by", attnum, &can_cluster));
    partition.into_iter().chain(cluster).collect()
}
