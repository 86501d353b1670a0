"""Every failure that a user can cause. A message names the cause and, where there is one, the remedy."""

import reprlib
from typing import ClassVar, Literal

ErrorClass = Literal["validation", "overload", "timeout", "internal"]
ERROR_CLASSES: tuple[ErrorClass, ...] = ("validation", "overload", "timeout", "internal")

_QUOTING = reprlib.Repr()
_QUOTING.maxstring = 260  # A Hugging Face name has up to 193 characters, and a GGUF type may follow it.


def quoted(value: object) -> str:
    """Shows a user's value in a message: a name stays whole, but a text of megabytes does not."""
    return _QUOTING.repr(value)


class TokenmillError(Exception):
    """Shown to the user as one message, without a traceback."""


class SettingsError(TokenmillError):
    """A flag, variable or settings file is wrong, or the machine cannot provide what it asks for."""


class ModelError(TokenmillError):
    """A model is missing, damaged, unsupported or too large for the memory at hand."""


class OutOfMemoryError(ModelError):
    """A model does not fit in the memory that is free now."""


class MissingFileError(ModelError):
    """A file of a model has not been downloaded, as opposed to being damaged."""


class TensorsNeededError(ModelError):
    """A spec takes part of the network from the tensors, and only the config is at hand."""


class RequestError(TokenmillError):
    """One request failed; the others carry on."""

    error_class: ClassVar[ErrorClass] = "internal"


class InvalidRequestError(RequestError, ValueError):
    """The request cannot be answered as it stands. `param` names the field at fault."""

    error_class = "validation"

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class PromptTooLongError(InvalidRequestError):
    """Agents read the two counts, to decide how much of their history to drop."""

    def __init__(self, message: str, *, num_tokens: int = 0, max_tokens: int = 0) -> None:
        super().__init__(message, param="prompt", code="context_length_exceeded")
        self.num_tokens = num_tokens
        self.max_tokens = max_tokens


class OverloadedError(RequestError):
    """The queue is full; the same request may succeed later."""

    error_class = "overload"


class RequestTimeoutError(RequestError):
    """The request waited or ran for longer than the settings allow."""

    error_class = "timeout"


class EngineError(RequestError):
    """The fault is ours or the model's, such as logits that are not finite."""


class AbortedError(EngineError):
    """The request was cancelled, or its model was closed, before it had ended."""

    def __init__(self, message: str = "The model was closed before the answer was complete.") -> None:
        super().__init__(message)
