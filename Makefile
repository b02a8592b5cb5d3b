# Postgres is the server of PG_CONFIG, or else the major version PG, which is installed if it is missing.
ifndef PG_CONFIG
PG ?= 15
PG_CONFIG := $(shell scripts/find-postgres $(PG))
else ifndef PG
PG := $(shell "$(PG_CONFIG)" --version | sed -E 's/[^0-9]*([0-9]+).*/\1/')
endif
export PG_CONFIG
export PGRX_PG_CONFIG_PATH := $(PG_CONFIG)
# The harness looks for the programs here, wherever the caller's other projects are built.
export CARGO_TARGET_DIR := $(CURDIR)/target

CARGO_FLAGS := --release --locked --no-default-features --features bq_cdc/pg$(PG)
KEEP_LIBRARY := install -C -D target/release/libbq_cdc.so target/pg$(PG)/bq_cdc.so
VERSION := $(shell scripts/version)
BIN := target/venv/bin
PYTEST := cd pg_test && ../$(BIN)/python -m pytest
RUFF_FLAGS := --config pyproject.toml . ../scripts/check-imports
FROM_COMMIT = --from "$(or $(FROM),$(error Name a commit: make $@ FROM=COMMIT))"
SMOKE_TESTS := $(addprefix tests/,api/test_rights.py privacy/test_relatives.py recovery/test_failover.py recovery/test_one_table.py values/test_large_values.py \
	$(addprefix replication/,test_history.py test_mirror.py test_relay.py test_versions.py))
LIBRARY_DIRECTORY = $(DESTDIR)$(shell "$(PG_CONFIG)" --pkglibdir)
EXTENSION_DIRECTORY = $(DESTDIR)$(shell "$(PG_CONFIG)" --sharedir)/extension

.PHONY: all help tools setup extension sidecar install uninstall package dist build demo demo-clean sandbox sandbox-stop \
	test lint lint-containers audit unit e2e smoke test-install test-upgrade test-pg-upgrade test-bqemulator test-dbt test-mongodb test-live simulate chaos canary equality events bench
.NOTPARALLEL:

all: extension

help: ## List these commands; PG=14 to 18, or PG_CONFIG=PATH, chooses the Postgres
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 }' Makefile

tools:
	@scripts/setup-system build "$(PG)"

setup: ## Install the system and Python packages that are missing
	@scripts/setup-system test "$(PG)"
	@scripts/setup-python

extension: tools ## Build only the extension
	cargo build $(CARGO_FLAGS) --package bq_cdc
	@$(KEEP_LIBRARY)

# Under sudo there is often no cargo, and then what `make` has built is installed.
install: $(if $(shell command -v cargo),extension) ## Install the extension into Postgres; DESTDIR stages it
	scripts/install-extension $(PG) "$(LIBRARY_DIRECTORY)" "$(EXTENSION_DIRECTORY)"

uninstall: ## Remove what install has put there
	rm -f "$(LIBRARY_DIRECTORY)/bq_cdc.so" "$(EXTENSION_DIRECTORY)/bq_cdc.control" "$(EXTENSION_DIRECTORY)"/bq_cdc--*.sql

# On its own, it lacks the features that tests turn on in its dependencies.
sidecar: tools
	cargo build --release --locked --package bq-cdc-sidecar

package: extension sidecar ## Build the two Debian packages into target/packages
	scripts/build-packages $(PG)

dist: META.json ## Put the last commit into an archive for PGXN, in target/packages
	mkdir -p target/packages
	git archive --prefix=bq_cdc-$(VERSION)/ --output=target/packages/bq_cdc-$(VERSION).zip HEAD

META.json: packaging/META.json.in Cargo.toml
	sed 's/@VERSION@/$(VERSION)/' $< >$@

# Tests turn on more features of some dependencies. With one small test here, those compile once for both.
build: setup ## Build the extension, the sidecar and the emulator for the commands below
	cargo build $(CARGO_FLAGS) --workspace --lib --bins --test decoding
	@$(KEEP_LIBRARY)

demo: build ## Replicate a small shop to the emulator, or to BigQuery if BQ_PROJECT and BQ_DATASET are set
	@$(BIN)/python pg_test/demo.py run $(ARGS)

demo-clean: ## Stop the demo and remove its data; from BigQuery too if BQ_PROJECT and BQ_DATASET are set
	@if [ -x $(BIN)/python ]; then $(BIN)/python pg_test/demo.py clean $(ARGS); fi

sandbox: build ## Start an empty Postgres, sidecar and emulator in the background; see target/sandbox/env
	@$(BIN)/python pg_test/sandbox.py start $(ARGS)

sandbox-stop: ## Stop the sandbox and remove its data
	@if [ -x $(BIN)/python ]; then $(BIN)/python pg_test/sandbox.py stop $(ARGS); fi

test: lint build unit e2e ## Run lint, unit and e2e

lint: setup ## Check the format, lints and types of Rust, Python and shell
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --workspace --all-targets -- -D warnings
	cd pg_test && ../$(BIN)/ruff check $(RUFF_FLAGS) && ../$(BIN)/ruff format --check $(RUFF_FLAGS) && ../$(BIN)/mypy
	scripts/check-shell
	$(BIN)/python scripts/check-imports

lint-containers: ## Check the container files, which takes npm and micromamba but no engine
	scripts/check-containers

audit: ## Lint the workflows, and check the dependencies' licences and advisories; takes micromamba
	scripts/audit $(ARGS)

unit: setup ## Run the Rust tests
	cargo test $(CARGO_FLAGS) --workspace

e2e: build ## Run the end-to-end tests; ARGS goes to pytest, as in ARGS="-k truncate"
	$(PYTEST) --numprocesses 5 $(ARGS)

smoke: build ## Run the few end-to-end tests that depend most on the version of Postgres
	$(PYTEST) --numprocesses 4 $(SMOKE_TESTS)

test-install: build ## As root: install from packages and from git, replicate from a Debian cluster, remove it all
	$(PYTEST) optional/test_install.py $(ARGS)

test-upgrade: build ## Upgrade to this checkout from the commit FROM, also under load, and run its manual's examples
	$(PYTEST) $(addprefix optional/test_,upgrade_from.py upgrade_under_load.py earlier_manual.py) $(FROM_COMMIT) $(ARGS)

TO ?= 18
test-pg-upgrade: ## Upgrade from the commit FROM, and then with pg_upgrade from this Postgres to the major version TO
	env -u PG_CONFIG -u MAKEFLAGS $(MAKE) build PG=$(TO)
	$(MAKE) build
	$(PYTEST) optional/test_pg_upgrade.py $(FROM_COMMIT) --to $(TO) $(ARGS)

test-bqemulator: build ## Write a history to the third-party bqemulator
	$(PYTEST) optional/test_bqemulator.py $(ARGS)

test-dbt: build ## Build the example in docs/dbt with dbt-bigquery on the emulator
	$(PYTEST) optional/test_dbt.py $(ARGS)

test-mongodb: build ## Feed a MongoDB change stream into a table with the program in docs/sources.md; takes micromamba
	$(PYTEST) optional/test_mongodb.py $(ARGS)

# The probes run after failed tests too, but not after Ctrl-C.
test-live: build ## Run the tests that need no fault injection against the real project BQ_PROJECT, and probe BigQuery
	@trap 'exit 130' INT TERM; ($(PYTEST) --numprocesses 2 --live -m live $(ARGS)); tests=$$?; \
		cd pg_test && ../$(BIN)/python -m probes && exit $$tests

simulate: tools ## Drive the sidecar's machines through seeded faults; SCHEDULES=1000000 FIRST_SEED=0
	cargo test $(CARGO_FLAGS) --workspace --lib --quiet no_schedule -- --nocapture

chaos: build ## Kill everything under load and check that nothing is lost or repeated; ARGS="--kills 500 --seed 1"
	@cd pg_test && ../$(BIN)/python -m chaos $(ARGS)

canary: build ## Check that nothing hidden leaks under random DDL, calls and restores; ARGS="--steps 20000 --seed 1"
	@cd pg_test && ../$(BIN)/python -m canary $(ARGS)

equality: build ## Check that BigQuery equals the source under random writes, DDL and kills; ARGS="--steps 20000 --seed 1"
	@cd pg_test && ../$(BIN)/python -m equality $(ARGS)

events: build ## Check that shuffled and repeated Pub/Sub events end right under kills; ARGS="--events 1000000 --seed 1"
	@cd pg_test && ../$(BIN)/python -m events $(ARGS)

bench: build sidecar ## Measure speed, cost and memory into target/bench.json; ARGS="--help" lists the options
	@PYTHONPATH=pg_test $(BIN)/python -m bench $(ARGS)
