{#
    An incremental model that selects from the bq_cdc_changes of its one source. dbt's own incremental
    materialization can neither delete rows nor decide by itself to load everything again.

    The table <model>_cursor holds the end of the last window, so a window without rows moves it too.
#}
{% materialization bq_cdc_incremental, adapter='bigquery' %}
    {% set history = source(*model.sources[0]) %}
    {% if bq_cdc_changes(history) not in sql %}
        {% do exceptions.raise_compiler_error('Select from bq_cdc_changes(source(...)), and give it no times.') %}
    {% endif %}
    {% set table = this.incorporate(type='table') %}
    {% set cursor = table.replace_path(identifier=table.identifier ~ '_cursor') %}
    {% set existing, has_cursor = load_relation(table), load_relation(cursor) is not none %}
    {% set through = bq_cdc_synced_through(history) %}

    {% if through is none %}
        {% set message = history.identifier ~ ' has no complete copy in BigQuery' %}
        {% if existing is none %}
            {% do exceptions.raise_compiler_error(message ~ '. Run this again once it has one.') %}
        {% endif %}
        {% do exceptions.warn(message ~ ', so ' ~ table.identifier ~ ' stays as it is.') %}
        {% call noop_statement('main', 'UNCHANGED') %}{% endcall %}
        {{ return({'relations': [table]}) }}
    {% endif %}

    {{ run_hooks(pre_hooks) }}

    {% set fingerprint = bq_cdc_fingerprint(history, sql) %}
    {% set after = none %}
    {% if existing and has_cursor and not should_full_refresh() %}
        {% set query %}
            select cast(max(synced_through) as string) from {{ cursor }} where fingerprint = '{{ fingerprint }}'
        {% endset %}
        {% set after = run_query(query)[0][0] %}
    {% endif %}

    {# BigQuery prunes the history's partitions because both times are literals. #}
    {% set window = sql | replace(bq_cdc_changes(history), bq_cdc_changes(history, after, through)) %}

    {#
        A window is right only for a table that stands exactly at its beginning. So there is no cursor
        while the table changes, and the run after a failed one loads everything again.
    #}
    {% if has_cursor %}
        {% do run_query('delete from ' ~ cursor ~ ' where true') %}
    {% endif %}

    {# BigQuery cannot replace a table with one that is partitioned or clustered in another way. #}
    {% set partitioning = adapter.parse_partition_by(config.get('partition_by')) %}
    {% if after is none and not adapter.is_replaceable(existing, partitioning, config.get('cluster_by')) %}
        {% do adapter.drop_relation(existing) %}
    {% endif %}

    {% call statement('main') %}
        {% if after is none %}
            {% set rows %}
                select * except (_etl_deleted) from (
                    {{ window }}
                ) where not _etl_deleted
            {% endset %}
            {{ create_table_as(false, table, rows) }}
        {% else %}
            {% set key = config.require('unique_key') %}
            {% set names = adapter.get_columns_in_relation(table) | map(attribute='quoted') | list %}
            merge into {{ table }} as kept
            using (
                {{ window }}
            ) as changed
            on {% for name in ([key] if key is string else key) -%}
                kept.{{ name }} = changed.{{ name }}{{ ' and ' if not loop.last }}
            {%- endfor %}
            when matched and changed._etl_deleted then delete
            when matched then update set {% for name in names -%}
                {{ name }} = changed.{{ name }}{{ ', ' if not loop.last }}
            {%- endfor %}
            when not matched and not changed._etl_deleted then
                insert ({{ names | join(', ') }}) values ({{ names | join(', ') }})
        {% endif %}
    {% endcall %}

    {% call statement('cursor') %}
        create or replace table {{ cursor }} as
        select timestamp '{{ through }}' as synced_through, '{{ fingerprint }}' as fingerprint
    {% endcall %}

    {{ run_hooks(post_hooks) }}
    {% do apply_grants(table, config.get('grants'), should_revoke(existing, after is none)) %}
    {% do persist_docs(table, model) %}
    {{ return({'relations': [table]}) }}
{% endmaterialization %}
