"""Reads, stores and searches the user's documents, and answers from them. This package is internal."""
