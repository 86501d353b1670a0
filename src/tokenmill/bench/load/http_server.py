"""Puts a real server under test, over HTTP.

Before the first level it picks the model, finds out which fields the server accepts, and measures how the server
counts prompts.
"""

from dataclasses import replace
from random import Random
from time import perf_counter

from tokenmill.bench.client.discovery import (
    DOCUMENTS_SUFFIX,
    describe_server,
    key_error,
    list_models,
    measure_round_trip,
    pick,
)
from tokenmill.bench.client.protocols import PROTOCOLS
from tokenmill.bench.client.server_view import server_clock, view_since
from tokenmill.bench.client.session import Session
from tokenmill.bench.client.target import ServerError, Target
from tokenmill.bench.load.server import Prepared
from tokenmill.bench.results import Notice, Record, ServerFacts, ServerView
from tokenmill.bench.settings import BenchSettings
from tokenmill.bench.workload.images import random_jpeg
from tokenmill.bench.workload.plan import make_traffic, read_inputs
from tokenmill.bench.workload.prompt import Content, Prompt
from tokenmill.bench.workload.synthetic import Ruler, measure_ids, measure_turn, measure_words
from tokenmill.errors import SettingsError

# Tokenizers split digits, accents and code differently, so this prompt's length tells them apart. Never change it.
PROBE = "Say more: naïve café 1234567 def f(x): return x**2 你好 unbelievably"
PROBE_OUTPUT_TOKENS = 4
ATTEMPTS = 4  # A server that fails now and then is still worth measuring.


class HttpServer:
    simulated = False
    now = staticmethod(perf_counter)

    def __init__(self, settings: BenchSettings) -> None:
        """Reads the user's files, which can take long. Outside the event loop, Ctrl-C stops that at once."""
        target = Target(settings.url, settings.api_key)
        retrieves = PROTOCOLS[settings.protocol or "chat"].retrieves or (settings.model or "").endswith(
            DOCUMENTS_SUFFIX
        )
        self._inputs = read_inputs(settings, retrieves=retrieves)
        self._session = Session(target, PROTOCOLS[self._inputs.protocol], settings.timeout_s)
        if settings.images and not self._session.protocol.takes_images:
            raise SettingsError("--images needs --protocol chat, responses, anthropic or ollama.")
        self._facts = ServerFacts(url=target.root)

    async def prepare(self, settings: BenchSettings, seed: int) -> Prepared:
        session, target = self._session, self._session.target
        inputs, retrieves = self._inputs, self._inputs.retrieves
        round_trip_s = await measure_round_trip(session)
        models = {entry["id"]: entry for entry in await list_models(session)} if session.protocol.lists_models else {}
        session.model = settings.model or next(iter(models), None)
        session.fields = inputs.body_fields(settings)
        probe = await _first_answer(session, settings, list(models))
        if settings.images:  # A model that takes none says so here, and one that does loads its tower.
            await _first_answer(session, settings, list(models), (random_jpeg(settings.image_size, Random(seed)),))
        facts = await describe_server(session, models.get(session.model, {}))
        self._facts = replace(facts, probe_tokens=None if retrieves else probe.input_tokens, round_trip_s=round_trip_s)

        for_turns = bool(settings.turns or (inputs.trace and inputs.trace.has_follow_ups))
        ruler = Ruler() if retrieves or inputs.own_prompts else await _measure(session, for_turns=for_turns)
        # The list of models has the longest request that fits, which a small KV cache makes less than the context.
        longest = pick(models.get(session.model), int, "max_model_len") or facts.max_context
        traffic = make_traffic(inputs, settings, seed, ruler, longest)
        workload = replace(
            traffic.workload, prompts=target.clean(traffic.workload.prompts), body=target.redact(session.fields)
        )
        warnings = _model_warnings(session, list(models), settings)
        return Prepared(replace(traffic, workload=workload), self._facts, warnings)

    async def send(
        self, prompt: Prompt, origin: float = 0.0, *, user: int | None = None, due_s: float | None = None
    ) -> Record:
        return await self._session.send(prompt, origin, user=user, due_s=due_s)

    async def mark(self) -> float | None:
        return await server_clock(self._session) if self._facts.software == "tokenmill" else None

    async def view_since(self, mark: float) -> ServerView | None:
        return await view_since(self._session, self._facts.model or "", mark)

    def close(self) -> None:
        self._session.close()


async def _first_answer(
    session: Session, settings: BenchSettings, models: list[str], images: tuple[str, ...] = ()
) -> Record:
    while (record := await _send(session, Prompt(PROBE, PROBE_OUTPUT_TOKENS, images=images))).error:
        if not _give_way(session, settings, record):
            raise _explain(session, record, models)
    return record


def _give_way(session: Session, settings: BenchSettings, refusal: Record) -> bool:
    """Drops or renames a field of ours that a strict server's refusal names, and returns whether there was one."""
    message = (refusal.error_message or "") if refusal.error == "validation" else ""
    for name in ("ignore_eos", "min_similarity", "stream_options"):
        if name in message and name not in settings.extra_body and session.fields.get(name, True) is not None:
            session.fields[name] = None
            return True
    if "max_completion_tokens" in message and session.limit_field == "max_tokens":
        session.limit_field = "max_completion_tokens"
        return True
    return False


def _explain(session: Session, record: Record, models: list[str]) -> ServerError:
    if record.status in (401, 403):
        return ServerError(f"{key_error(session.target)} {record.error_message}")
    said = f"{session.protocol.url(session.target)} failed a first request. {(record.error_message or '').rstrip('.')}."
    if record.error == "validation" and models and session.model not in models:
        return ServerError(f"Unknown model {session.model!r}: the server has {_names(session, models)}. {said}")
    if record.status in (404, 405):
        return ServerError(f"{said} Check the URL, --protocol and --model.")
    if record.error == "validation" and session.model is None and session.protocol.lists_models:
        return ServerError(f"{said} The server lists no models; name one with --model.")
    if "chat template" in said:
        return ServerError(f"{said} For a model that cannot chat, use --protocol completions.")
    return ServerError(said)


def _model_warnings(session: Session, models: list[str], settings: BenchSettings) -> list[Notice]:
    name = session.target.clean(session.model)
    distinct = {model.removesuffix(DOCUMENTS_SUFFIX) for model in models}
    if models and (session.model or "").removesuffix(DOCUMENTS_SUFFIX) not in distinct:
        message = f"Unknown model {name!r}: the server answered all the same, but lists only {_names(session, models)}."
    elif len(distinct) > 1 and not settings.model:
        message = f"The server has {_names(session, models)}. This run used the first; choose another with --model."
    else:
        return []
    return [Notice(code="model", message=message)]


def _names(session: Session, models: list[str]) -> str:
    return session.target.clean(", ".join(models))


async def _measure(session: Session, *, for_turns: bool) -> Ruler:
    async def count(content: Content) -> int | None:
        return (await _send(session, Prompt(content, 1))).input_tokens

    if for_turns:  # An answer comes back as text, which only a prompt of text can quote.
        return await measure_turn(count, by_words) if (by_words := await measure_words(count)) else Ruler()
    by_ids = await measure_ids(count) if session.protocol.takes_token_ids else None
    return by_ids or await measure_words(count) or Ruler()


async def _send(session: Session, prompt: Prompt) -> Record:
    for _ in range(ATTEMPTS):
        record = await session.send(prompt)
        if record.error not in ("overload", "internal"):
            break
    return record
