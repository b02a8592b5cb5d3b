# Run with: promtool test rules packaging/alerts-test.yml
# Each case has a healthy series beside the faulty one, and lists every alert that fires.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a sidecar is down, and a restart is no alarm
    interval: 1m
    input_series:
      - {series: 'up{job="bq_cdc", instance="a"}', values: 0x10}
      - {series: 'up{job="bq_cdc", instance="b"}', values: 1x3 0 0 1x5}
      - {series: 'up{job="other"}', values: 0x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="BqCdcSidecarDown"}', value: 1}

  - name: the only database goes, which is one alert
    interval: 1m
    input_series:
      - {series: 'bq_cdc_sessions{instance="a"}', values: 1 0x20}
      - {series: 'bq_cdc_database_problem{instance="a", database="shop"}', values: 0 stale}
      - {series: 'bq_cdc_sessions{instance="b"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="BqCdcNoDatabase"}', value: 1}

  - name: one of two databases goes
    interval: 1m
    input_series:
      - {series: 'bq_cdc_sessions', values: 2 1x20}
      - {series: 'bq_cdc_database_problem{database="shop"}', values: 0 stale}
      - {series: 'bq_cdc_database_problem{database="crm"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="BqCdcDatabaseGone"}', value: 1}

  - name: failing workers hide their tables' errors
    interval: 1m
    input_series:
      - {series: 'bq_cdc_database_problem{database="shop"}', values: 1x10}
      - {series: 'bq_cdc_table_state{database="shop", table="a", state="error"}', values: 1x10}
      - {series: 'bq_cdc_database_problem{database="crm"}', values: 0x10}
      - {series: 'bq_cdc_table_state{database="crm", table="b", state="error"}', values: 1x10}
      - {series: 'bq_cdc_table_state{database="crm", table="c", state="error"}', values: 0x10}
      - {series: 'bq_cdc_table_state{database="crm", table="c", state="streaming"}', values: 1x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="BqCdcWorkersFailing"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="BqCdcWorkersFailing"}', value: 1}
          - {labels: '{alertname="BqCdcTableFailing"}', value: 1}

  - name: lag and retained WAL grow
    interval: 1m
    input_series:
      - {series: 'bq_cdc_lag_seconds{database="shop"}', values: 0+60x30}
      - {series: 'bq_cdc_lag_seconds{database="crm"}', values: 2x30}
      - {series: 'bq_cdc_retained_wal_bytes{database="shop"}', values: 0+1000000000x30}
      - {series: 'bq_cdc_retained_wal_bytes{database="crm"}', values: 1000000000x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="BqCdcLagging"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BqCdcLagging"}', value: 1}
          - {labels: '{alertname="BqCdcWalRetained"}', value: 1}

  - name: many appends fail, and few are no alarm
    interval: 1m
    input_series:
      - {series: 'bq_cdc_append_errors_total{instance="a", kind="quota"}', values: 0+20x30}
      - {series: 'bq_cdc_append_seconds_count{instance="a"}', values: 0+100x30}
      - {series: 'bq_cdc_append_errors_total{instance="b", kind="transient"}', values: 0+1x30}
      - {series: 'bq_cdc_append_seconds_count{instance="b"}', values: 0+100x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BqCdcAppendsFailing"}', value: 1}

  - name: a value is flagged
    interval: 1m
    input_series:
      - {series: 'bq_cdc_table_flagged_values_total{table="a"}', values: 0x5 1x80}
      - {series: 'bq_cdc_table_flagged_values_total{table="b"}', values: 7x85}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="BqCdcValuesFlagged"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples: []
