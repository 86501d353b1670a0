"""Does all that comes before the first level.

It picks the model, finds out which fields the server accepts, and measures how the server counts prompts.
"""

from dataclasses import dataclass, replace

from tokenmill.bench.client.discovery import (
    DOCUMENTS_SUFFIX,
    describe_server,
    key_error,
    list_models,
    measure_round_trip,
)
from tokenmill.bench.client.session import Session
from tokenmill.bench.client.target import ServerError
from tokenmill.bench.results import Notice, ServerFacts, Trace, Workload
from tokenmill.bench.settings import BenchSettings
from tokenmill.bench.workload.files import FilePrompts, fingerprint, read_prompts
from tokenmill.bench.workload.lengths import Lengths
from tokenmill.bench.workload.prompt import Content, Prompt, PromptSource
from tokenmill.bench.workload.synthetic import Ruler, SyntheticPrompts, measure_ids, measure_words
from tokenmill.errors import SettingsError

# Tokenizers split digits, accents and code differently, so this prompt's length tells them apart. Never change it.
PROBE = "Say more: naïve café 1234567 def f(x): return x**2 你好 unbelievably"
PROBE_OUTPUT_TOKENS = 4
ATTEMPTS = 4  # A server that fails now and then is still worth measuring.
DEFAULT_INPUT_TOKENS = "128"
DEFAULT_QUESTION_WORDS = "16"


@dataclass(frozen=True)
class Prepared:
    prompts: PromptSource
    server: ServerFacts
    workload: Workload
    warnings: list[Notice]


async def prepare(session: Session, settings: BenchSettings, seed: int) -> Prepared:
    retrieves = session.protocol.retrieves or (settings.model or "").endswith(DOCUMENTS_SUFFIX)
    default_input = DEFAULT_QUESTION_WORDS if retrieves else DEFAULT_INPUT_TOKENS
    inputs = Lengths.parse(settings.input_tokens or default_input, "--input-tokens")
    outputs = Lengths.parse(settings.output_tokens, "--output-tokens")
    if settings.prefix_tokens >= inputs.first:
        raise SettingsError(f"--prefix-tokens is a part of --input-tokens, so it must be below {inputs.first}.")
    own = read_prompts(settings.prompts, settings.prompt_field) if settings.prompts else None

    round_trip_s = await measure_round_trip(session)
    models = {entry["id"]: entry for entry in await list_models(session)} if session.protocol.lists_models else {}
    session.model = settings.model or next(iter(models), None)
    # The user's own prompts get the answers that they would really get.
    session.fields = ({} if own else {"ignore_eos": True}) | settings.extra_body
    probe = await _first_answer(session, settings, list(models))
    server = await describe_server(session, models.get(session.model, {}))

    prompts: PromptSource
    if settings.prompts and own:
        prompts, source = FilePrompts(own, outputs, seed), session.target.clean(settings.prompts.name)
    else:
        ruler = Ruler() if retrieves else await _measure(session)
        prompts = SyntheticPrompts(ruler, inputs, outputs, settings.prefix_tokens, seed)
        source = "synthetic token ids" if ruler.uses_ids else "synthetic questions" if retrieves else "synthetic text"
    workload = Workload(
        protocol=settings.protocol,
        prompts=source,
        prompts_sha256=fingerprint(own) if own else None,
        input_tokens=None if own else str(inputs),
        output_tokens=str(outputs),
        prefix_tokens=settings.prefix_tokens,
        body=session.target.redact(session.fields),
        requests=settings.requests,
        duration_s=settings.duration_s,
        think_time_s=settings.think_time_s,
        arrivals=settings.arrivals if settings.rates else None,
        max_in_flight=settings.max_in_flight,
        timeout_s=settings.timeout_s,
        warm_up=settings.warm_up,
    )
    server = replace(server, probe_tokens=None if retrieves else probe.input_tokens, round_trip_s=round_trip_s)
    return Prepared(prompts, server, workload, _model_warnings(session, list(models), settings))


async def _first_answer(session: Session, settings: BenchSettings, models: list[str]) -> Trace:
    while (trace := await _send(session, Prompt(PROBE, PROBE_OUTPUT_TOKENS))).error:
        if not _give_way(session, settings, trace):
            raise _explain(session, trace, models)
    return trace


def _give_way(session: Session, settings: BenchSettings, refusal: Trace) -> bool:
    """Drops or renames a field of ours that a strict server's refusal names, and returns whether there was one."""
    message = (refusal.error_message or "") if refusal.error == "validation" else ""
    for name in ("ignore_eos", "stream_options"):
        if name in message and name not in settings.extra_body and session.fields.get(name, True) is not None:
            session.fields[name] = None
            return True
    if "max_completion_tokens" in message and session.limit_field == "max_tokens":
        session.limit_field = "max_completion_tokens"
        return True
    return False


def _explain(session: Session, trace: Trace, models: list[str]) -> ServerError:
    if trace.status in (401, 403):
        return ServerError(f"{key_error(session.target)} {trace.error_message}")
    said = f"{session.protocol.url(session.target)} failed a first request. {(trace.error_message or '').rstrip('.')}."
    if trace.error == "validation" and models and session.model not in models:
        return ServerError(f"Unknown model {session.model!r}: the server has {_names(session, models)}. {said}")
    if trace.status in (404, 405):
        return ServerError(f"{said} Check the URL, --protocol and --model.")
    if trace.error == "validation" and session.model is None and session.protocol.lists_models:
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


async def _measure(session: Session) -> Ruler:
    async def count(content: Content) -> int | None:
        return (await _send(session, Prompt(content, 1))).input_tokens

    by_ids = await measure_ids(count) if session.protocol.takes_token_ids else None
    return by_ids or await measure_words(count) or Ruler()


async def _send(session: Session, prompt: Prompt) -> Trace:
    for _ in range(ATTEMPTS):
        trace = await session.send(prompt)
        if trace.error not in ("overload", "internal"):
            break
    return trace
