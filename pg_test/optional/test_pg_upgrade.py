"""A cluster with the commit that `--from` names gets to this checkout on the major version `--to`, by pg_upgrade."""

import subprocess

import pytest
from support import every_option
from support.faults import switch_to, wait_for_error
from support.upgrading import install, use_extension, use_sidecar

from harness import workspace
from harness.installation import SUPERUSER, Installation
from harness.postgres import Postgres
from harness.workspace import CHECKOUT


@pytest.mark.timeout(3600)
def test_pg_upgrade_keeps_the_configuration(request, earlier, make_stack, resources):
    stack = make_stack(extension=False, start_sidecar=False)
    install(stack, earlier)
    every_option.create(stack)
    use_extension(stack, CHECKOUT)
    use_sidecar(stack, CHECKOUT)
    stack.sql("ALTER EXTENSION bq_cdc UPDATE")
    stack.sync()
    before = [stack.sql(query) for query in (every_option.CONFIGURATION, "SELECT secret FROM bq_cdc.salt")]

    pg_config = subprocess.check_output(
        [CHECKOUT / "scripts" / "find-postgres", request.config.getoption("to")], text=True
    )
    later = Installation(CHECKOUT, pg_config.strip())
    # Postgres 15.20 gives columns this option, which the minor releases of earlier months cannot restore.
    if b"pg_attver" not in (later.bin_dir / "postgres").read_bytes():
        stack.sql("""UPDATE pg_attribute
                     SET attoptions = (SELECT array_agg(o) FROM unnest(attoptions) o WHERE o !~ '^pg_attver=')
                     WHERE attoptions::text ~ 'pg_attver='""")
    old = stack.pg
    old.stop()
    settings = {
        "shared_preload_libraries": "bq_cdc",
        "wal_level": "logical",
        "bq_cdc.socket": stack.sidecar.socket,
    }
    # Postgres 18 turns checksums on by default, and pg_upgrade needs both clusters to agree.
    new = Postgres(
        resources.directory(), settings, ["--no-data-checksums"] if later.major >= 18 else [], True, later
    )
    resources.adopt(new)
    directories = ["-b", old.bin_dir, "-B", new.bin_dir, "-d", old.data_dir, "-D", new.data_dir]
    done = subprocess.run(
        [new.bin_dir / "pg_upgrade", "--username", SUPERUSER, "--no-sync", *directories],
        cwd=new.directory,
        env=workspace.environment(),
        capture_output=True,
        text=True,
        **workspace.server_account().switch(),
    )
    logs = [log.read_text()[-10_000:] for log in new.data_dir.glob("pg_upgrade_output.d/*/log/*_dump_*.log")]
    assert done.returncode == 0, "\n".join([done.stdout, done.stderr, *logs])

    new.start()
    switch_to(stack, new)
    assert stack.value("SELECT current_setting('server_version_num')::int / 10000") == later.major
    assert [
        stack.sql(query) for query in (every_option.CONFIGURATION, "SELECT secret FROM bq_cdc.salt")
    ] == before
    assert "bq_cdc.take_over()" in wait_for_error(stack, "restored, cloned or promoted")["hint"]
    stack.sql("SELECT bq_cdc.take_over()")
    stack.sync()
    every_option.assert_goes_on(stack, 11)
