"""Finds the model that a request names."""

import asyncio
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.requests import Request as RawRequest

from tokenmill.errors import InvalidRequestError, quoted
from tokenmill.server.body import parse_object, read_body
from tokenmill.server.failures import HttpError
from tokenmill.server.replies import JsonReply
from tokenmill.types.observation import Task

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

T = TypeVar("T")

DOCUMENTS_SUFFIX = "+documents"  # After a model's name, it asks for an answer from the stored documents.


def find_model(models: Mapping[str, "ServedModel"], name: object, task: Task = "generate") -> "ServedModel":
    """Without a name, this takes the first model that can do the task, or else the first of all."""
    if name in (None, ""):
        default = min(models.values(), key=lambda model: model.info.task != task, default=None)
        if default is None:
            raise HttpError(404, "model_not_found", "No model is served here at the moment.", param="model")
        return default
    if not isinstance(name, str):
        raise InvalidRequestError("model must be a string.", param="model")
    return named_model(models, name)


def named_model(models: Mapping[str, "ServedModel"], name: str) -> "ServedModel":
    if (model := models.get(name)) is None:
        message = f"The model {quoted(name)} is not served here. Choose from: {', '.join(models)}."
        raise HttpError(404, "model_not_found", message, param="model")
    return model


def split_documents_suffix(models: Mapping[str, "ServedModel"], name: object) -> tuple[object, bool]:
    """Gives the name without the suffix, and whether it had one. A model that is really called so keeps its name."""
    if isinstance(name, str) and name.endswith(DOCUMENTS_SUFFIX) and name not in models:
        return name.removesuffix(DOCUMENTS_SUFFIX), True
    return name, False


async def answer_about_model(raw: RawRequest, work: Callable[["ServedModel", Mapping[str, Any]], T]) -> JsonReply[T]:
    """Serves a route that needs a model's tokenizer but not the engine. `work` gets the body, on a worker thread."""
    body = await read_body(raw)

    def reply() -> JsonReply[T]:
        fields = parse_object(body)
        return JsonReply(work(find_model(raw.app.state.host.models, fields.get("model")), fields))

    return await asyncio.get_running_loop().run_in_executor(raw.app.state.traffic.workers_for(body), reply)
