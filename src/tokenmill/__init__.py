"""Tokenmill serves language models and shows where every millisecond and every byte went.

The names exported here are the whole Python API. Every submodule is internal and may change in any release.
"""

from typing import TYPE_CHECKING

from tokenmill.errors import InvalidRequestError, ModelError, RequestError, SettingsError, TokenmillError
from tokenmill.types.completion import Completion
from tokenmill.types.predictions import MaskCandidate, RankedDocument

if TYPE_CHECKING:
    from tokenmill.llm.api import LLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Completion",
    "InvalidRequestError",
    "MaskCandidate",
    "ModelError",
    "RankedDocument",
    "RequestError",
    "SettingsError",
    "TokenmillError",
]


def __getattr__(name: str) -> object:
    # On first use, so that commands which load no model do not pay for importing the engine.
    if name == "LLM":
        from tokenmill.llm.api import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
