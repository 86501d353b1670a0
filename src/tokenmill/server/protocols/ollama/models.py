"""The served models, as Ollama names and describes them."""

import hashlib
import math
from datetime import UTC, datetime, timedelta

from starlette.requests import Request as RawRequest
from starlette.responses import Response
from typing_extensions import TypedDict

from tokenmill import __version__
from tokenmill.llm.registry import ModelEntry, ModelRegistry
from tokenmill.llm.summary import ModelSummary
from tokenmill.server.body import SMALL_BODY_BYTES, parse_object, read_body
from tokenmill.server.failures import HttpError
from tokenmill.server.models import find_summary, listed_models
from tokenmill.server.protocols.ollama.schema import OllamaShowBody
from tokenmill.server.replies import JsonReply
from tokenmill.text.structure.reasoning import knows_reasoning
from tokenmill.types.observation import ModelInfo
from tokenmill.types.timeline import now

API_VERSION = "0.32.15"  # Clients compare this with Ollama's releases to decide which features they may use.

_DEFAULT_TAG = ":latest"
_STARTED = datetime.now(UTC).isoformat()
_NEVER = "2999-01-01T00:00:00Z"


class ModelDetails(TypedDict):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class ListedModel(TypedDict):
    """One entry has the fields of both /api/tags and /api/ps."""

    name: str
    model: str
    modified_at: str
    expires_at: str
    size: int
    size_vram: int
    digest: str
    context_length: int
    details: ModelDetails
    capabilities: list[str]


class ListedModels(TypedDict):
    models: list[ListedModel]


class ShownModel(TypedDict):
    modified_at: str
    modelfile: str
    parameters: str
    template: str
    details: ModelDetails
    model_info: dict[str, str | int]
    capabilities: list[str]


class Version(TypedDict):
    version: str
    tokenmill_version: str


def served_name(models: ModelRegistry, name: object) -> object:
    """Drops the tag that Ollama's clients add, unless a model is really called so."""
    return name.removesuffix(_DEFAULT_TAG) if isinstance(name, str) and not models.named(name) else name


async def list_models(raw: RawRequest) -> JsonReply[ListedModels]:
    return JsonReply({"models": [_listed(entry) for entry in listed_models(raw)]})


async def list_loaded(raw: RawRequest) -> JsonReply[ListedModels]:
    return JsonReply({"models": [_listed(entry) for entry in listed_models(raw) if entry.model]})


async def show_model(raw: RawRequest) -> JsonReply[ShownModel]:
    body, models = OllamaShowBody.parse(parse_object(await read_body(raw, SMALL_BODY_BYTES))), raw.app.state.host.models
    model = find_summary(raw, served_name(models, body.model or body.name))
    info = model.info
    sampling = {**info.sampling_defaults, **model.sampling, "num_ctx": info.usable_context}
    shown: ShownModel = {
        "modified_at": _STARTED,
        "modelfile": "",
        "parameters": "\n".join(f"{name} {value}" for name, value in sampling.items()),
        "template": model.chat_template,
        "details": _details(info),
        "model_info": {
            "general.architecture": info.family,
            "general.basename": info.name,
            "general.parameter_count": info.parameters,
            f"{info.family}.context_length": info.usable_context,
            f"{info.family}.vocab_size": info.vocab_size,
        },
        "capabilities": _capabilities(model),
    }
    return JsonReply(shown)


async def version(raw: RawRequest) -> JsonReply[Version]:
    return JsonReply({"version": API_VERSION, "tokenmill_version": __version__})


async def refuse_change(raw: RawRequest) -> Response:
    message = (
        "Only the operator chooses Tokenmill's models. Name them in the command `tokenmill serve MODEL...`, "
        "or in its settings file, which can be reloaded. `tokenmill models pull` downloads one ahead of time."
    )
    raise HttpError(400, "models_are_fixed", message)


def _listed(entry: ModelEntry) -> ListedModel:
    model, left_s = entry.summary, max(0, entry.unload_time - now())
    info = model.info
    name = info.name if ":" in info.name else info.name + _DEFAULT_TAG
    return {
        "name": name,
        "model": name,
        "modified_at": _STARTED,
        "expires_at": (datetime.now(UTC) + timedelta(seconds=left_s)).isoformat() if left_s < math.inf else _NEVER,
        "size": info.weight_bytes,
        "size_vram": info.weight_bytes if info.gpu_uuids else 0,
        # Clients only tell models apart by it, so the weights need not be read.
        "digest": hashlib.sha256(ascii((info.name, info.parameters, info.weights)).encode()).hexdigest(),
        "context_length": info.usable_context,
        "details": _details(info),
        "capabilities": _capabilities(model),
    }


def _details(info: ModelInfo) -> ModelDetails:
    size = f"{info.parameters / 1e9:.1f}B" if info.parameters >= 1e9 else f"{info.parameters / 1e6:.2f}M"
    return {
        "parent_model": "",
        "format": "tokenmill",
        "family": info.family,
        "families": [info.family],
        "parameter_size": size,
        "quantization_level": info.weights,
    }


def _capabilities(model: ModelSummary) -> list[str]:
    generates = model.info.task == "generate"
    abilities = {
        "completion": generates,
        "tools": generates and model.info.has_chat_template,
        "vision": model.info.takes_images,
        "thinking": generates and knows_reasoning(model.chat_template),
        "insert": generates and model.can_infill,
        "embedding": model.info.task == "embed",
    }
    return [name for name, has_it in abilities.items() if has_it]
