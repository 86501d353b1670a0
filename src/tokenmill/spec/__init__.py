"""A model family is a TOML file in `families/`; with a checkpoint's config it gives a `ModelSpec`. Internal."""

from tokenmill.spec.resolve import resolve_spec
from tokenmill.spec.schema import ModelSpec

__all__ = ["ModelSpec", "resolve_spec"]
