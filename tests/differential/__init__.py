"""Random nested programs, compared with Python loops and with lax. Run `python -m tests.differential --help`."""
