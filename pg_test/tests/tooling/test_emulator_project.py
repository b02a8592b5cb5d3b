"""The emulator's policies, roles and defaults, through Google's own clients."""

import datetime

import pytest
from support.google_clients import BigQuery, Proto, bigquery, errors, outcome

from harness.emulator import ADMINISTRATOR, SERVICE_ACCOUNT

TAG = "projects/p/locations/us/taxonomies/1/policyTags/2"
DAY_MS = 86_400_000


def policy(bq, name, member, predicate, table="t"):
    bq.query(f"CREATE ROW ACCESS POLICY {name} ON d.{table} GRANT TO ('{member}') FILTER USING ({predicate})")


def set_dataset(bq, **properties):
    bq.rest._connection.api_request("PATCH", "/projects/p/datasets/d", data=properties)


def test_row_policies_filter_queries_without_an_error_and_refuse_all_else(bq: BigQuery) -> None:
    stream = bq.table("t", {"id": "INT64", "v": "STRING"}, key=["id"])
    bq.query("INSERT d.t VALUES (1, 'a'), (2, 'b'); CREATE VIEW d.v AS SELECT v FROM d.t")
    policy(bq, "others", "user:ann@example.com", "TRUE")
    assert bq.query("SELECT * FROM d.v") == []
    policy(bq, "odd", ADMINISTRATOR, "MOD(id, 2) = 1")
    job = bq.rest.query("SELECT * FROM d.v")
    assert [row.values() for row in job.result()] == [("a",)]
    assert bq.rest.get_job(job)._properties["statistics"]["rowLevelSecurityStatistics"]
    for action in (lambda: bq.rows("t"), lambda: bq.query("DELETE d.t WHERE TRUE")):
        with pytest.raises(errors.Forbidden):
            action()
    upsert = Proto(id="int64", _CHANGE_TYPE="string")
    connection = bq.connect(stream, upsert)
    connection.send({"id": 3, "_CHANGE_TYPE": "UPSERT"})
    assert connection.ending() == "PERMISSION_DENIED"
    policy(bq, "whole", "allAuthenticatedUsers", "true")
    assert outcome(bq.connect(stream, upsert).append({"id": 3, "_CHANGE_TYPE": "UPSERT"})) == "OK"
    assert len(bq.rows("t")) == 3


def test_a_rename_keeps_policies_and_tags_and_a_replacement_drops_them(bq: BigQuery) -> None:
    bq.table("t", {"id": "INT64", "ssn": {"type": "STRING", "policyTags": {"names": [TAG]}}})
    bq.query("INSERT d.t VALUES (1, 'a'), (2, 'b')")
    policy(bq, "first", ADMINISTRATOR, "id = 1")
    bq.query("ALTER TABLE d.t RENAME TO u")
    assert bq.query("SELECT id FROM d.u") == [(1,)]
    with pytest.raises(errors.Forbidden, match="policy tag"):
        bq.query("SELECT * FROM d.u")
    bq.emulator.set_tag(TAG, masked=[ADMINISTRATOR])
    assert bq.query("SELECT * FROM d.u") == [(1, None)]
    bq.emulator.set_tag(TAG, readers=[ADMINISTRATOR])
    bq.query("CREATE OR REPLACE TABLE d.u AS SELECT * FROM d.u")
    bq.emulator.set_tag(TAG)
    assert bq.rows("u") == [(1, "a")]


def test_a_tag_takes_its_own_permission_and_outlasts_a_patch_that_omits_it(bq: BigQuery) -> None:
    tagged = {"ssn": {"type": "STRING", "policyTags": {"names": [TAG]}}}
    bq.table("t", tagged)
    bq.emulator.deny("bigquery.tables.setCategory")
    with pytest.raises(errors.Forbidden, match="setCategory"):
        bq.table("u", tagged)
    table = bigquery.Table("p.d.t", [bigquery.SchemaField("ssn", "STRING", description="kept")])
    assert bq.rest.update_table(table, ["schema"]).schema[0].policy_tags.names == (TAG,)
    bq.emulator.set_tag(TAG, masked=[ADMINISTRATOR])
    with pytest.raises(errors.Forbidden):
        bq.rows("t")


def test_roles_give_the_service_account_their_permissions_only_where_they_are_granted(bq: BigQuery) -> None:
    stream = bq.table("t", {"id": "INT64"})
    bq.emulator.set_roles(("roles/bigquery.jobUser", None), ("roles/bigquery.dataEditor", "other"))
    with pytest.raises(errors.Forbidden):
        bq.write.get_write_stream(name=stream, retry=None)
    bq.query(f'GRANT `roles/bigquery.dataEditor` ON SCHEMA `p`.d TO "{SERVICE_ACCOUNT}"')
    bq.write.get_write_stream(name=stream, retry=None)


def test_a_new_table_takes_its_datasets_expiry_and_collation(bq: BigQuery) -> None:
    set_dataset(
        bq,
        defaultTableExpirationMs=DAY_MS,
        defaultPartitionExpirationMs=9 * DAY_MS,
        defaultCollation="und:ci",
    )
    bq.table("dated", {"day": "DATE"}, timePartitioning={"type": "DAY", "field": "day"})
    bq.query("INSERT d.dated VALUES (CURRENT_DATE()), (CURRENT_DATE() - 30), (NULL)")
    assert len(bq.rows("dated")) == 2
    with pytest.raises(errors.BadRequest, match="collation"):
        bq.table("t", {"k": "STRING"}, clustering={"fields": ["k"]})
    bq.table("t", {"k": {"type": "STRING", "collation": ""}}, clustering={"fields": ["k"]})
    bq.emulator.advance(86_401)
    assert [table.table_id for table in bq.rest.list_tables("d")] == ["dated"]


def test_casts_use_the_projects_time_zone(bq: BigQuery) -> None:
    bq.emulator.settings(default_time_zone="Asia/Tokyo")
    query = "SELECT CAST(TIMESTAMP '2020-01-01 20:00:00+00' AS DATE)"
    assert bq.query(query) == [(datetime.date(2020, 1, 2),)]


def test_a_call_is_not_routed_by_a_location(bq: BigQuery) -> None:
    route = "write_location=projects/p/locations/us"
    connection = bq.connect(bq.table("t", {"id": "INT64"}), Proto(id="int64"), routing=route)
    connection.send({"id": 1})
    assert connection.ending() == "INVALID_ARGUMENT"
