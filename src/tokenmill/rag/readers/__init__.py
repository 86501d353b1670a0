"""Extracts the text from a file's bytes, with a module for each kind of file. This package is internal."""

from tokenmill.rag.readers.contents import MAX_FILE_BYTES, Contents, UnreadableFileError
from tokenmill.rag.readers.kinds import SUFFIXES, is_known_kind, read_file

__all__ = ["MAX_FILE_BYTES", "SUFFIXES", "Contents", "UnreadableFileError", "is_known_kind", "read_file"]
