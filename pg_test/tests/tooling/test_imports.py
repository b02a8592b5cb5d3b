"""Proof that scripts/check-imports can fail, and that it lets imports in one direction pass."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "scripts/check-imports"


def write(directory, files):
    for name, text in files.items():
        file = directory / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


def problems(repository, files, directory="sidecar/src"):
    write(repository / directory, files)
    result = subprocess.run([sys.executable, SCRIPT, repository], capture_output=True, text=True)
    assert result.returncode == (1 if result.stderr else 0)
    return result.stderr.splitlines()


def siblings(b):
    return {
        "lib.rs": "mod a; mod b; pub use a::A as Renamed;",
        "a.rs": "use crate::b::B;\npub struct A(B);",
        "b.rs": f"pub struct B;\n{b}",
    }


@pytest.mark.parametrize(
    "code",
    [
        "use crate::a::A;",
        "use super::{a::{self, A as Other}};",
        "use crate::Renamed;",
        "use crate::a; fn f(_: a::A) {}",
        "use crate::a::*; fn f(_: A) {}",
        "fn f<'a>(_: &'a str) { g('\"', self::super::a::A::new(), '\"') }",
        "#[cfg(test)] mod tests { fn f() {} } use crate::a::A;",
    ],
)
def test_a_cycle_is_reported_with_the_place_of_each_edge(tmp_path, code):
    assert problems(tmp_path, siblings(code)) == [
        "Import cycle: a -> b -> a",
        "    sidecar/src/a.rs:1: b::B",
        "    sidecar/src/b.rs:2: a::A",
    ]


@pytest.mark.parametrize(
    "code",
    [
        "/// See [`crate::a::A`].",
        "/* /* nested */ crate::a::A */",
        'const S: [&str; 2] = ["\\" crate::a::A", r#"" crate::a::A "#];',
        "#[cfg(test)] mod tests { use crate::a::A; }",
        "#[cfg(test)] mod tests;",
    ],
)
def test_comments_strings_and_tests_import_nothing(tmp_path, code):
    assert problems(tmp_path, siblings(code)) == []


@pytest.mark.parametrize(
    ("parent", "child", "is_cycle"),
    [
        ("pub struct P(c::C);", "use super::P;", True),
        ("pub use c::C; pub struct P(C);", "use crate::p::P;", True),
        ("pub use c::C; pub struct P;", "use super::P;", False),
        ("pub use d::D; pub struct P(c::C);", "use super::D;", False),
    ],
)
def test_a_parent_and_its_child_must_not_use_each_other(tmp_path, parent, child, is_cycle):
    files = {
        "main.rs": "mod p;",
        "p/mod.rs": f"mod c; mod d; {parent}",
        "p/c.rs": f"{child} pub struct C;",
        "p/d.rs": "pub struct D;",
    }
    assert problems(tmp_path, files)[:1] == (["Import cycle: p -> p::c -> p"] if is_cycle else [])


def test_folders_form_a_cycle_even_if_their_files_do_not(tmp_path):
    files = {
        "lib.rs": "mod a; mod b;",
        "a/mod.rs": "pub mod high; pub mod low;",
        "a/high.rs": "use crate::b::B;",
        "a/low.rs": "pub struct Low;",
        "b.rs": "pub struct B(crate::a::low::Low);",
    }
    assert problems(tmp_path, files)[0] == "Import cycle: a -> b -> a"


def test_a_layer_of_the_extension_must_not_use_one_above_it(tmp_path):
    files = {"store/mod.rs": "use crate::pg::Spi;\nuse crate::api::add;"}
    assert problems(tmp_path, files, "extension/src") == [
        "extension/src/store/mod.rs:2: the module store must not use api"
    ]


def test_the_core_has_no_runtime_and_no_clock(tmp_path):
    package = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2024"\n'
    files = {
        "Cargo.toml": '[workspace]\nresolver = "3"\nmembers = ["sidecar/core"]',
        "tokio/Cargo.toml": package.format("tokio"),
        "tokio/src/lib.rs": "",
        "sidecar/core/Cargo.toml": package.format("bq-cdc-core")
        + '[dependencies]\ntokio.path = "../../tokio"',
        "sidecar/core/src/lib.rs": "// Instant\nuse std::time::Instant;\nfn f() { SystemTime::now(); }",
    }
    write(tmp_path, files)
    subprocess.run(["cargo", "generate-lockfile", "--offline"], cwd=tmp_path, check=True)
    assert [problem.partition(";")[0] for problem in problems(tmp_path, {})] == [
        "sidecar/core/src/lib.rs:2: the core must be given the time, and not use Instant",
        "sidecar/core/src/lib.rs:3: the core must be given the time, and not use SystemTime",
        "sidecar/core must not depend on tokio",
    ]
