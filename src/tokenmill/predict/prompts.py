"""Makes the load tester's traffic, turns it into token ids, and invents its answers. Only text needs a tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from random import Random
from typing import Any

from tokenmill.bench.settings import BenchSettings
from tokenmill.bench.workload.batches import WholeRequest
from tokenmill.bench.workload.plan import Traffic, make_traffic, read_inputs
from tokenmill.bench.workload.prompt import Prompt, TokenIds, as_messages
from tokenmill.bench.workload.synthetic import LEAD, ORDINARY_IDS, WORDS, Ruler
from tokenmill.checkpoint import Checkpoint
from tokenmill.errors import ModelError, SettingsError
from tokenmill.images.parts import MEDIA_PARTS
from tokenmill.text import Tokenizer, load_tokenizer, system_messages
from tokenmill.text.structure.history import for_template, tools_for_template
from tokenmill.text.structure.tools import parse_tools


class Prompts:
    def __init__(self, load: BenchSettings, checkpoint: Checkpoint, max_length: int) -> None:
        """Reads and checks the load's files. Traces and conversations are fitted to `max_length` tokens."""
        self._load, self._checkpoint, self._max_length = load, checkpoint, max_length
        self._inputs = read_inputs(load)
        if (protocol := self._inputs.protocol) not in ("chat", "completions"):
            raise SettingsError(
                f"{load.prompts} is written for the {protocol} protocol, which cannot be predicted. "
                "Add --protocol chat to predict its messages alone."
            )
        self._is_chat = protocol == "chat"
        if load.prompts:
            self._require_only_text()
            self._require_tokenizer()
        self.traffic(seed=0)  # Only this finds a trace's requests that are too long.

    def traffic(self, seed: int) -> Traffic:
        ruler = Ruler(ORDINARY_IDS, overhead=len(self.opening))
        traffic = make_traffic(self._inputs, self._load, seed, ruler, self._max_length)
        if self._is_chat and not self._load.prompts:  # The ids stand for the words that a real run would send.
            return replace(traffic, workload=replace(traffic.workload, prompts="synthetic text"))
        return traffic

    @cached_property
    def opening(self) -> list[int]:
        """Gives the ids that the chat template puts before every synthetic prompt, which the prefix cache will hold."""
        try:
            if not (self._is_chat and self.tokenizer.has_chat_template):
                return []
        except ModelError:  # A config alone is enough for prompts that are token ids.
            return []
        chats = [self.tokenizer.encode_chat([{"role": "user", "content": f"{LEAD} {word}"}]) for word in WORDS[:2]]
        return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*chats, strict=False))]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._checkpoint)

    def _require_only_text(self) -> None:
        for own in self._inputs.own_prompts or ():
            messages = as_messages(own.content if isinstance(own, WholeRequest) else own)
            if any(part.get("type") in MEDIA_PARTS for message in messages for part in _parts(message)):
                raise SettingsError(f"{self._load.prompts} has images or other media, and only text can be predicted.")

    def _require_tokenizer(self) -> None:
        try:
            _ = self.tokenizer
        except ModelError as error:
            raise ModelError(f"Prompts of text need the model's tokenizer to be counted. {error}") from None

    def encode(self, prompt: Prompt) -> list[int]:
        content = prompt.content
        if isinstance(content, TokenIds):
            return self.opening + content.ids
        if isinstance(content, str) and not self._is_chat:
            return self.tokenizer.encode(content)
        messages: Sequence[Mapping[str, Any]] = [*map(_as_served, as_messages(content))]
        if system_messages.has_later_ones(messages) and not self.tokenizer.shows_later_system_messages:
            messages = system_messages.folded(messages)
        body, template = prompt.body or {}, self.tokenizer.chat_source
        tools = parse_tools(body.get("tools"), body.get("tool_choice"))
        offered = {"tools": tools_for_template(tools, template)} if tools else None
        return self.tokenizer.encode_chat(for_template(messages, tools, template), offered)

    def answer(self, prompt: Prompt, length: int, random: Random) -> Sequence[int]:
        """Gives tokens that no other answer has. Those that a later turn will quote as text encode to themselves."""
        if prompt.keeps_answer and not isinstance(prompt.content, TokenIds):
            return self.tokenizer.encode(" ".join(random.choices(WORDS, k=length)), add_special=False)[:length]
        first = random.choice(ORDINARY_IDS)
        return range(first, first + length)


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def _as_served(message: dict[str, Any]) -> dict[str, Any]:
    """The server gives a chat template each message as one string, and calls a developer's a system message."""
    texts = [str(part.get("text", "")) for part in _parts(message)]
    role = "system" if message["role"] == "developer" else message["role"]
    return message | {"role": role} | ({"content": "\n".join(texts)} if texts else {})
