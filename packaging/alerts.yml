# Prometheus alert rules for bq_cdc. They expect the sidecar to be scraped by a job named bq_cdc.
groups:
  - name: bq_cdc
    rules:
      - alert: BqCdcSidecarDown
        expr: up{job="bq_cdc"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The sidecar at {{ $labels.instance }} does not answer"
          description: "While it is down, Postgres keeps all WAL for it. Read its log and start it."

      - alert: BqCdcNoDatabase
        expr: bq_cdc_sessions == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No database is connected to the sidecar at {{ $labels.instance }}"
          description: "Check that Postgres is up, then run: SELECT * FROM bq_cdc.status;"

      - alert: BqCdcDatabaseGone
        expr: >-
          (max_over_time(bq_cdc_database_problem[6h]) unless bq_cdc_database_problem)
          and on (job, instance) bq_cdc_sessions > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Database {{ $labels.database }} is no longer connected"
          description: "Unless bq_cdc was removed from it, run there: SELECT * FROM bq_cdc.status;"

      - alert: BqCdcWorkersFailing
        expr: bq_cdc_database_problem == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The workers in database {{ $labels.database }} fail or hang"
          description: "For the cause and the fix, run: SELECT * FROM bq_cdc.status;"

      - alert: BqCdcTableFailing
        # Failing workers put every table in error, and have their own alert.
        expr: >-
          bq_cdc_table_state{state="error"} == 1
          unless on (job, instance, database) bq_cdc_database_problem == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Table {{ $labels.dataset }}.{{ $labels.table }} is not being replicated"
          description: "For the cause and the fix, run: SELECT * FROM bq_cdc.tables WHERE state = 'error';"

      - alert: BqCdcLagging
        expr: bq_cdc_lag_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "BigQuery is {{ $value | humanizeDuration }} behind database {{ $labels.database }}"
          description: "A paused or failing table counts too. Run: SELECT * FROM bq_cdc.tables;"

      - alert: BqCdcWalRetained
        # Set this well under bq_cdc.max_retained_wal, at which lagging tables are copied again.
        expr: bq_cdc_retained_wal_bytes > 10 * 1024 ^ 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The slot of database {{ $labels.database }} keeps {{ $value | humanize1024 }}B of WAL"
          description: "Mend or resume the lagging tables, or end a long transaction."

      - alert: BqCdcAppendsFailing
        expr: >-
          sum by (job, instance) (rate(bq_cdc_append_errors_total[5m]))
          > 0.1 * sum by (job, instance) (rate(bq_cdc_append_seconds_count[5m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Many appends of the sidecar at {{ $labels.instance }} fail"
          description: "They are sent again. The label kind of bq_cdc_append_errors_total gives the cause."

      - alert: BqCdcValuesFlagged
        expr: increase(bq_cdc_table_flagged_values_total[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: "BigQuery could not take some values of {{ $labels.dataset }}.{{ $labels.table }} as they were"
          description: "Run: SELECT * FROM bq_cdc.flagged_values;"
