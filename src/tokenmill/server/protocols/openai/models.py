"""`/v1/models`, which reads the registry of served models at each request."""

import time
from typing import Literal

from starlette.requests import Request as RawRequest
from typing_extensions import TypedDict

from tokenmill.llm.summary import ModelSummary
from tokenmill.server.failures import HttpError
from tokenmill.server.models import find_summary, listed_models
from tokenmill.server.replies import JsonReply
from tokenmill.server.schema import JsonObject
from tokenmill.text.structure.call_formats import GENERIC, call_format_of
from tokenmill.types.observation import Task

_STARTED_UNIX = int(time.time())


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int  # This is vLLM's name, which clients read.
    task: Task
    info: JsonObject


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


async def list_models(raw: RawRequest) -> JsonReply[ModelList]:
    return JsonReply({"object": "list", "data": [_card(*each) for each in (await _listed(raw)).items()]})


async def retrieve_model(raw: RawRequest) -> JsonReply[ModelCard]:
    name = raw.path_params["name"]
    if not name:
        raise HttpError(404, "model_not_found", "A model's name must follow /v1/models/.", param="model")
    if listed := (await _listed(raw)).get(name):
        return JsonReply(_card(name, listed))
    aliased = find_summary(raw, name)
    return JsonReply(_card(aliased.info.name, aliased))


async def _listed(raw: RawRequest) -> dict[str, ModelSummary]:
    models = {entry.name: entry.summary for entry in listed_models(raw)}
    suffixes = await raw.app.state.retrieval.suffixes(raw)
    generators = {name: each for name, each in models.items() if each.info.task == "generate"}
    return models | {name + suffix: each for suffix in suffixes for name, each in generators.items()}


def _card(name: str, model: ModelSummary) -> ModelCard:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED_UNIX,
        "owned_by": "tokenmill",
        "max_model_len": model.info.usable_context,
        "task": model.info.task,
        "info": {"meta": _open_webui_hints(model)},
    }


def _open_webui_hints(model: ModelSummary) -> JsonObject:
    """Without these, Open WebUI offers encoders to chat with, and puts dozens of its own tools into every prompt."""
    knows_tools = call_format_of(model.chat_template) is not GENERIC
    capabilities = {"vision": model.info.takes_images, "builtin_tools": knows_tools}
    return {"hidden": model.info.task != "generate", "capabilities": capabilities}
