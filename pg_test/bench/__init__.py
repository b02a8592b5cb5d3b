"""Measures bq_cdc against baselines taken in the same run. docs/performance.md gives the method."""
