"""Rows of BigQuery's REST API as Python values."""

import base64
import enum
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Field = Mapping[str, Any]


class Null(enum.Enum):
    JSON = "null"


# A JSON column's own null, as opposed to SQL's NULL. Inside an array or object, null is None.
JSON_NULL = Null.JSON


def _json(text: str) -> Any:
    value = json.loads(text, parse_float=Decimal)
    return JSON_NULL if value is None else value


DECODERS: dict[str, Callable[[str], Any]] = {
    "INTEGER": int,
    "INT64": int,
    "FLOAT": float,
    "FLOAT64": float,
    "BOOLEAN": lambda text: text == "true",
    "BOOL": lambda text: text == "true",
    "NUMERIC": Decimal,
    "BIGNUMERIC": Decimal,
    "BYTES": base64.b64decode,
    "DATE": date.fromisoformat,
    "TIME": time.fromisoformat,
    "DATETIME": datetime.fromisoformat,
    # Requests ask for useInt64Timestamp, because the default form is a float and loses microseconds.
    "TIMESTAMP": lambda text: EPOCH + timedelta(microseconds=int(text)),
    "JSON": _json,
}


def decode_row(fields: Sequence[Field], row: Mapping[str, Any]) -> dict[str, Any]:
    return {field["name"]: _cell(field, cell["v"]) for field, cell in zip(fields, row["f"], strict=True)}


def _cell(field: Field, value: Any) -> Any:
    if field.get("mode") == "REPEATED":
        return [_element(field, element["v"]) for element in value or []]
    return _element(field, value)


def _element(field: Field, value: Any) -> Any:
    if value is None:
        return None
    if field["type"] in ("RECORD", "STRUCT"):
        return decode_row(field["fields"], value)
    return DECODERS.get(field["type"], str)(value)
