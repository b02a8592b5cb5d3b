"""Random DDL, calls, hints and restores on tables that hide marked values, none of which may show anywhere."""
