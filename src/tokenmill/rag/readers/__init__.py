"""From a file's bytes to its text, a module for each kind of file. Internal."""

from tokenmill.rag.readers.contents import MAX_FILE_BYTES, Contents, UnreadableFileError
from tokenmill.rag.readers.kinds import SUFFIXES, read_file

__all__ = ["MAX_FILE_BYTES", "SUFFIXES", "Contents", "UnreadableFileError", "read_file"]
