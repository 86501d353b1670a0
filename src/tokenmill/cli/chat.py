"""`tokenmill chat`."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenmill.cli import output, terminal
from tokenmill.cli.messages import chat_prompt, read_images, user_message
from tokenmill.cli.options import MODEL_FLAGS, MODEL_HELP, Flags, with_flags
from tokenmill.config.encodings import check_encoding, decode_lines
from tokenmill.errors import ModelError, RequestError
from tokenmill.llm.params import SamplingOptions, sampling_params

if TYPE_CHECKING:
    from tokenmill.llm.events import Event
    from tokenmill.llm.served import ServedModel
    from tokenmill.types.image import ImageFile
    from tokenmill.types.request import Prompt

_KEYS = "Ctrl-C stops an answer, /image FILE adds an image, /clear forgets the conversation, Ctrl-D or /exit leaves."
_TEMPERATURE = 0.7  # This applies to a model that recommends no sampling settings.
_ROOM_FOR_ANSWER = 512  # Old turns must leave this many tokens free, if the context is large enough.


@with_flags(MODEL_FLAGS)
def chat(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP}.")],
    flags: Flags,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Send this image with the first message. May be repeated.")
    ] = None,
    max_tokens: terminal.MaxTokens = None,
    temperature: terminal.Temperature = None,
    top_k: terminal.TopK = None,
    top_p: terminal.TopP = None,
    seed: terminal.Seed = None,
    encoding: terminal.InputEncoding = None,
) -> None:
    """Talk with a model in the terminal.

    Ctrl-C stops an answer, /image FILE adds an image to the next message, /clear forgets the conversation, and Ctrl-D
    leaves. Each line of piped input is one message.

    Example: tokenmill chat HuggingFaceTB/SmolLM2-135M-Instruct
    """
    options = terminal.checked(max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    interactive, encoding = sys.stdin.isatty(), encoding and check_encoding(encoding)
    images = read_images(image)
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
        conversation.attach(images)
        for line in _typed_lines() if interactive else _piped_lines(encoding):
            if line == "/exit":
                break
            try:
                if line == "/clear":
                    conversation.clear()
                elif line.startswith("/image "):
                    conversation.attach(read_images([_typed_path(line.removeprefix("/image "))]))
                elif line and not conversation.reply_to(line).finish_reason and not interactive:
                    raise KeyboardInterrupt  # With piped input, Ctrl-C ends the whole command.
            except RequestError as error:
                if not interactive:
                    raise
                output.note(f"Error: {error}")


class _Conversation:
    def __init__(self, model: "ServedModel", options: SamplingOptions, system: str | None) -> None:
        self._model = model
        self._options = options
        self._max_tokens = options.get("max_tokens")
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[dict[str, Any]] = []  # The user and the assistant take turns in it.
        self._images: list[ImageFile] = []  # These go with the next message.
        self._context = model.info.usable_context

    def attach(self, images: list["ImageFile"]) -> None:
        if images:  # This refuses at once if the model takes none.
            chat_prompt(self._model, [user_message("", [*self._images, *images])])
            self._images += images

    def clear(self) -> None:
        self._history, self._images = [], []
        output.note("The conversation is forgotten.")

    def reply_to(self, text: str) -> "Event":
        """A message that fails leaves the history as it was."""
        from tokenmill.llm.prompts import plain_chat_format
        from tokenmill.llm.request import Request

        images, self._images = self._images, []
        messages, prompt = self._fit([*self._history, user_message(text, images)])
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

    def _fit(self, messages: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], "Prompt"]:
        """Drops whole turns from the front, never the system prompt or the new message."""
        room = min(self._max_tokens or _ROOM_FOR_ANSWER, self._context // 4)
        while True:
            prompt = chat_prompt(self._model, [*self._opening, *messages])
            if len(prompt.ids) + room <= self._context or len(messages) == 1:
                return messages, prompt
            messages = messages[2:]


def _typed_path(text: str) -> Path:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    return Path(os.path.expanduser(text.strip().strip("'\"").replace("\\ ", " ")))  # noqa: PTH111 - it never raises


def _piped_lines(encoding: str | None) -> Iterator[str]:
    for number, (line, warning) in enumerate(decode_lines(sys.stdin.buffer, encoding), 1):
        if warning:
            output.warn(f"Line {number} of standard input: {warning}")
        yield line.strip()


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
