"""Translates the `network_structure` of an Inferflow model specification into the rules of a spec. Internal."""

from tokenmill.spec.inferflow.structure import is_specification, read_structure, without_comments
from tokenmill.spec.inferflow.translation import translate

__all__ = ["is_specification", "read_structure", "translate", "without_comments"]
