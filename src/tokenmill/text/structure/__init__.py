"""Answers with a structure: JSON, patterns, tool calls and reasoning. Internal.

A `Layout` says what one answer may hold. Both the grammar that enforces it and the reader that takes it apart are made
from that, so they cannot disagree.
"""
