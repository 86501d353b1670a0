"""Holds the one typed settings object, and reads the sources that fill it. This package is internal."""
