"""The earlier build that the tests of upgrades start from."""

import pytest

from harness import clones


@pytest.fixture(scope="session")
def earlier(request):
    checkout = clones.kept(request.config.getoption("from"))
    clones.run(checkout, "make", "extension")
    clones.run(checkout, "cargo", "build", "--release", "--locked", "--package", "bq-cdc-sidecar")
    return checkout
