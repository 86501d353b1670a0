"""Reads the user's own prompts: text, CSV, JSON Lines, JSON and ShareGPT, as editors and spreadsheets save them."""

import csv
import hashlib
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from tokenmill.bench.workload.batches import PROMPT_FIELDS, WholeRequest, batch_body, whole_request
from tokenmill.bench.workload.lengths import Lengths
from tokenmill.bench.workload.prompt import Messages, Prompt, TokenIds, as_messages, message_text
from tokenmill.config.encodings import BYTE_ORDER_MARK, decode, with_unix_line_ends
from tokenmill.errors import SettingsError
from tokenmill.wording import escaped

MAX_FILE_BYTES = 2 << 30
MAX_TITLE_ROWS = 20
FIELDS = (
    "messages", "conversations", "conversation", "prompt", "prompts", "text", "question", "instruction", "input",
    "query", "content",
)  # fmt: skip
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation"), "tool"),
}
_SPACE_AFTER_QUOTE = re.compile(r'(?<!")" +$')
_BETWEEN_VALUES = re.compile(rf"[\s{BYTE_ORDER_MARK}]*")
_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")

OwnPrompt = str | Messages | WholeRequest


class _MalformedError(Exception):
    """Has a message that is meant to follow the file's name, such as "holds no prompts"."""


class FilePrompts:
    """Gives the prompts in a seeded order, and each of them once before any is repeated."""

    def __init__(self, prompts: Sequence[OwnPrompt], outputs: Lengths, seed: int, protocol: str) -> None:
        self._random, self._outputs, self._protocol = Random(seed), outputs, protocol
        self._prompts = self._random.sample(prompts, len(prompts))
        self._taken = 0
        self._has_chats = any(len(_questions(prompt)) > 1 for prompt in prompts)

    def next(self) -> Prompt:
        laps, index = divmod(self._taken, len(self._prompts))
        self._taken += 1
        own, output_tokens = self._prompts[index], self._outputs.draw(self._random)
        if not isinstance(own, WholeRequest):
            return Prompt(own, output_tokens, repeated=laps > 0)
        body = own.body if own.protocol == self._protocol else None
        return Prompt(own.content, own.output_tokens or output_tokens, repeated=laps > 0, body=body)

    def next_script(self) -> Iterator[Prompt]:
        """Gives the questions of one chat. If the file has only single questions, it strings those together."""
        chat = self.next()
        first, *later = _questions(chat.content) or [{"role": "user", "content": ""}]
        assert not isinstance(chat.content, TokenIds)
        system = itertools.takewhile(lambda turn: turn["role"] in ("system", "developer"), as_messages(chat.content))
        body = chat.body and {name: value for name, value in chat.body.items() if name not in PROMPT_FIELDS}
        yield replace(chat, content=[*system, first], body=body)
        for question in later:
            yield replace(chat, content=[question])
        while not self._has_chats:
            other = self.next()
            yield replace(other, content=_questions(other.content) or [first])


def _questions(prompt: OwnPrompt | TokenIds) -> Messages:
    assert not isinstance(prompt, TokenIds)
    messages = as_messages(prompt.content if isinstance(prompt, WholeRequest) else prompt)
    return [turn for turn in messages if turn["role"] == "user" and message_text(turn).strip()]


def fingerprint(prompts: Sequence[OwnPrompt]) -> str:
    """Returns a hash that is the same for the same prompts, in whatever format they were saved."""
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(json.dumps(_identity(prompt), sort_keys=True).encode())
    return digest.hexdigest()


def _identity(prompt: OwnPrompt) -> object:
    """A request that is nothing but its prompt counts as that prompt."""
    if not isinstance(prompt, WholeRequest):
        return prompt
    is_bare = prompt.output_tokens is None and list(prompt.body.values()) == [prompt.content]
    return prompt.content if is_bare else [prompt.body, prompt.output_tokens]


def read_prompts(
    path: Path,
    field: str | None = None,
    *,
    whole_chats: bool = False,
    encoding: str | None = None,
    warn: Callable[[str], object] = lambda _: None,
) -> list[OwnPrompt]:
    """ShareGPT's chats outgrow most contexts, so the first question stands for each, unless `whole_chats` is set."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise _MalformedError(f"is larger than {MAX_FILE_BYTES >> 30} GiB. Take a sample of it")
        text, doubt = decode(path.read_bytes(), encoding)
        if "\0" in text:
            raise _MalformedError("is not text. Save it as text, CSV or JSON Lines")
        if doubt:
            warn(f"{escaped(path.name)}: {doubt}")
        text = with_unix_line_ends(text.removesuffix("\x1a"))
        prompts = [prompt for prompt in _read(text, path.suffix.lower(), field, whole_chats) if prompt]
        if not prompts:
            raise _MalformedError("holds no prompts")
    except OSError as error:
        raise SettingsError(f"Cannot read the prompt file {path}: {error.strerror}.") from None
    except _MalformedError as error:
        raise SettingsError(f"The prompt file {path} {error}.") from None
    return prompts


def _read(text: str, suffix: str, field: str | None, whole_chats: bool) -> Iterator[OwnPrompt]:
    if suffix in (".csv", ".tsv"):
        return _read_table(text, field)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return (_from_record(record, field, place, whole_chats) for place, record in _json_records(text, field))
    if field:
        raise _MalformedError("is read as plain text, which has no --prompt-field. Name it .csv or .jsonl if it is one")
    return (line.strip() for line in text.split("\n"))


def _json_records(text: str, field: str | None) -> Iterator[tuple[str, Any]]:
    """Yields each record with its place in the file.

    Values are read one after another, so that JSON Lines and a whole JSON document are the same case.
    """
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _MalformedError(
                f"is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
            ) from None
        except (ValueError, RecursionError):
            raise _MalformedError(f"nests too deeply or has too long a number at line {line}") from None
        if isinstance(value, dict) and not field:
            value = next((value[key] for key in ("prompts", "data") if isinstance(value.get(key), list)), value)
        if isinstance(value, list) and not _is_conversation(value):
            yield from ((f"entry {number}", record) for number, record in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _is_conversation(items: list[Any]) -> bool:
    return all(isinstance(item, dict) and _role(item) and ("content" in item or "value" in item) for item in items)


def _from_record(record: Any, field: str | None, place: str, whole_chats: bool) -> OwnPrompt:
    if not isinstance(record, dict):
        return _from_value(record, place, whole_chats)
    body = batch_body(record)
    if body is not None and not field and (request := whole_request(record, body, "")).protocol:
        prompt = _batch_prompt(body, place)
        return replace(request, content=prompt) if prompt else ""
    content = _from_value(_prompt_in(record if body is None else body, field, place), place, whole_chats)
    # Files for fine-tuning list a chat's tools beside its messages.
    if content and isinstance(record.get("tools"), list) and "messages" in record and not field:
        tools = {name: record[name] for name in _TOOL_FIELDS if name in record}
        return WholeRequest(content, tools | {"messages": content}, "chat")
    return content


def _from_value(value: Any, place: str, whole_chats: bool) -> str | Messages:
    if isinstance(value, str):
        return value if value.strip() else ""
    if not isinstance(value, list) or not all(isinstance(turn, dict) and _role(turn) for turn in value):
        raise _MalformedError(f"has neither text nor a list of messages with roles at {place}")
    return _from_conversation(value, place, whole_chats)


def _batch_prompt(body: dict[str, Any], place: str) -> str | Messages:
    """Returns a body's prompt as a chat would put it, with its instructions as a system message."""
    value = _prompt_in({name: body[name] for name in ("messages", "prompt", "input") if name in body}, None, place)
    if isinstance(value, list) and "input" in body:
        # The calls and results among a response's items have no role. They are still sent, as part of the body.
        value = [item for item in value if not isinstance(item, dict) or _role(item)]
    content = _from_value(value, place, whole_chats=True)
    system = message_text({"content": body.get("instructions") or body.get("system")})
    return [{"role": "system", "content": system}, *as_messages(content)] if system and content else content


def _prompt_in(record: dict[str, Any], field: str | None, place: str) -> Any:
    if _find_field(list(record), field) is None:
        raise _MalformedError(f"has no {_wanted(field)} at {place}, only {_some(list(record))}. Set --prompt-field")
    filled = [key for key in record if record[key] is not None]
    if (index := _find_field(filled, field)) is None:
        return ""
    # Alpaca's files split a prompt over these two fields.
    if filled[index] == "instruction" and not field and record.get("input"):
        return f"{record['instruction']}\n\n{record['input']}"
    return record[filled[index]]


def _from_conversation(turns: list[dict[str, Any]], place: str, whole_chats: bool) -> Messages:
    if unknown := [_role(turn) for turn in turns if _role(turn) not in ROLES]:
        raise _MalformedError(f"has the role {unknown[0][:40]!r} at {place}. Use system, user, assistant or tool")
    messages = [
        (turn if "role" in turn else {"content": turn.get("value")}) | {"role": ROLES[_role(turn)]} for turn in turns
    ]
    while messages and not (messages[-1]["role"] in ("user", "tool") and message_text(messages[-1]).strip()):
        messages.pop()  # A recorded answer is dropped, because the server is to write it.
    if any("from" in turn for turn in turns) and not whole_chats:
        return [turn for turn in messages[:1] if turn["role"] == "system"] + _questions(messages)[:1]
    return messages


def _role(turn: dict[str, Any]) -> str:
    return str(turn.get("role") or turn.get("from") or "").strip().lower()


def _read_table(text: str, field: str | None) -> Iterator[str]:
    csv.field_size_limit(MAX_FILE_BYTES - 1)
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for header, _ in zip(rows, range(MAX_TITLE_ROWS), strict=False):
            if (column := _find_field(header, field)) is not None:
                return _read_column(text, delimiter, header, column, rows.line_num)
    first_row = text.lstrip().partition("\n")[0][:80]
    raise _MalformedError(
        f"has no column {_wanted(field)}; it begins {first_row!r}. Set --prompt-field or add a header row"
    )


def _read_column(text: str, delimiter: str, header: list[str], column: int, header_line: int) -> Iterator[str]:
    lines = text.split("\n")[header_line:]
    if len(header) == 1:
        delimiter = "\0"  # With one column, a comma in an unquoted prompt is just a comma.
    source = (_SPACE_AFTER_QUOTE.sub('"', line) + "\n" for line in lines)
    rows = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = header_line + rows.line_num + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error:
            raise _MalformedError(f"opens a quote at line {line} that does not close at the end of its cell") from None
        if any(cell.strip() for cell in row[len(header) :]):
            raise _MalformedError(
                f"has more cells at line {line} than its header. Quote prompts that hold {delimiter!r}"
            )
        if column < len(row) and row != header:
            yield row[column].strip()


def _find_field(names: list[str], field: str | None) -> int | None:
    plain = [name.strip().lower() for name in names]
    return next((plain.index(name) for name in ([field.strip().lower()] if field else FIELDS) if name in plain), None)


def _wanted(field: str | None) -> str:
    return repr(field) if field else "'prompt', 'text', 'question' or 'messages'"


def _some(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:8]) or "an empty object"
