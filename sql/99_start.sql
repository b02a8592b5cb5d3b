SELECT bq_cdc._require_unpublished(), bq_cdc._wake_at_commit();
