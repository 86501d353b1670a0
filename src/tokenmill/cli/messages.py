"""Makes the messages of `chat` and `generate`, which may have images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenmill.images.files import read_path
from tokenmill.images.parts import images_in, joined
from tokenmill.types.image import ImageFile

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel
    from tokenmill.types.request import Prompt


def read_images(paths: Sequence[Path] | None) -> list[ImageFile]:
    return [read_path(path) for path in paths or ()]


def user_message(text: str, images: Sequence[ImageFile]) -> dict[str, Any]:
    return {"role": "user", "content": joined([*images, text])}


def chat_prompt(model: "ServedModel", messages: Sequence[Mapping[str, Any]]) -> "Prompt":
    from tokenmill.llm import prompts
    from tokenmill.llm.conversation import Conversation

    return Conversation(messages).encode(model)[0] if images_in(messages) else prompts.from_messages(model, messages)
