"""Parses the command line and prints results.

This package is internal; only the commands and their flags are public.
"""

from tokenmill.cli.entry import inferflow_service, main

__all__ = ["inferflow_service", "main"]
