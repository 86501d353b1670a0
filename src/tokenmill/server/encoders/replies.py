"""The reply to an encoder's request, which is never streamed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenmill.server.dialect import Call
from tokenmill.server.failures import HttpError, error_json
from tokenmill.server.openai.replies import to_json
from tokenmill.server.timings import timings
from tokenmill.types.request import AnyRequest, EncoderRequest, Output


class ListWriter:
    """`items` turns the results into the JSON of the list's members, so that large ones can be prepared in advance."""

    headers: Mapping[str, str] = {"content-type": "application/json"}

    def __init__(self, call: Call, key: str, items: Callable[[list[Any]], list[str]]) -> None:
        assert call.model is not None
        self._head = {"id": call.id, "object": "list", "model": call.model.info.name}
        self._key, self._items = key, items

    def chunk(self, outputs: Sequence[Output]) -> bytes:
        return b""

    def finish(self, outputs: Sequence[Output], request: AnyRequest) -> bytes:
        assert isinstance(request, EncoderRequest)
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), request.prompt_tokens)
        rest = to_json({**self._head, "usage": usage, "timings": timings(request)})
        return f'{rest[:-1]},"{self._key}":[{",".join(self._items(request.results))}]}}'.encode()

    def fail(self, error: HttpError) -> bytes:
        return error_json(error)
