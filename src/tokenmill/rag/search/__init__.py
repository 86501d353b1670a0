"""Turns a question into ranked chunks, in the same way on every store. This package is internal."""
