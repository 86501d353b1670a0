"""Extracts from a file the text that a person sees in it. This package is internal.

A reader yields blocks, such as paragraphs, headings and tables, and `structure` writes them as text.
"""

from tokenmill.rag.readers.contents import MAX_FILE_BYTES, Contents, UnreadableFileError
from tokenmill.rag.readers.kinds import SUFFIXES, is_known_kind
from tokenmill.rag.readers.limits import read_file

__all__ = ["MAX_FILE_BYTES", "SUFFIXES", "Contents", "UnreadableFileError", "is_known_kind", "read_file"]
