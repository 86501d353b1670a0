"""Keeps documents, their chunks and their vectors in SQLite or PostgreSQL. This package is internal."""
