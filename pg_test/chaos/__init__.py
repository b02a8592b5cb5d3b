"""Kills everything while tables are written, and checks what arrives. docs/reliability.md has the method."""
