"""Turns the workload's settings into the sources of a run's requests. It needs no server, only a server's measures."""

from dataclasses import dataclass, field
from typing import Any

from tokenmill.bench.results import Notice, Workload
from tokenmill.bench.settings import BenchSettings
from tokenmill.bench.workload.files import FilePrompts, fingerprint, read_prompts
from tokenmill.bench.workload.lengths import Lengths
from tokenmill.bench.workload.prompt import Messages, PromptSource
from tokenmill.bench.workload.synthetic import Ruler, SyntheticPrompts
from tokenmill.errors import SettingsError

DEFAULT_INPUT_TOKENS = "128"
DEFAULT_QUESTION_WORDS = "16"


@dataclass(frozen=True)
class Inputs:
    """Holds the lengths and the user's files, read and checked. Any number of runs may share them."""

    input_lengths: Lengths
    output_lengths: Lengths
    own_prompts: list[str | Messages] | None
    retrieves: bool

    def body_fields(self, settings: BenchSettings) -> dict[str, Any]:
        """Returns the fields of every request. The user's own prompts get the answers that they would really get."""
        return ({} if self.own_prompts else {"ignore_eos": True}) | settings.extra_body


@dataclass(frozen=True)
class Traffic:
    """Gives the requests of one run."""

    prompts: PromptSource
    workload: Workload
    warnings: list[Notice] = field(default_factory=list)


def read_inputs(settings: BenchSettings, *, retrieves: bool = False) -> Inputs:
    """If the server `retrieves` passages for each prompt, a synthetic prompt is a short question."""
    default_input = DEFAULT_QUESTION_WORDS if retrieves else DEFAULT_INPUT_TOKENS
    input_lengths = Lengths.parse(settings.input_tokens or default_input, "--input-tokens")
    output_lengths = Lengths.parse(settings.output_tokens, "--output-tokens")
    if settings.prefix_tokens >= input_lengths.first:
        raise SettingsError(f"--prefix-tokens is a part of --input-tokens, so it must be below {input_lengths.first}.")
    own = read_prompts(settings.prompts, settings.prompt_field) if settings.prompts else None
    return Inputs(input_lengths, output_lengths, own, retrieves)


def make_traffic(inputs: Inputs, settings: BenchSettings, seed: int, ruler: Ruler, max_context: int | None) -> Traffic:
    own = inputs.own_prompts
    prompts: PromptSource
    if settings.prompts and own:
        prompts, source = FilePrompts(own, inputs.output_lengths, seed), settings.prompts.name
    else:
        prompts = SyntheticPrompts(ruler, inputs.input_lengths, inputs.output_lengths, settings.prefix_tokens, seed)
        source = f"synthetic {'token ids' if ruler.uses_ids else 'questions' if inputs.retrieves else 'text'}"
    workload = Workload(
        protocol=settings.protocol,
        prompts=source,
        prompts_sha256=fingerprint(own) if own else None,
        input_tokens=None if own else str(inputs.input_lengths),
        output_tokens=str(inputs.output_lengths),
        prefix_tokens=settings.prefix_tokens,
        body=inputs.body_fields(settings),
        requests=settings.requests,
        duration_s=settings.duration_s,
        think_time_s=settings.think_time_s,
        arrivals=settings.arrivals if settings.rates else None,
        max_in_flight=settings.max_in_flight,
        timeout_s=settings.timeout_s,
        warm_up=settings.warm_up,
    )
    return Traffic(prompts, workload)
