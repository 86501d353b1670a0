"""`/v1/models`, which reads the registry of served models at each request."""

import time
from typing import TYPE_CHECKING, Literal

from starlette.requests import Request as RawRequest
from typing_extensions import TypedDict

from tokenmill.llm import prompts
from tokenmill.server.models import named_model
from tokenmill.server.replies import JsonReply
from tokenmill.server.schema import JsonObject
from tokenmill.text.structure.call_formats import GENERIC, call_format_of
from tokenmill.types.observation import Task

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel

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
    models = await _listed(raw)
    return JsonReply({"object": "list", "data": [_card(name, model) for name, model in models.items()]})


async def retrieve_model(raw: RawRequest) -> JsonReply[ModelCard]:
    name = raw.path_params["name"]
    return JsonReply(_card(name, named_model(await _listed(raw), name)))


async def _listed(raw: RawRequest) -> dict[str, "ServedModel"]:
    return dict(raw.app.state.host.models.items()) | dict(await raw.app.state.retrieval.aliases(raw))


def _card(name: str, model: "ServedModel") -> ModelCard:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED_UNIX,
        "owned_by": "tokenmill",
        "max_model_len": model.info.usable_context,
        "task": model.info.task,
        "info": {"meta": _open_webui_hints(model)},
    }


def _open_webui_hints(model: "ServedModel") -> JsonObject:
    """Without these, Open WebUI offers encoders to chat with, and puts dozens of its own tools into every prompt."""
    knows_tools = call_format_of(prompts.chat_template(model)) is not GENERIC
    return {"hidden": model.info.task != "generate", "capabilities": {"vision": False, "builtin_tools": knows_tools}}
