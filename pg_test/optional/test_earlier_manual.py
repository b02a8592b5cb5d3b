"""A program that follows the manual of the commit that `--from` names works with this checkout."""

import re

import pytest
from support import sidecar_flags
from support.manual import PUBLIC, assert_examples_run
from support.upgrading import install, use_extension, use_sidecar

from harness.workspace import CHECKOUT

# The first test builds the earlier commit.
pytestmark = pytest.mark.timeout(3600)

# The words of each step in the changelog that an example needs, and the edit that takes that step.
STEPS = {
    "Ask for one of the times that its error names.": (
        r"_as_of\(TIMESTAMP_SUB.*\)",
        "_as_of(CURRENT_TIMESTAMP())",
    ),
}


def with_steps_taken(text):
    for words, (before, after) in STEPS.items():
        assert words in (CHECKOUT / "CHANGELOG.md").read_text()
        text = re.sub(before, after, text)
    return text


def test_the_earlier_examples_run(earlier, make_stack):
    pages = [earlier / "README.md", *sorted(earlier.glob("docs/*.md"))]
    pages = [page for page in pages if "```sql" in page.read_text()]
    assert pages
    for page in pages:
        print(page.name)
        assert_examples_run(make_stack, with_steps_taken(page.read_text()))


def names(stack):
    """All that a program can name, with the type of each column and the unit of each setting."""
    found = {(name, part) for name, parts in stack.sql(PUBLIC) for part in [None, *parts]}
    found |= set(stack.sql("SELECT name, unit FROM pg_settings WHERE name ~ '^bq_cdc'"))
    found |= set(
        stack.sql("""SELECT table_name::text, column_name::text, data_type::text FROM information_schema.columns
                     JOIN information_schema.views USING (table_schema, table_name)
                     WHERE table_schema = 'bq_cdc' AND table_name !~ '^_'""")
    )
    return found | sidecar_flags(stack.sidecar.binary)


def test_the_earlier_functions_views_settings_and_flags_remain(earlier, make_stack):
    stack = make_stack(extension=False, start_sidecar=False)
    install(stack, earlier)
    before = names(stack)
    use_extension(stack, CHECKOUT)
    use_sidecar(stack, CHECKOUT)
    stack.sql("ALTER EXTENSION bq_cdc UPDATE")
    assert before - names(stack) == set()


def test_the_earlier_metrics_remain_in_the_manual(earlier):
    def metrics(checkout):
        text = "".join(page.read_text() for page in checkout.glob("docs/*.md"))
        return set(re.findall(r"^\| `(bq_cdc_\w+)", text, re.MULTILINE))

    assert metrics(earlier) and metrics(earlier) - metrics(CHECKOUT) == set()
