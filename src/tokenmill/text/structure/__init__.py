"""Answers with a structure: JSON, patterns, tool calls and reasoning. Internal.

An `AnswerFormat` says what one answer may hold. The grammar that enforces it and the reader that takes it apart come
from that, so they cannot disagree.
"""
