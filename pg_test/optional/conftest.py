"""The earlier build that the tests of upgrades start from."""

import pytest

from harness import clones
from harness.installation import major


@pytest.fixture(scope="session")
def earlier(request):
    checkout = clones.kept(request.config.getoption("from"))
    # As `make build` chooses the dependencies' features, so that those need not compile again.
    flags = f"--release --locked --no-default-features --features bq_cdc/pg{major()} --workspace"
    clones.run(
        checkout, "make", "extension", f"CARGO_FLAGS={flags} --lib --bin bq-cdc-sidecar --test decoding"
    )
    return checkout
