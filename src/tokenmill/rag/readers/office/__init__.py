"""Reads the files of office suites: documents, presentations and spreadsheets."""
