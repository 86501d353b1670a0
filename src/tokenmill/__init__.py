"""Tokenmill serves language models and shows where every millisecond and every byte went."""

__version__ = "0.1.0"
