{{ config(materialized='table') }}

select
    * except (valid_from, valid_to, _etl_effective_from, _etl_effective_to, _etl_is_current,
        _etl_change_sequence_number, _etl_exact),
    _etl_effective_from as effective_from,
    _etl_effective_to as effective_to,
    _etl_is_current as is_current
from {{ bq_cdc_versions(source('shop', 'customers')) }}
-- A version that its own transaction replaced lasted no time.
where _etl_effective_from < _etl_effective_to
