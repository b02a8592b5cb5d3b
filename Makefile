PG_CONFIG ?= /usr/lib/postgresql/15/bin/pg_config
export PG_CONFIG
export PGRX_PG_CONFIG_PATH := $(PG_CONFIG)
# The harness looks for the programs here, wherever the caller's other projects are built.
export CARGO_TARGET_DIR := $(CURDIR)/target

# One profile and one set of packages for every cargo command, so that dependencies compile once.
CARGO_FLAGS := --release --locked --workspace
BIN := target/venv/bin
PYTEST := cd pg_test && ../$(BIN)/python -m pytest

.PHONY: help setup build test lint unit e2e test-live demo demo-clean sandbox sandbox-stop bench chaos
.NOTPARALLEL:

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-13s %s\n", $$1, $$2 }' Makefile

setup: ## Install the system and Python packages that are missing
	@scripts/setup-system
	@scripts/setup-python

build: setup ## Build the extension, the sidecar and the emulator into target/release
	cargo build $(CARGO_FLAGS) $(BUILD_TARGETS)

demo: build ## Replicate a small shop to the emulator, or to BigQuery if BQ_PROJECT and BQ_DATASET are set
	@$(BIN)/python pg_test/demo.py run $(ARGS)

demo-clean: ## Stop the demo and remove its data; from BigQuery too if BQ_PROJECT and BQ_DATASET are set
	@if [ -x $(BIN)/python ]; then $(BIN)/python pg_test/demo.py clean $(ARGS); fi

sandbox: build ## Start an empty Postgres, sidecar and emulator in the background; see target/sandbox/env
	@$(BIN)/python pg_test/sandbox.py start $(ARGS)

sandbox-stop: ## Stop the sandbox and remove its data
	@if [ -x $(BIN)/python ]; then $(BIN)/python pg_test/sandbox.py stop $(ARGS); fi

# The Rust tests turn on extra features of ring and pgrx's dependencies. Building the programs together with
# them spares a second compilation of everything above those.
test: BUILD_TARGETS := --lib --bins --tests
test: lint build unit e2e ## Run lint, unit and e2e

lint: setup ## Check the format, lints and types of Rust, Python and shell
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	cd pg_test && ../$(BIN)/ruff check . && ../$(BIN)/ruff format --check . && ../$(BIN)/mypy
	scripts/check-shell

unit: setup ## Run the Rust tests
	cargo test $(CARGO_FLAGS)

e2e: build ## Run the end-to-end tests; ARGS goes to pytest, as in ARGS="-k truncate"
	$(PYTEST) --numprocesses 2 $(ARGS)

test-live: build ## Run the tests that need no fault injection against the real project BQ_PROJECT
	$(PYTEST) --numprocesses 2 --live -m live $(ARGS)

chaos: build ## Kill everything under load and check that nothing is lost or repeated; ARGS="--kills 500 --seed 1"
	@cd pg_test && ../$(BIN)/python -m chaos $(ARGS)

bench: build ## Measure speed, cost and memory into target/bench.json; ARGS="--help" lists the options
	@PYTHONPATH=pg_test $(BIN)/python -m bench $(ARGS)
