"""Finds out, before any load, whether the server is there and what it says of itself."""

import asyncio
from dataclasses import replace
from typing import Any

from tokenmill.bench.client.http import TransportError
from tokenmill.bench.client.session import LOOKUP_TIMEOUT_S, Session
from tokenmill.bench.client.target import ServerError, Target
from tokenmill.bench.results import ServerFacts
from tokenmill.wording import counted

ROUND_TRIPS = 5
DOCUMENTS_SUFFIX = "+documents"  # After a Tokenmill model's name, this means the same model answering from documents.
_LLAMA_SAMPLER = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")


async def measure_round_trip(session: Session) -> float:
    try:
        async with asyncio.timeout(LOOKUP_TIMEOUT_S):
            return min([await session.connections.handshake_s() for _ in range(ROUND_TRIPS)])
    except (TransportError, TimeoutError) as error:
        cause = str(error) or f"No answer within {LOOKUP_TIMEOUT_S:g} s"
        raise ServerError(f"{session.target.root}: {cause}. Check the URL and that the server is running.") from None


async def list_models(session: Session) -> list[dict[str, Any]]:
    """Returns the entries of the server's list of models, or none if it has no such list."""
    status, listing = await session.get(f"{session.target.api}/models")
    if status == 401:
        raise key_error(session.target)
    entries = pick(listing, list, "data") or []
    return [entry for entry in entries if pick(entry, str, "id")]


def key_error(target: Target) -> ServerError:
    if target.headers:
        return ServerError(f"{target.root} refused the API key. Check --api-key or TOKENMILL_API_KEY.")
    return ServerError(f"{target.root} needs an API key. Give it with --api-key or TOKENMILL_API_KEY.")


async def describe_server(session: Session, entry: dict[str, Any]) -> ServerFacts:
    """Gathers what the server says of itself. `entry` is the tested model's entry in its list of models."""
    facts = ServerFacts(
        url=session.target.clean(session.target.root),
        model=_text(session, session.model),
        software=_text(session, pick(entry, str, "owned_by")),
        max_context=pick(entry, int, "max_model_len"),
    )
    return await _tokenmill_facts(session, facts) or await _llama_cpp_facts(session, facts) or facts


async def _tokenmill_facts(session: Session, facts: ServerFacts) -> ServerFacts | None:
    _, stats = await session.get(f"{session.target.root}/stats", {"window": "1"})
    models = pick(stats, list, "models") or []
    name = session.model and session.model.removesuffix(DOCUMENTS_SUFFIX)
    model = next((each for each in models if name in (None, pick(each, str, "model_name"))), None)
    if pick(model, str, "model_name") is None:
        return None
    replicas = sum(pick(each, str, "model_name") == pick(model, str, "model_name") for each in models)
    threads, places = pick(model, int, "threads"), pick(model, int, "max_concurrent")
    parts = [
        pick(model, str, "hardware"),
        threads and counted(threads, "thread"),
        replicas > 1 and f"{replicas} replicas",
    ]
    return replace(
        facts,
        model=_text(session, pick(model, str, "model_name")),
        software="tokenmill",
        hardware=_text(session, ", ".join(part for part in parts if part)),
        weights=_text(session, pick(model, str, "weights")),
        kv_cache=_text(session, pick(model, str, "kv_cache")),
        max_context=pick(model, int, "max_context"),
        max_concurrent=places and places * replicas,
    )


async def _llama_cpp_facts(session: Session, facts: ServerFacts) -> ServerFacts | None:
    if facts.software != "llamacpp":
        return None
    _, props = await session.get(f"{session.target.root}/props")
    defaults = pick(props, dict, "default_generation_settings")
    sampler = {name: pick(defaults, (int, float), "params", name) for name in _LLAMA_SAMPLER}
    return replace(
        facts,
        software=_text(session, f"llama.cpp {pick(props, str, 'build_info') or ''}"),
        weights=_text(session, pick(props, str, "model_ftype")),
        max_context=pick(defaults, int, "n_ctx"),
        max_concurrent=pick(props, int, "total_slots"),
        sampler={name: round(value, 4) for name, value in sampler.items() if value is not None},
    )


def pick(document: Any, kind: type | tuple[type, ...], *path: str | int) -> Any:
    """Returns the value at a path in a server's document, or None if it is missing or of another type."""
    try:
        for step in path:
            document = document[step]
    except (LookupError, TypeError):
        return None
    return document if isinstance(document, kind) else None


def _text(session: Session, text: str | None) -> str | None:
    return session.target.clean(text) if text else None
