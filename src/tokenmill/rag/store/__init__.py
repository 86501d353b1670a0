"""Where documents, their chunks and their vectors are kept: SQLite or PostgreSQL. Internal."""
