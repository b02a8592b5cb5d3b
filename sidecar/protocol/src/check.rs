//! The conversation of `bq_cdc.check`.
