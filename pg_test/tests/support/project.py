"""What the tests of a company's Google project share."""

import shlex

import pytest

from harness.administrator import ANALYST, TAG, Administrator
from harness.bigquery import BigQueryError
from harness.emulator import ADMINISTRATOR, SERVICE_ACCOUNT
from harness.wait import until
from support import add

PEOPLE = """CREATE TABLE {t} (id int PRIMARY KEY, region text, ssn text, day date DEFAULT current_date);
            INSERT INTO {t} VALUES (1, 'eu', 'a'), (2, 'us', 'b')"""
VIEWERS = [{"role": "roles/bigquery.dataViewer", "members": [ANALYST]}]
WATCHFUL = ["--watch-every", "0.3"]
JOB_USER = ("roles/bigquery.jobUser", None)


def people(stack, mode="current_state"):
    stack.sql(PEOPLE.replace("{t}", "t"))
    add(stack, "t", mode)


def physical(stack, table):
    return stack.table(table)["bq_table"]


def protect(stack, table):
    """Sets one thing of each kind on a table that has the columns of `PEOPLE`."""
    admin = Administrator(stack)
    admin.tag(table, "ssn")
    admin.patch_column(table, "region", description="Where they live")
    admin.patch(table, labels={"team": "finance"}, description="Our people")
    admin.restrict(table, "region = 'eu'")
    admin.call("POST", f"{table}:setIamPolicy", json={"policy": {"bindings": VIEWERS}})


def analyst_reads(stack, query):
    with Administrator(stack).signed_in(ANALYST) as analyst:
        return sorted(tuple(row.values()) for row in analyst.query(query))


def assert_protected(stack, table, region="region", ssn="ssn"):
    admin, found = Administrator(stack), stack.bq.table(table)
    assert analyst_reads(stack, f"SELECT DISTINCT {region} FROM {table}") in ([], [("eu",)])
    with pytest.raises(BigQueryError, match="policy tag"):
        analyst_reads(stack, f"SELECT {ssn} FROM {table}")
    assert set(admin.policies(table)) == {"whole", "part"} and admin.grants(table) == VIEWERS
    assert (found["labels"]["team"], found["description"]) == ("finance", "Our people")
    assert admin.columns(table)[region]["description"] == "Where they live"


def wait_for_problem(stack, words):
    query = "SELECT * FROM bq_cdc.problems WHERE strpos(problem, %s) > 0"
    return until(lambda: stack.rows(query, [words]), f"a problem that says {words!r}")[0]


def remembered(stack):
    """What Postgres keeps of the tags and policies that the sidecar last saw, as text."""
    return "".join(
        bytes.fromhex(seen).decode() for (seen,) in stack.sql("SELECT seen FROM bq_cdc.protections")
    )


def wait_until_seen(stack, *words):
    until(lambda: all(word in remembered(stack) for word in words), f"the sidecar to see {words}")


def run_command(stack, hint, roles=None):
    """Does to the emulator what the command at the end of a hint does to Google. `roles` are those granted so far."""
    words = shlex.split(hint.rpartition("Run: ")[2])
    flags = dict(word[2:].split("=", 1) for word in words if word.startswith("--") and "=" in word)
    match [word for word in words if not word.startswith("--")]:
        case ["bq", "query", statement]:
            assert flags == {"project_id": stack.bq.project} and "--nouse_legacy_sql" in words
            stack.bq.query(statement)
        case ["gcloud", "projects", "add-iam-policy-binding", stack.bq.project]:
            assert flags["member"] == SERVICE_ACCOUNT
            stack.emulator.set_roles(*roles, (flags["role"], None))
        case ["gcloud", "data-catalog", "taxonomies", "policy-tags", "add-iam-policy-binding", tag]:
            assert (tag, flags["role"]) == (TAG, "roles/datacatalog.categoryFineGrainedReader")
            stack.emulator.set_tag(tag, readers=[flags["member"], ADMINISTRATOR])
        case _:
            pytest.fail(f"no command is in {hint!r}")
