"""Loads the WebAssembly build of GoogleSQL that the zetasql package ships, and calls its local service.

The package's own client copies memory a byte at a time and compiles the module at every start, so only the
module and the message classes are taken from it. Run as a script with a directory, this fills that cache.
"""

import ctypes
import fcntl
import functools
import hashlib
import importlib
import importlib.metadata
import os
import re
import sys
import zlib
from pathlib import Path
from typing import Any

import wasmtime

# These have no type information, and mypy need not read their megabytes of generated code.
service: Any = importlib.import_module("zetasql.wasi._pb2.zetasql.local_service.local_service_pb2")
options: Any = importlib.import_module("zetasql.wasi._pb2.zetasql.public.options_pb2")
types: Any = importlib.import_module("zetasql.wasi._pb2.zetasql.public.type_pb2")

# A syntax tree soon passes protobuf's default limit of 100 levels.
importlib.import_module("google._upb._message").SetAllowOversizeProtos(True)

# Parts of GoogleSQL that BigQuery lacks.
ABSENT_FEATURES = re.compile(
    r"JSON_TYPE_COMPARISON|TIMESTAMP_(NANOS|PICOS|PRECISION)|PROTO|UUID_TYPE|MAP_TYPE|SQL_GRAPH"
    r"|ARRAY_(EQUALITY|ORDERING|GREATEST_LEAST|OF_ARRAY)|CAST_DIFFERENT_ARRAY_TYPES|LIMIT_OFFSET_EXPRESSIONS"
    r"|LATERAL|LIMIT_ALL|STRING_LITERAL_TO_BYTES|DML_RETURNING|ON_CONFLICT|FOR_UPDATE|BRACED|WITH_GROUP_ROWS"
)


class SqlError(Exception):
    """The statement is invalid, fails when it runs, or needs something that the emulator lacks."""


@functools.cache
def versions() -> str:
    return "-".join(f"{name}-{importlib.metadata.version(name)}" for name in ("zetasql", "wasmtime"))


def compiled(engine: wasmtime.Engine, cache: Path) -> wasmtime.Module:
    cache.mkdir(parents=True, exist_ok=True)
    path = cache / f"{versions()}.cwasm"
    # Compiling takes half a minute of every core, so emulators that start together let one of them do it.
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            return wasmtime.Module.deserialize_file(engine, str(path))
        except wasmtime.WasmtimeError:
            print("compiling GoogleSQL; later starts will use the cache", file=sys.stderr)
        module = wasmtime.Module.from_file(engine, importlib.import_module("zetasql.wasi").get_wasm_path())
        draft = path.with_suffix(".draft")
        draft.write_bytes(module.serialize())
        draft.replace(path)
        return module


class GoogleSql:
    def __init__(self, cache: Path) -> None:
        config = wasmtime.Config()
        config.shared_memory = True
        engine = wasmtime.Engine(config)
        wasi = wasmtime.WasiConfig()
        wasi.inherit_stderr()
        zones = Path(str(importlib.import_module("tzdata").__file__)).with_name("zoneinfo")
        wasi.preopen_dir(str(zones), "/usr/share/zoneinfo")
        self._store = wasmtime.Store(engine)
        self._store.set_wasi(wasi)
        linker = wasmtime.Linker(engine)
        linker.define_wasi()
        self._exports: Any = linker.instantiate(self._store, compiled(engine, cache)).exports(self._store)
        self._invoke("_initialize")
        self.time_zone = "UTC"
        # Only evaluating depends on more than its request, and each use of a view analyzes that again.
        self._recall = functools.lru_cache(maxsize=128)(self._look_up)
        self._answers = cache / f"{versions()}.answers"
        self._answers.mkdir(exist_ok=True)

        request = service.LanguageOptionsRequest(maximum_features=True)
        self.language = service.AnalyzeRequest().options.language_options
        self.language.ParseFromString(self._call("GetLanguageOptions", request))
        features = self.language.enabled_language_features
        features[:] = [f for f in features if not ABSENT_FEATURES.search(options.LanguageFeature.Name(f))]
        features.extend(
            [
                options.FEATURE_COLLATION_SUPPORT,
                options.FEATURE_DISABLE_FLOAT32,
                options.FEATURE_ENFORCE_MICROS_MODE_IN_INTERVAL_TYPE,
            ]
        )
        self.language.product_mode = options.PRODUCT_EXTERNAL
        self.language.ClearField("supported_statement_kinds")
        self.language.reserved_keywords[:] = ["QUALIFY"]

    def memory_size(self) -> int:
        return int(self._exports["memory"].data_len())

    def _invoke(self, name: str, *arguments: int) -> int:
        # WebAssembly returns addresses as signed numbers.
        return int(self._exports[name](self._store, *arguments) or 0) & 0xFFFF_FFFF

    def _read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(self._base() + address, size)

    def _base(self) -> int:
        return ctypes.addressof(self._exports["memory"].data_ptr().contents)

    def _call(self, method: str, request: Any) -> bytes:
        data = request.SerializeToString(deterministic=True)
        return self._send(method, data) if method == "EvaluateQuery" else self._recall(method, data)

    def _look_up(self, method: str, data: bytes) -> bytes:
        """Analyzing a history's view takes a third of a second, and most tests make the same views."""
        path = self._answers / f"{method}-{hashlib.sha256(data).hexdigest()}"
        if path.exists():
            return zlib.decompress(path.read_bytes())
        answer, draft = self._send(method, data), self._answers / f"{os.getpid()}.draft"
        draft.write_bytes(zlib.compress(answer, 1))
        draft.replace(path)
        return answer

    def _send(self, method: str, data: bytes) -> bytes:
        # The service writes the size of its answer into the four bytes before the request.
        size = self._invoke("wasm_malloc", 4 + len(data))
        if not size:
            raise MemoryError
        ctypes.memmove(self._base() + size + 4, data, len(data))
        answer = self._invoke(f"ZetaSqlLocalService_{method}", size + 4, len(data), size)
        length = int.from_bytes(self._read(size, 4), "little")
        self._invoke("wasm_free", size)
        if not answer:
            error = self._read(self._invoke("wasm_get_last_error"), self._invoke("wasm_get_last_error_size"))
            raise SqlError(re.sub(r"^Code: \d+, Message: ", "", error.decode(errors="replace")))
        result = self._read(answer, length)
        self._invoke("wasm_free", answer)
        return result

    def parse(self, sql: str) -> Any:
        request = service.ParseRequest(sql_statement=sql, options=self.language)
        return service.ParseResponse.FromString(self._call("Parse", request)).parsed_statement

    def parse_script(self, sql: str) -> Any:
        request = service.ParseRequest(sql_statement=sql, options=self.language, allow_script=True)
        script = service.ParseResponse.FromString(self._call("Parse", request)).parsed_script
        return script.statement_list_node.statement_list

    def table_names(self, sql: str) -> set[tuple[str, ...]]:
        request = service.ExtractTableNamesFromStatementRequest(sql_statement=sql, options=self.language)
        answer = self._call("ExtractTableNamesFromStatement", request)
        names = service.ExtractTableNamesFromStatementResponse.FromString(answer).table_name
        return {tuple(name.table_name_segment) for name in names}

    def new_request(self, sql: str) -> Any:
        """A request with the built-in functions and no tables. It serves `analyze` and `evaluate` alike."""
        request = service.EvaluateQueryRequest(sql=sql)
        request.options.language_options.CopyFrom(self.language)
        request.options.default_timezone = self.time_zone
        request.simple_catalog.name = "bigquery"
        request.simple_catalog.builtin_function_options.language_options.CopyFrom(self.language)
        return request

    def analyze(self, request: Any) -> Any:
        analysis = service.AnalyzeRequest(
            sql_statement=request.sql, options=request.options, simple_catalog=request.simple_catalog
        )
        return service.AnalyzeResponse.FromString(self._call("Analyze", analysis)).resolved_statement

    def evaluate(self, request: Any) -> Any:
        return service.EvaluateQueryResponse.FromString(self._call("EvaluateQuery", request))


if __name__ == "__main__":
    GoogleSql(Path(sys.argv[1]))
