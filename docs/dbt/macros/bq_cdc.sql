{% macro bq_cdc_versions(history) %}
    {{ return(history.replace_path(identifier=history.identifier ~ '_versions')) }}
{% endmacro %}


{# Without times it gives every row, as `dbt show` needs. bq_cdc_incremental puts each run's times in. #}
{% macro bq_cdc_changes(history, after=none, through=none) %}
    {{ return('{}({}, {})'.format(
        history.replace_path(identifier=history.identifier ~ '_changes'),
        "timestamp '" ~ after ~ "'" if after else 'null',
        "timestamp '" ~ through ~ "'" if through else 'current_timestamp()')) }}
{% endmacro %}


{# It is text, so that it keeps its microseconds, or none while the first copy is incomplete. #}
{% macro bq_cdc_synced_through(history) %}
    {% set query %}
        select cast(max(synced_through) as string)
        from {{ history.replace_path(identifier='_bq_cdc_sync') }}
        where bq_name = '{{ history.identifier }}'
    {% endset %}
    {{ return(run_query(query)[0][0]) }}
{% endmacro %}


{#
    The feed gives no row when a column is added, renamed or dropped, or when the history is made anew.
    This text changes at each of those, and when the model is edited. The history's own columns show a
    column that was dropped and added again under one name.
#}
{% macro bq_cdc_fingerprint(history, sql) %}
    {% set query %}
        select cast(creation_time as string)
        from {{ history.include(identifier=false) }}.INFORMATION_SCHEMA.TABLES
        where table_name = '{{ history.identifier }}'
    {% endset %}
    {% set parts = [sql, run_query(query)[0][0]] %}
    {% set columns = adapter.get_column_schema_from_query(get_empty_subquery_sql(sql)) %}
    {% for column in adapter.get_columns_in_relation(history) + columns %}
        {% do parts.append(column.name ~ ' ' ~ column.data_type) %}
    {% endfor %}
    {{ return(local_md5(parts | join('\n'))) }}
{% endmacro %}
