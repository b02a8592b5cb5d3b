//! The conversations of `bq_cdc.verify` and `bq_cdc.preview`.
