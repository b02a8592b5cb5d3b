version: 2

sources:
  - name: shop
    description: Histories, which were added with write_mode => 'append_only'.
    schema: "{{ var('bq_cdc_dataset', 'replica') }}"
    config:
      # This time moves on an idle table too. While it is NULL, dbt reports an error.
      loaded_at_query: >
        select synced_through
        from {{ this.replace_path(identifier='_bq_cdc_sync') }}
        where bq_name = '{{ this.identifier }}'
      freshness:
        warn_after: {count: 5, period: minute}
        error_after: {count: 1, period: hour}
    tables:
      - name: orders
      - name: customers
