"""Tokenmill serves language models and shows where every millisecond and every byte went.

The names exported here are the whole Python API. Every submodule is internal and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenmill.errors import InvalidRequestError, ModelError, RequestError, SettingsError, TokenmillError
from tokenmill.types.completion import Completion, ToolCall
from tokenmill.types.predictions import MaskCandidate, RankedDocument

if TYPE_CHECKING:
    from tokenmill.llm.api import LLM
    from tokenmill.rag.api import DocumentStore
    from tokenmill.rag.results import Answer, Ingested, Passage
    from tokenmill.rag.search.query import Hit
    from tokenmill.rag.store.documents import Document

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Answer",
    "Completion",
    "Document",
    "DocumentStore",
    "Hit",
    "Ingested",
    "InvalidRequestError",
    "MaskCandidate",
    "ModelError",
    "Passage",
    "RankedDocument",
    "RequestError",
    "SettingsError",
    "TokenmillError",
    "ToolCall",
]

# Imported on first use, so that commands which load no model do not pay for importing the engine.
_LAZY = {
    "LLM": "llm.api",
    "DocumentStore": "rag.api",
    "Document": "rag.store.documents",
    "Hit": "rag.search.query",
    **dict.fromkeys(("Answer", "Ingested", "Passage"), "rag.results"),
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
