"""Finds a model's files and reads their headers; the weights stay on disk until they are asked for. Internal."""

from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.source import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
