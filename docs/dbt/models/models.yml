version: 2

models:
  - name: fct_orders
    description: The orders as Postgres had them at the time in fct_orders_cursor.
    columns:
      - name: id
        data_tests: [unique, not_null]

  - name: dim_customers
    description: >
      A row for each version of each customer. Join it by id, where effective_from <= a time
      and that time < effective_to.
