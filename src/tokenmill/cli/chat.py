"""`tokenmill chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.cli import output, terminal
from tokenmill.cli.options import MODEL_FLAGS, MODEL_HELP, Flags, with_flags
from tokenmill.config.encodings import UTF_8
from tokenmill.errors import ModelError, RequestError
from tokenmill.llm.params import SamplingOptions, sampling_params

if TYPE_CHECKING:
    from tokenmill.llm.events import Event
    from tokenmill.llm.served import ServedModel
    from tokenmill.types.request import Prompt

_KEYS = "Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D or /exit leaves."
_TEMPERATURE = 0.7  # This applies to a model that recommends no sampling settings.
_ROOM_FOR_ANSWER = 512  # Old turns must leave this many tokens free, if the context is large enough.


@with_flags(MODEL_FLAGS)
def chat(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP}.")],
    flags: Flags,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    max_tokens: terminal.MaxTokens = None,
    temperature: terminal.Temperature = None,
    top_k: terminal.TopK = None,
    top_p: terminal.TopP = None,
    seed: terminal.Seed = None,
) -> None:
    """Talk with a model in the terminal.

    Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D leaves. Each line of piped input is one message.

    Example: tokenmill chat HuggingFaceTB/SmolLM2-135M-Instruct
    """
    options = terminal.checked(max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    interactive = sys.stdin.isatty()
    with terminal.loaded_model(flags.settings([model])) as served:
        from tokenmill.llm.checks import require_task

        require_task(served.info, "generate")
        has_template = served.tokenizer.has_chat_template or served.settings.decoder_template
        if not (has_template or served.info.is_encoder_decoder):
            raise ModelError(f"{model} has no chat template. Choose an instruct model, or use `tokenmill generate`.")
        takes_model_defaults = served.info.sampling_defaults and top_k is None and top_p is None
        if temperature is None and not takes_model_defaults:
            options["temperature"] = _TEMPERATURE
        conversation = _Conversation(served, options, system)
        for line in _typed_lines() if interactive else _piped_lines():
            if line == "/exit":
                break
            if line == "/clear":
                conversation.clear()
            elif line and interactive:
                try:
                    conversation.reply_to(line)
                except RequestError as error:
                    output.note(f"Error: {error}")
            elif line:
                answer = conversation.reply_to(line)
                if not answer.finish_reason:  # With piped input, Ctrl-C ends the whole command.
                    raise KeyboardInterrupt


class _Conversation:
    def __init__(self, model: "ServedModel", options: SamplingOptions, system: str | None) -> None:
        self._model = model
        self._options = options
        self._max_tokens = options.get("max_tokens")
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[dict[str, str]] = []  # The user and the assistant take turns in it.
        self._context = model.info.usable_context

    def clear(self) -> None:
        self._history = []
        output.note("The conversation is forgotten.")

    def reply_to(self, text: str) -> "Event":
        """A message that fails leaves the history as it was."""
        from tokenmill.llm.prompts import plain_chat_format
        from tokenmill.llm.request import Request

        messages, prompt = self._fit([*self._history, {"role": "user", "content": text}])
        params = sampling_params(self._options, self._model)
        request = Request(self._model, [prompt], params, answer_format=plain_chat_format(self._model))
        answer = terminal.answer(request, output.write)
        print(flush=True)
        if dropped := len(self._history) + 1 - len(messages):
            output.note(f"To fit the context of {self._context} tokens, the {dropped} oldest messages were dropped.")
        if answer.finish_reason == "length":
            limit = "--max-tokens" if len(answer.token_ids) == self._max_tokens else "the end of the context"
            output.note(f"The answer was cut off at {limit}.")
        self._history = [*messages, {"role": "assistant", "content": answer.text}]
        return answer

    def _fit(self, messages: list[dict[str, str]]) -> tuple[list[dict[str, str]], "Prompt"]:
        """Drops whole turns from the front, never the system prompt or the new message."""
        from tokenmill.llm import prompts

        room = min(self._max_tokens or _ROOM_FOR_ANSWER, self._context // 4)
        while True:
            prompt = prompts.from_messages(self._model, [*self._opening, *messages])
            if len(prompt.ids) + room <= self._context or len(messages) == 1:
                return messages, prompt
            messages = messages[2:]


def _piped_lines() -> Iterator[str]:
    return (line.decode(UTF_8, errors="replace").strip() for line in sys.stdin.buffer)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 - gives input() line editing and history
    output.note(_KEYS)
    while True:
        try:
            print()
            yield input("> ").strip()
        except KeyboardInterrupt:
            output.note(f"\n{_KEYS}")
        except EOFError:
            print()
            return
