"""`/infill`."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from tokenmill.llm.events import Event, joined
from tokenmill.llm.infill import Infill, SourceFile
from tokenmill.llm.request import Request
from tokenmill.server.dialect import Dialect, ReplyWriter
from tokenmill.server.failures import HttpError, error_json
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.replies import data_event
from tokenmill.server.schema import Strict
from tokenmill.server.wire.bodies import GenerationBody
from tokenmill.server.wire.requests import sampling_params
from tokenmill.server.wire.unsupported import refuse_unsupported
from tokenmill.server.wire.usage import Timings, timings

MAX_EXTRA_FILES = 1024


class ExtraFile(Strict):
    text: str
    filename: str = "file"


class InfillBody(GenerationBody):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[ExtraFile], Field(max_length=MAX_EXTRA_FILES, fail_fast=True, default_factory=list)]
    prompt: str = ""  # This is the start of the line that the cursor is in, and follows the prefix.
    n_predict: Annotated[int, Field(lt=2**63)] = -1  # Editors send 0 to have a prompt cached before they need it.
    n_indent: Annotated[int, Field(ge=0, le=2**16)] = 0  # The answer ends before a line that is indented less.


class InfillReply(TypedDict):
    content: str
    stop: bool
    model: str
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int
    truncated: Literal[False]
    timings: Timings


class InfillWriter(ReplyWriter):
    def __init__(self, http: HttpRequest, request: Request, body: InfillBody) -> None:
        super().__init__(http)
        self._request = request
        self._outdent = re.compile(rf"\n[ \t]{{0,{body.n_indent - 1}}}(?=[^ \t])") if body.n_indent else None
        self._blank_line = ""  # The text so far ends with this line break and indentation.
        self._is_cut = body.n_predict == 0

    def whole(self, events: Sequence[Event]) -> InfillReply:
        content, choice = self._content(events), self._request.last_choice
        is_limited = self._is_cut or events[-1].finish_reason == "length"
        return {
            "content": content,
            "stop": True,
            "model": self._request.model.info.name,
            "stop_type": "limit" if is_limited else "word" if choice.stop_string else "eos",
            "stopping_word": choice.stop_string or "",
            "tokens_predicted": len(choice.timeline.tokens),
            "tokens_evaluated": choice.prompt_tokens,
            "tokens_cached": choice.cached_tokens,
            "truncated": False,
            "timings": timings(self._request),
        }

    def chunk(self, events: Sequence[Event]) -> bytes:
        content = self._content(events)
        return data_event({"content": content, "stop": False}) if content else b""

    def last_chunk(self, events: Sequence[Event]) -> bytes:
        return self.chunk(events) + data_event(self.whole([Event(0, finish_reason=events[-1].finish_reason)]))

    def fail(self, error: HttpError) -> bytes:
        return b"data: " + error_json(error) + b"\n\n"

    def _content(self, events: Sequence[Event]) -> str:
        text = "" if self._is_cut else joined(events).text
        if not self._outdent:
            return text
        seen = self._blank_line + text
        if found := self._outdent.search(seen):
            self._is_cut = True
            return seen[len(self._blank_line) : found.end()]
        _, line_break, line = seen.rpartition("\n")
        self._blank_line = "" if line.strip(" \t") or not line_break else line_break + line
        return text


def _translate(http: HttpRequest, fields: dict[str, Any]) -> tuple[Request, InfillWriter]:
    http.stream = fields.get("stream") is True
    model = http.choose_model(fields.get("model"))
    refuse_unsupported(fields, InfillBody.model_fields)
    body, infill = InfillBody.parse(fields), Infill.of(model, "input_suffix")
    files = [SourceFile(each.filename, each.text) for each in body.input_extra]
    prompt = infill.prompt(body.input_prefix + body.prompt, body.input_suffix, files)
    params = sampling_params(body, model, None if body.n_predict < 0 else max(body.n_predict, 1))
    request = Request(model, [prompt], infill.ending(params))
    return request, InfillWriter(http, request, body)


INFILL = Dialect("infill-", _translate)
