"""Performs one task after another for the emulator, which is at the other end of the pipes.

The emulator sends a task. This process asks for the tables that the task names and for the changes that it
makes, and ends with a verdict: the statement's type and any result, or an error.
"""

import os
import select
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from billing import bill
from definitions import define
from googlesql import GoogleSql, SqlError
from mutations import DML, mutate
from pipe import RefusedError, receive, send
from statements import Scope, Statement
from trees import Json, parameter_text, span, unsupported

# WebAssembly never gives memory back, so a process that has grown this large makes way for a new one.
MAX_MEMORY = 1 << 30


def bind(engine: GoogleSql, parameters: list[Json]) -> list[tuple[str, Any, Any]]:
    if not parameters:
        return []
    if not all(parameter.get("name") for parameter in parameters):
        raise unsupported("positional parameters")
    try:
        texts = [parameter_text(p["parameterType"], p.get("parameterValue") or {}) for p in parameters]
    except (KeyError, TypeError, AttributeError) as error:
        raise SqlError(f"Invalid query parameter: {error!r}") from error
    answer = engine.evaluate(engine.new_request("SELECT " + ", ".join(texts)))
    triples = zip(parameters, answer.prepared.columns, answer.content.table_data.row[0].cell, strict=True)
    return [(parameter["name"], column.type, value) for parameter, column, value in triples]


def perform(engine: GoogleSql, task: Json) -> tuple[Json, bytes]:
    engine.time_zone = task["zone"] or "UTC"
    if task["goal"] == "view":
        scope = Scope(engine, task["project"]).inside(task, task["arguments"])
        return {"fields": Statement(scope, task["sql"]).as_view()}, b""
    if ";" in task["sql"] and len(parts := engine.parse_script(task["sql"])) > 1:
        return {
            "type": "SCRIPT",
            "script": [task["sql"].encode()[span(part)].decode() for part in parts],
        }, b""
    scope = Scope(engine, task["project"], task["dataset"], parameters=bind(engine, task["parameters"]))
    statement, run = Statement(scope, task["sql"]), task["goal"] == "run"
    if statement.kind == "Query":
        verdict = {"type": "SELECT", "fields": statement.fields}
    else:
        verdict = {"type": mutate(statement, run) if statement.kind in DML else define(statement, run)}
    rows = statement.run().SerializeToString() if run and statement.kind == "Query" else b""
    if task["is_billed"]:
        bill(statement, is_dry=not run)
    return verdict, rows


def exit_with_parent() -> None:
    """Ends the process when its input closes, even in the middle of a query."""
    poller = select.poll()
    poller.register(sys.stdin, select.POLLHUP)
    poller.poll()
    os._exit(0)


def main(cache: str) -> None:
    threading.Thread(target=exit_with_parent, daemon=True).start()
    sys.setrecursionlimit(20_000)
    engine = GoogleSql(Path(cache))
    while True:
        task, _ = receive()
        damaged = False
        try:
            verdict, data = perform(engine, task)
        except (SqlError, RefusedError) as error:
            verdict, data = {"error": str(error)}, b""
        except Exception as error:
            # A trap leaves the module's memory in an unknown state.
            traceback.print_exc()
            verdict, data = {"error": f"The emulator's SQL evaluator failed: {error!r:.300}"}, b""
            damaged = True
        exiting = damaged or engine.memory_size() > MAX_MEMORY
        send({**verdict, "exiting": exiting}, data)
        if exiting:
            return
