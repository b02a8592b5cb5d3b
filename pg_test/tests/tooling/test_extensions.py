"""The optional extensions in the harness's private Postgres."""

import pytest

from harness.installation import installation


@pytest.mark.parametrize(
    ("name", "query", "expected"),
    [
        ("postgis", "SELECT ST_AsText(ST_Transform('SRID=3857;POINT(0 0)'::geometry, 4326))", "POINT(0 0)"),
        ("vector", "SELECT ('[1,2]'::vector + '[3,4]')::text", "[4,6]"),
    ],
    ids=["postgis", "vector"],
)
def test_an_optional_extension_loads(stack, name, query, expected):
    if not installation().has_extension(name):
        pytest.skip(f"this Postgres has no {name}")
    stack.sql(f"CREATE EXTENSION {name}")
    assert stack.sql(query) == [(expected,)]
