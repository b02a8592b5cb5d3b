"""Runs Postgres, the sidecar and the emulator for the tests, the sandbox, the demo and the benchmark."""
