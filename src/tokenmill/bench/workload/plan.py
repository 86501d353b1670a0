"""Turns the workload's settings into the sources of a run's requests. It needs no server, only a server's measures."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from tokenmill.bench.results import Notice, Workload
from tokenmill.bench.settings import BenchSettings
from tokenmill.bench.workload.batches import WholeRequest
from tokenmill.bench.workload.files import FilePrompts, OwnPrompt, fingerprint, read_prompts
from tokenmill.bench.workload.images import PromptsWithImages
from tokenmill.bench.workload.lengths import Lengths
from tokenmill.bench.workload.prompt import PromptSource
from tokenmill.bench.workload.replay import Replay
from tokenmill.bench.workload.synthetic import Ruler, SyntheticPrompts
from tokenmill.bench.workload.trace import Trace
from tokenmill.bench.workload.users import Asker, Talker, User
from tokenmill.errors import SettingsError
from tokenmill.wording import counted

DEFAULT_INPUT_TOKENS = "128"
DEFAULT_QUESTION_WORDS = "16"


@dataclass(frozen=True)
class Inputs:
    """Holds the lengths and the user's files, read and checked. Any number of runs may share them."""

    input_lengths: Lengths
    output_lengths: Lengths
    own_prompts: list[OwnPrompt] | None
    trace: Trace | None
    protocol: str
    retrieves: bool
    warnings: list[Notice]

    def body_fields(self, settings: BenchSettings) -> dict[str, Any]:
        """Returns the fields of every request. The user's own prompts get the answers that they would really get."""
        # Random words find no relevant passage, and without one the model would not run.
        forced = {"ignore_eos": True, "min_similarity": -1} if self.retrieves else {"ignore_eos": True}
        return ({} if self.own_prompts else forced) | settings.extra_body


@dataclass(frozen=True)
class Traffic:
    """Gives the requests of one run."""

    prompts: PromptSource  # These serve the warm-up, and the arrivals of --rate.
    new_user: Callable[[], User]
    replay: Replay | None
    workload: Workload
    warnings: list[Notice]


def read_inputs(settings: BenchSettings, *, retrieves: bool = False) -> Inputs:
    """If the server `retrieves` passages for each prompt, a synthetic prompt is a short question."""
    default_input = DEFAULT_QUESTION_WORDS if retrieves else DEFAULT_INPUT_TOKENS
    input_lengths = Lengths.parse(settings.input_tokens or default_input, "--input-tokens")
    output_lengths = Lengths.parse(settings.output_tokens, "--output-tokens")
    if settings.prefix_tokens >= input_lengths.first:
        raise SettingsError(f"--prefix-tokens is a part of --input-tokens, so it must be below {input_lengths.first}.")
    own = trace = None
    doubts: list[str] = []
    if settings.prompts:
        own = read_prompts(
            settings.prompts,
            settings.prompt_field,
            whole_chats=settings.turns is not None,
            encoding=settings.encoding,
            warn=doubts.append,
        )
    if settings.trace:
        if retrieves:
            raise SettingsError("A trace sets each prompt's length, so it cannot test answers from documents.")
        trace = Trace(
            settings.trace,
            unit=settings.trace_unit,
            block_tokens=settings.trace_block_tokens,
            needs_times=settings.replays,
        )
    # A batch file says which route it was written for, and that stands unless the user names another protocol.
    requests = [each for each in own or () if isinstance(each, WholeRequest)]
    protocol = settings.protocol or next((request.protocol for request in requests), None) or "chat"
    warnings = [*(Notice(code="encoding", message=doubt) for doubt in doubts), *_batch_warnings(requests, protocol)]
    return Inputs(input_lengths, output_lengths, own, trace, protocol, retrieves, warnings)


def make_traffic(inputs: Inputs, settings: BenchSettings, seed: int, ruler: Ruler, max_context: int | None) -> Traffic:
    own = inputs.own_prompts
    replay = Replay(inputs.trace, settings, ruler, max_context, seed) if inputs.trace else None
    source: FilePrompts | SyntheticPrompts | PromptsWithImages
    if settings.prompts and own:
        source, name = FilePrompts(own, inputs.output_lengths, seed, inputs.protocol), settings.prompts.name
    else:
        source = SyntheticPrompts(ruler, inputs.input_lengths, inputs.output_lengths, settings.prefix_tokens, seed)
        name = f"synthetic {'token ids' if ruler.uses_ids else 'questions' if inputs.retrieves else 'text'}"
    if settings.images:
        source = PromptsWithImages(source, settings.images, settings.image_size, seed)
    # A replay warms up on synthetic prompts, since a trace's first request can take minutes.
    prompts = replay if replay and not settings.replays else source
    pauses = Random(f"{seed} pauses")

    def new_user() -> User:
        if settings.turns:
            return Talker(source, settings.turns, settings.think_time_s, max_context, Random(pauses.random()))
        return Asker(prompts, settings.think_time_s)

    has_limits = any(isinstance(each, WholeRequest) and each.output_tokens for each in own or ())
    output_tokens = f"each line's limit, or {inputs.output_lengths}" if has_limits else str(inputs.output_lengths)
    workload = Workload(
        protocol=inputs.protocol,
        prompts=name,
        prompts_sha256=fingerprint(own) if own else None,
        input_tokens=None if own or replay else str(inputs.input_lengths),
        output_tokens="as traced" if replay else output_tokens,
        prefix_tokens=settings.prefix_tokens,
        images=settings.images,
        image_size="{}x{}".format(*settings.image_size) if settings.images else None,
        body=inputs.body_fields(settings),
        requests=settings.requests,
        duration_s=settings.duration_s,
        think_time_s=settings.think_time_s,
        turns=settings.turns,
        trace=replay.facts if replay else None,
        arrivals="traced" if settings.replays else settings.arrivals if settings.rates else None,
        max_in_flight=settings.max_in_flight,
        timeout_s=settings.timeout_s,
        warm_up=settings.warm_up,
    )
    return Traffic(prompts, new_user, replay, workload, replay.warnings if replay else inputs.warnings)


def _batch_warnings(requests: list[WholeRequest], protocol: str) -> list[Notice]:
    messages = []
    if others := [request.protocol for request in requests if request.protocol != protocol]:
        messages.append(
            f"The file has {counted(len(others), 'request')} written for --protocol {others[0]}. "
            f"With {protocol}, only their prompts and length limits are sent, without tools or other fields."
        )
    if several := sum(request.wants_choices for request in requests):
        messages.append(f"The file has {counted(several, 'request')} for several choices. Each gets one.")
    return [Notice(code="batch", message=message) for message in messages]
