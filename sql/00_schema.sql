\echo Use "CREATE EXTENSION bq_cdc" to load this file. \quit

CREATE SCHEMA bq_cdc;
COMMENT ON SCHEMA bq_cdc IS 'Replication to BigQuery';
