"""Upgrades from the commit that `--from` names to this checkout."""

import pytest
from upgrading import ORDERS, assert_upgrades

from harness import clones
from harness.workspace import CHECKOUT


@pytest.fixture(scope="module")
def earlier(request, tmp_path_factory):
    checkout = clones.clone(tmp_path_factory.mktemp("earlier"), request.config.getoption("from"))
    clones.run(checkout, "make", "extension")
    clones.run(checkout, "cargo", "build", "--release", "--locked", "--package", "bq-cdc-sidecar")
    return checkout


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("order", ORDERS)
def test_the_earlier_commit_upgrades_without_a_new_copy(earlier, make_stack, order):
    assert_upgrades(make_stack(extension=False, start_sidecar=False), earlier, CHECKOUT, order)
