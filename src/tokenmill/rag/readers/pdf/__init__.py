"""Reads a PDF, which stores only where each glyph is drawn. Lines, scripts and tables are found from positions."""
