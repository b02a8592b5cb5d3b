{{ config(materialized='bq_cdc_incremental', unique_key='id', cluster_by='id') }}

-- Keep the key and _etl_deleted, and filter by no other column, since a deleted row may have only those.
select * except (_etl_exact, _etl_changed_at)
from {{ bq_cdc_changes(source('shop', 'orders')) }}
