//! The conversation of `bq_cdc.compact`.
