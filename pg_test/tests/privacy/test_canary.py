"""A short canary run, and proof that it can fail."""

import pytest

from canary import episode
from canary.oracle import Leak

REPLACE = "CREATE OR REPLACE FUNCTION bq_cdc.{} LANGUAGE sql RETURN {}"
SABOTAGE = {
    # The hooks write to no table that has another number of columns than they know, dropped ones included.
    "former_names": "ALTER TABLE bq_cdc.catalog_changes ADD x int; ALTER TABLE bq_cdc.catalog_changes DROP x",
    "inheritance": REPLACE.format("_forebears(heir oid) RETURNS SETOF oid", "0::oid"),
    "names_of_the_schema": REPLACE.format("_restricted_in(wanted jsonb) RETURNS jsonb", "'[]'::jsonb"),
    "lasting_exclusions": REPLACE.format("_is_excluded(subject oid) RETURNS boolean", "false"),
}


def test_a_short_run_leaks_nothing():
    # Both seeds have a polled table.
    tally = episode.run(seed=23) + episode.run(seed=8)
    print(tally)
    assert all(
        tally[name] for name in ("plain values in BigQuery", "paste_hint done", "rebuild done", "restores")
    )


@pytest.mark.parametrize("fix", SABOTAGE)
def test_it_fails_with_a_fix_taken_out(fix):
    with pytest.raises(Leak):
        for seed in range(1, 9):
            episode.run(seed, SABOTAGE[fix])
