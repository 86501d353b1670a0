"""Builds each protocol's requests and reads its streamed answers. No other module knows the wire formats."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from pydantic_core import from_json

from tokenmill.bench.client.target import Target
from tokenmill.bench.results import Record
from tokenmill.bench.workload.prompt import Content, Prompt, TokenIds, as_messages, message_text
from tokenmill.errors import ErrorClass
from tokenmill.types.observation import RETRIEVAL_TIMINGS

_CLASS_BY_STATUS: dict[int, ErrorClass] = {
    408: "timeout",
    429: "overload",
    503: "overload",
    504: "timeout",
    529: "overload",
}
_CLASS_BY_WORD: dict[ErrorClass, tuple[str, ...]] = {
    "timeout": ("timeout", "timed out"),
    "overload": ("overload", "busy", "rate_limit", "queue_full", "unavailable"),
    "validation": ("invalid", "validation", "badrequest", "empty_request", "too_long", "exceed_context"),
}
_FAILED_FINISHES: dict[str, ErrorClass] = {"error": "internal", "abort": "internal", "timeout": "timeout"}
_JPEG_URL = "data:image/jpeg;base64,"
_OTHER_EVENT_FIELDS = (b":", b"event:", b"id:", b"retry:")


class RequestFailedError(Exception):
    def __init__(self, error_class: ErrorClass, message: str) -> None:
        super().__init__(message)
        self.error_class = error_class


class WireProtocol(ABC):
    lists_models: ClassVar[bool] = True
    takes_token_ids: ClassVar[bool] = False
    takes_images: ClassVar[bool] = False
    retrieves: ClassVar[bool] = False  # If the server adds passages, a prompt's length is not ours to set.

    @abstractmethod
    def url(self, target: Target) -> str: ...

    @abstractmethod
    def body(self, model: str | None, prompt: Prompt) -> dict[str, Any]: ...

    def with_fields(self, body: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
        """Lays the fields that all requests of a run share over a body."""
        return body | fields

    @abstractmethod
    def read(self, line: bytes, arrived_s: float, record: Record) -> bool:
        """Adds a line that is not blank to the record, and returns True if it closes the stream.

        It runs once for each chunk, so it must be quick.
        """


class _EventStream(WireProtocol):
    """Reads server-sent events of JSON, which `[DONE]` closes."""

    def read(self, line: bytes, arrived_s: float, record: Record) -> bool:
        if not line.startswith(b"data:"):
            if line.startswith(_OTHER_EVENT_FIELDS):
                return False
            raise failure_from(line.removeprefix(b"error:"), "The answer is not an event stream")
        if len(line) < 16 and line[5:].strip() in (b"[DONE]", b""):
            return b"[DONE]" in line
        event = _parse(line[5:])
        choice = self._choice(event)
        if event.get("error") or (not choice and "message" in event):
            raise failure_from(line[5:], "Error inside the stream")
        if choice:
            self._read_text(choice, arrived_s, record)
            if reason := choice.get("finish_reason"):
                record.finish_reason = str(reason)
                if reason in _FAILED_FINISHES:
                    raise RequestFailedError(_FAILED_FINISHES[reason], f"The answer ended with finish_reason {reason}")
        if event.get("usage") or "timings" in event:
            _read_counts(event, record)
        return False

    @abstractmethod
    def _choice(self, event: dict[str, Any]) -> Any:
        """Returns the part of an event that holds its text and finish reason, if it has one."""

    @abstractmethod
    def _read_text(self, choice: dict[str, Any], arrived_s: float, record: Record) -> None: ...


class _OpenAI(_EventStream):
    def _common(self, model: str | None, prompt: Prompt) -> dict[str, Any]:
        return {
            "model": model,
            "max_tokens": prompt.output_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def _choice(self, event: dict[str, Any]) -> Any:
        return (choices := event.get("choices")) and choices[0]


class Chat(_OpenAI):
    takes_images = True

    def url(self, target: Target) -> str:
        return f"{target.api}/chat/completions"

    def body(self, model: str | None, prompt: Prompt) -> dict[str, Any]:
        turns = _with_images(prompt, lambda data: {"type": "image_url", "image_url": {"url": _JPEG_URL + data}})
        return {"messages": turns, **self._common(model, prompt)}

    def _read_text(self, choice: dict[str, Any], arrived_s: float, record: Record) -> None:
        """Counts reasoning and tool calls too, since they are generated tokens. A role alone is not."""
        delta = choice.get("delta") or {}
        if text := delta.get("content"):
            _add_answer(record, arrived_s, text)
        elif text := delta.get("reasoning_content") or delta.get("reasoning"):
            _add_text(record, arrived_s, text)
        else:
            functions = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
            parts = (function.get(part) or "" for function in functions for part in ("name", "arguments"))
            _add_text(record, arrived_s, "".join(part if isinstance(part, str) else json.dumps(part) for part in parts))


class Completions(_OpenAI):
    takes_token_ids = True

    def url(self, target: Target) -> str:
        return f"{target.api}/completions"

    def body(self, model: str | None, prompt: Prompt) -> dict[str, Any]:
        content = prompt.content
        return {
            "prompt": content.ids if isinstance(content, TokenIds) else _flatten(content),
            **self._common(model, prompt),
        }

    def _read_text(self, choice: dict[str, Any], arrived_s: float, record: Record) -> None:
        _add_answer(record, arrived_s, choice.get("text"))


class Generate(_EventStream):
    """Asks for answers from documents. The last event has the timings of each stage."""

    retrieves = True

    def url(self, target: Target) -> str:
        return f"{target.root}/generate"

    def body(self, model: str | None, prompt: Prompt) -> dict[str, Any]:
        turns = _turns(prompt)
        system = [message_text(turn) for turn in turns if turn.get("role") == "system"]
        history = [
            # In this protocol "system" is the model's own earlier answer.
            {"type": "user" if turn.get("role") == "user" else "system", "content": message_text(turn)}
            for turn in turns[:-1]
            if turn.get("role") != "system"
        ]
        return {
            "model": model,
            "task": "generate",
            "content": message_text(turns[-1]),
            "messageHistory": history or None,
            "prompts": {"system": "\n\n".join(system)} if system else None,
            "max_tokens": prompt.output_tokens,
            "stream": True,
        }

    def _choice(self, event: dict[str, Any]) -> Any:
        return "content" in event and event

    def _read_text(self, choice: dict[str, Any], arrived_s: float, record: Record) -> None:
        _add_answer(record, arrived_s, choice["content"])


class _NamedEvents(WireProtocol):
    """Reads server-sent events whose data repeats their name as its type."""

    def read(self, line: bytes, arrived_s: float, record: Record) -> bool:
        if line.startswith(_OTHER_EVENT_FIELDS):
            return False
        if not line.startswith(b"data:"):
            raise failure_from(line, "The answer is not an event stream")
        event = _parse(line[5:])
        if event.get("type") == "error":
            raise failure_from(line[5:], "Error inside the stream")
        return self._read_event(event, arrived_s, record)

    @abstractmethod
    def _read_event(self, event: dict[str, Any], arrived_s: float, record: Record) -> bool: ...


class Responses(_NamedEvents):
    takes_images = True

    def url(self, target: Target) -> str:
        return f"{target.api}/responses"

    def body(self, model: str | None, prompt: Prompt) -> dict[str, Any]:
        turns = _with_images(prompt, lambda data: {"type": "input_image", "image_url": _JPEG_URL + data}, "input_text")
        return {"model": model, "input": turns, "max_output_tokens": prompt.output_tokens, "stream": True}

    def _read_event(self, event: dict[str, Any], arrived_s: float, record: Record) -> bool:
        match event.get("type"):
            case "response.output_text.delta":
                _add_answer(record, arrived_s, event["delta"])
            case "response.completed" | "response.incomplete":
                response = event["response"]
                usage = response.get("usage") or {}
                record.finish_reason = "length" if response.get("status") == "incomplete" else "stop"
                record.input_tokens = _count(usage.get("input_tokens"), None)
                record.output_tokens = _count(usage.get("output_tokens"), None)
                record.cached_tokens = _count((usage.get("input_tokens_details") or {}).get("cached_tokens"), None)
                _read_counts({"timings": response.get("timings")}, record)
                return True
            case "response.failed":
                raise failure_from(json.dumps(event["response"].get("error")).encode(), "Error inside the stream")
            case _:  # Reasoning and the arguments of calls have deltas too.
                _add_text(record, arrived_s, event.get("delta"))
        return False


class Anthropic(_NamedEvents):
    takes_images = True

    def url(self, target: Target) -> str:
        return f"{target.api}/messages"

    def body(self, model: str | None, prompt: Prompt) -> dict[str, Any]:
        source = {"type": "base64", "media_type": "image/jpeg"}
        turns = _with_images(prompt, lambda data: {"type": "image", "source": source | {"data": data}})
        system = [message_text(turn) for turn in turns if turn.get("role") == "system"]
        return {
            "model": model,
            "system": "\n\n".join(system) or None,
            "messages": [turn for turn in turns if turn.get("role") != "system"],
            "max_tokens": prompt.output_tokens,
            "stream": True,
        }

    def _read_event(self, event: dict[str, Any], arrived_s: float, record: Record) -> bool:
        match event.get("type"):
            case "content_block_delta":
                delta = event["delta"]
                _add_answer(record, arrived_s, delta.get("text"))
                _add_text(record, arrived_s, delta.get("thinking") or delta.get("partial_json"))
            case "message_start":
                self._read_usage(event["message"].get("usage") or {}, record)
            case "message_delta":
                record.finish_reason = "length" if event["delta"].get("stop_reason") == "max_tokens" else "stop"
                self._read_usage(event.get("usage") or {}, record)
                _read_counts({"timings": event.get("timings")}, record)
        return bool(event.get("type") == "message_stop")

    def _read_usage(self, usage: dict[str, Any], record: Record) -> None:
        """The prompt's tokens are split over three counts."""
        if usage.get("input_tokens") is not None:
            cached = usage.get("cache_read_input_tokens")
            total = usage["input_tokens"] + (cached or 0) + (usage.get("cache_creation_input_tokens") or 0)
            record.input_tokens, record.cached_tokens = _count(total, None), _count(cached, None)
        record.output_tokens = _count(usage.get("output_tokens"), record.output_tokens)


class Ollama(WireProtocol):
    """Reads the JSON lines of /api/chat."""

    takes_images = True

    def url(self, target: Target) -> str:
        return f"{target.root}/api/chat"

    def body(self, model: str | None, prompt: Prompt) -> dict[str, Any]:
        messages = [{"role": turn.get("role"), "content": message_text(turn)} for turn in _turns(prompt)]
        if prompt.images:
            messages[_first_question(messages)]["images"] = prompt.images
        return {"model": model, "messages": messages, "options": {"num_predict": prompt.output_tokens}, "stream": True}

    def with_fields(self, body: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
        """How to sample is said in `options`, which therefore keeps our length limit beside the user's own."""
        own = fields.get("options")
        options = body["options"] | {"ignore_eos": fields.get("ignore_eos")} | (own if isinstance(own, dict) else {})
        given = {name: value for name, value in options.items() if value is not None}
        return body | fields | {"ignore_eos": None, "options": given}

    def read(self, line: bytes, arrived_s: float, record: Record) -> bool:
        event = _parse(line)
        if event.get("error"):
            raise failure_from(line, "Error inside the stream")
        message = event.get("message") or {}
        calls = message.get("tool_calls")
        if text := message.get("content"):
            _add_answer(record, arrived_s, text)
        else:
            _add_text(record, arrived_s, message.get("thinking") or (calls and json.dumps(calls)))
        if event.get("done"):
            record.finish_reason = str(event.get("done_reason") or "stop")
            record.input_tokens = _count(event.get("prompt_eval_count"), None)
            record.output_tokens = _count(event.get("eval_count"), None)
            _read_counts(event, record)
        return bool(event.get("done"))


class Inferflow(WireProtocol):
    """Reads bare JSON objects, each with the text of one or more tokens. Errors come with HTTP 200."""

    lists_models = False

    def url(self, target: Target) -> str:
        return f"{target.root}/"

    def body(self, model: str | None, prompt: Prompt) -> dict[str, Any]:
        return {
            "model": model,
            "text": _flatten(prompt.content),
            "max_output_len": prompt.output_tokens,
            "is_streaming_mode": True,
        }

    def read(self, line: bytes, arrived_s: float, record: Record) -> bool:
        event = _parse(line)
        if (code := event.get("ret_code", "succ")) != "succ":
            raise RequestFailedError(_classify(str(code)), f"{code} {event.get('error_text') or ''}")
        if event.get("error"):
            raise failure_from(line, "Error inside the stream")
        _add_answer(record, arrived_s, event.get("text"))
        _read_counts(event, record)
        return bool(event.get("is_end"))


PROTOCOLS: dict[str, WireProtocol] = {
    "chat": Chat(),
    "completions": Completions(),
    "responses": Responses(),
    "anthropic": Anthropic(),
    "ollama": Ollama(),
    "generate": Generate(),
    "inferflow": Inferflow(),
}


def failure_from(body: bytes, context: str, status: int | None = None) -> RequestFailedError:
    """Finds the message and the class in any of the shapes that servers give their errors."""
    message = labels = body.decode(errors="replace").strip()
    try:
        document = json.loads(message)
    except (ValueError, RecursionError):
        document = None
    if isinstance(document, dict):
        error = document.get("error") or document
        fields = error if isinstance(error, dict) else {"message": error}
        message = str(fields.get("message") or fields.get("detail") or message)
        labels = f"{fields.get('type') or message} {fields.get('code')}"
        if status is None and isinstance(fields.get("code"), int):
            status = fields["code"]
    return RequestFailedError(_classify(labels, status), f"{context}: {message}" if message else context)


def _classify(labels: str, status: int | None = None) -> ErrorClass:
    named = next((name for name, words in _CLASS_BY_WORD.items() if any(w in labels.lower() for w in words)), None)
    if status is None or (status == 503 and named == "timeout"):
        return named or "internal"
    return _CLASS_BY_STATUS.get(status, "validation" if 400 <= status < 500 else "internal")


def _parse(data: bytes) -> Any:
    try:
        return from_json(data)  # This is several times faster than `json`.
    except ValueError:
        # A token may end inside a character, which only the lenient parser lets pass.
        return json.loads(data.decode(errors="replace"))


def _add_text(record: Record, arrived_s: float, text: str | None) -> None:
    if text:
        record.chunks_s.append(arrived_s)
        record.output_chars += len(text)


def _add_answer(record: Record, arrived_s: float, text: str | None) -> None:
    """Adds text that a client would quote in its next turn, as it would not quote reasoning."""
    _add_text(record, arrived_s, text)
    if text and record.answer_text is not None:
        record.answer_text += text


def _read_counts(event: dict[str, Any], record: Record) -> None:
    usage, timings = event.get("usage") or {}, event.get("timings") or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    record.input_tokens = _count(usage.get("prompt_tokens"), record.input_tokens)
    record.output_tokens = _count(usage.get("completion_tokens"), record.output_tokens)
    record.cached_tokens = _count(cached, _count(timings.get("cache_n"), record.cached_tokens))
    drafts = event if "draft_n" in event else timings  # /generate has these counts at the top level.
    record.drafted_tokens = _count(drafts.get("draft_n"), record.drafted_tokens)
    record.accepted_tokens = _count(drafts.get("draft_n_accepted"), record.accepted_tokens)
    if "overall" in timings:
        seconds = {name: float(timings[name]["current"]) for name in RETRIEVAL_TIMINGS if name in timings}
        record.stages_s = {name: value for name, value in seconds.items() if 0 <= value < math.inf}


def _count(value: object, otherwise: int | None) -> int | None:
    return value if type(value) is int and 0 <= value < 2**40 else otherwise


def _turns(prompt: Prompt) -> list[dict[str, Any]]:
    assert not isinstance(prompt.content, TokenIds)
    return as_messages(prompt.content)


def _with_images(
    prompt: Prompt, image_part: Callable[[str], dict[str, Any]], text_type: str = "text"
) -> list[dict[str, Any]]:
    turns = list(_turns(prompt))
    if prompt.images:
        first = _first_question(turns)
        parts = [*map(image_part, prompt.images), {"type": text_type, "text": message_text(turns[first])}]
        turns[first] = turns[first] | {"content": parts}
    return turns


def _first_question(turns: list[dict[str, Any]]) -> int:
    return next((index for index, turn in enumerate(turns) if turn.get("role") == "user"), -1)


def _flatten(content: Content) -> str:
    assert not isinstance(content, TokenIds)
    return content if isinstance(content, str) else "\n\n".join(map(message_text, content))
