name: shop
# Give this profile a dataset of its own, in the project and the location of the one that bq_cdc writes to.
profile: shop
require-dbt-version: ">=1.10.0"

flags:
  send_anonymous_usage_stats: false
