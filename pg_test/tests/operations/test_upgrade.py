"""The guard for upgrades passes a sound migration, and fails on each way to get one wrong."""

import shutil
import subprocess

import psycopg
import pytest
from support.upgrading import ORDERS, assert_upgrades

from harness.installation import major
from harness.workspace import CHECKOUT

MIGRATION = "ALTER TABLE bq_cdc.table_state ADD COLUMN for_the_test int NOT NULL DEFAULT 7;\n"


def next_release(directory, script, freeze=True):
    """This build with one more column in its schema, and `script` to upgrade to it."""
    version = subprocess.check_output([CHECKOUT / "scripts" / "version"], text=True).strip()
    # The library works with the SQL objects of any release that differs only in its last number.
    later = version.rpartition(".")[0] + ".999"
    for part in ("scripts", "sql"):
        shutil.copytree(CHECKOUT / part, directory / part)
    for released in (directory / "sql").glob("bq_cdc--*--*.sql") if freeze else []:
        released.write_bytes(subprocess.check_output([CHECKOUT / "scripts" / "expand-upgrade", released]))
    (directory / "target").symlink_to(CHECKOUT / "target")
    (directory / "Cargo.toml").write_text(f'[workspace.package]\nversion = "{later}"\n')
    (directory / "sql" / "89_test.sql").write_text(MIGRATION)
    if script is not None:
        (directory / "sql" / f"bq_cdc--{version}--{later}.sql").write_text(script)
    return directory


@pytest.fixture
def stack(make_stack):
    return make_stack(extension=False, start_sidecar=False)


@pytest.mark.parametrize("order", ORDERS)
def test_a_migration_goes_on_without_a_new_copy(stack, tmp_path, order):
    assert_upgrades(stack, CHECKOUT, next_release(tmp_path, MIGRATION), order)
    assert stack.sql("SELECT for_the_test FROM bq_cdc.table_state") == [(7,), (7,)]


@pytest.mark.parametrize(
    ("script", "error", "words"),
    [
        (None, psycopg.Error, "no update path"),
        ("", AssertionError, "not that of a fresh installation.*for_the_test"),
        (
            MIGRATION + "UPDATE bq_cdc.sources SET resyncs = resyncs + 1; SELECT bq_cdc._wake_at_commit();",
            AssertionError,
            "copied again",
        ),
    ],
    ids=["missing", "empty", "copying_again"],
)
def test_the_guard_fails_without_a_sound_migration(stack, tmp_path, script, error, words):
    with pytest.raises(error, match=words):
        assert_upgrades(stack, CHECKOUT, next_release(tmp_path, script), "extension_first")


def test_a_released_script_cannot_include_the_files_of_a_later_version(tmp_path):
    later = next_release(tmp_path, MIGRATION, freeze=False)
    install = [later / "scripts" / "install-extension", str(major()), tmp_path / "lib", tmp_path / "share"]
    result = subprocess.run(install, capture_output=True, text=True, check=False)
    assert result.returncode == 1 and "at the commit of its release" in result.stderr
