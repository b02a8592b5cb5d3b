"""Values at the limits of their types, and what BigQuery must hold for each."""

import math
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal

from harness.bigquery import JSON_NULL
from harness.installation import major

LAST_INSTANT = datetime(9999, 12, 31, 23, 59, 59, 999999, tzinfo=UTC)
FIRST_INSTANT = datetime(1, 1, 1, tzinfo=UTC)

# The column's type, a literal, BigQuery's type, and the value there.
EXACT = [
    ("boolean", "false", "BOOL", False),
    ("smallint", "-32768", "INT64", -32768),
    ("integer", "0", "INT64", 0),
    ("bigint", "-9223372036854775808", "INT64", -(2**63)),
    ("real", "0.1", "FLOAT64", 0.1),
    ("float8", "-Infinity", "FLOAT64", -math.inf),
    ("numeric(12,2)", "-1234.5", "NUMERIC", Decimal("-1234.5")),
    # Postgres 14 has no negative scale.
    (f"numeric({'5,-3' if major() >= 15 else 8})", "12346000", "NUMERIC", 12346000),
    ("numeric(35)", "8" * 35, "BIGNUMERIC", int("8" * 35)),
    ("numeric", "12.345678901234567", "BIGNUMERIC", Decimal("12.345678901234567")),
    ("money", "92233720368547758.07", "NUMERIC", Decimal("92233720368547758.07")),
    ("money", "-0.05", "NUMERIC", Decimal("-0.05")),
    ("text", "", "STRING", ""),
    ("varchar(9)", "naïve 🎄", "STRING", "naïve 🎄"),
    ("char(4)", " a", "STRING", " a"),
    ("char(3)[]", "{a,NULL}", "JSON", ["a", None]),
    ("bytea", "\\x00ff", "BYTES", b"\x00\xff"),
    ("uuid", str(uuid.UUID(int=2**127 + 10)), "STRING", str(uuid.UUID(int=2**127 + 10))),
    ("date", "0044-03-15", "DATE", date(44, 3, 15)),
    ("time", "23:59:59.00001", "TIME", time(23, 59, 59, 10)),
    ("timestamp", "1999-12-31 23:59:59.5", "DATETIME", datetime(1999, 12, 31, 23, 59, 59, 500000)),
    ("timestamptz", "2024-01-01 00:00+05:30", "TIMESTAMP", datetime(2023, 12, 31, 18, 30, tzinfo=UTC)),
    ("timetz", "24:00+02", "STRING", "24:00:00+02"),
    ("interval", "1 year -2 days 3 s", "STRING", "1 year -2 days +00:00:03"),
    ("json", ' {"a": [1, 2.5, null]} ', "JSON", {"a": [1, Decimal("2.5"), None]}),
    ("jsonb", "null", "JSON", JSON_NULL),
    ("text[]", '{x,NULL,"NULL"}', "JSON", ["x", None, "NULL"]),
    ("text[]", "{}", "JSON", []),
    ("int[]", "{{5,6},{7,8}}", "JSON", [[5, 6], [7, 8]]),
    ("numeric[]", "{1.10,NaN}", "JSON", ["1.10", "NaN"]),
    ("box[]", "{(1,1),(0,0);(2,2),(0,0)}", "JSON", ["(1,1),(0,0)", "(2,2),(0,0)"]),
    ("level", "high", "STRING", "high"),
    ("level[]", "{low,high}", "JSON", ["low", "high"]),
    ("price", "9.5", "NUMERIC", Decimal("9.5")),
    ("pair", '(low,"2024-02-01 00:00+01")', "STRING", '(low,"2024-01-31 23:00:00+00")'),
    ("daterange", "empty", "STRING", "empty"),
    ("int2vector", "1 2", "STRING", "1 2"),
    ("hstore", "a=>1", "STRING", '"a"=>"1"'),
]

# The column's type, a literal, the stand-in, the reason, and the exact text if it is not the literal.
FLAGGED = [
    ("timestamptz", "infinity", LAST_INSTANT, "infinite", None),
    ("timestamptz", "-infinity", FIRST_INSTANT, "infinite", None),
    ("timestamptz", "9999-12-31 23:30-05", LAST_INSTANT, "out_of_range", "10000-01-01 04:30:00+00"),
    ("timestamp", "20231-05-01 00:00:00", LAST_INSTANT.replace(tzinfo=None), "out_of_range", None),
    ("date", "infinity", date.max, "infinite", None),
    ("date", "0044-03-15 BC", date.min, "out_of_range", None),
    ("time", "24:00:00", time.max, "out_of_range", None),
    ("numeric(10,2)", "NaN", None, "not_a_number", None),
    ("numeric", "-Infinity", None, "infinite", None),
    ("numeric", "9" * 60, None, "out_of_range", None),
    ("numeric", "0." + "3" * 45, Decimal("0." + "3" * 38), "too_precise", None),
    (
        "jsonb",
        '{"n": 123456789012345678901234567890}',
        {"n": Decimal("1.2345678901234568e29")},
        "too_precise",
        None,
    ),
    ("jsonb", '{"n": 0.12345678901234567890123}', {"n": Decimal("0.12345678901234568")}, "too_precise", None),
    ("json", '{"a":1,"a":2}', None, "duplicate_key", None),
    ("json", "1e400", Decimal("1.7976931348623157e308"), "too_precise", None),
    ("int[]", "[0:1]={1,2}", [1, 2], "array_bounds", None),
]
