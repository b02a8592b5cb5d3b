"""The manual's SQL runs, and the reference names everything public."""

import re

import pytest
from support import sidecar_flags
from support.manual import BLOCK, PUBLIC, assert_examples_run

from harness.workspace import CHECKOUT

MANUAL = sorted(
    [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md"), CHECKOUT / "pg_test/emulator/README.md"]
)
PAGES = [page for page in MANUAL if "```sql" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_the_examples_run(make_stack, page):
    assert_examples_run(make_stack, page.read_text())


def test_only_the_examples_that_other_tests_run_are_skipped():
    skipped = {page.name: count for page in PAGES if (count := page.read_text().count("```sql skip"))}
    # Each is read by a call of `skipped_examples`.
    assert skipped == {"failover.md": 1, "querying.md": 1, "relay.md": 2, "sources.md": 2}


def test_the_reference_has_every_public_function_argument_view_and_column(make_stack):
    stack = make_stack(start_sidecar=False)
    sections = re.split(r"^#+ ", BLOCK.sub("", (CHECKOUT / "docs/sql.md").read_text()), flags=re.MULTILINE)
    described = {name: text for text in sections for name in re.findall(r"`(\w+)`", text.partition("\n")[0])}
    public = stack.sql(PUBLIC)
    assert set(described) == {name for name, _ in public}
    for name, parts in public:
        # These have the options of add_table, which are described once.
        text = described[name] + (
            described["add_table"] if name in ("plan", "alter_table", "options") else ""
        )
        quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text))))
        assert set(parts) <= quoted, f"{name} lacks {set(parts) - quoted}"


def test_the_manual_has_every_setting_and_flag(make_stack):
    settings = make_stack(start_sidecar=False).sql("SELECT name FROM pg_settings WHERE name ~ '^bq_cdc'")
    flags = {f"--{flag}" for flag in sidecar_flags()}
    names = [name for (name,) in settings] + sorted(flags - {"--help", "--version"})
    page = (CHECKOUT / "docs/settings.md").read_text()
    assert settings and flags and [name for name in names if f"`{name}`" not in page] == []


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    broken = []
    for page in MANUAL:
        for path, anchor in re.findall(r"\]\((?!https://)([^()#\s]*)#?([^()\s]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
