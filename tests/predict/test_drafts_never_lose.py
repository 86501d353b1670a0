"""The engine's own speculator drafts for the simulated scheduler, at step costs that were measured on real shapes."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path
from random import Random

import pytest

from support.simulation import cache_of
from tokenmill.config.settings import ModelSettings
from tokenmill.engine.speculation import ExpertLoad, Speculator
from tokenmill.predict.clock import run_simulated
from tokenmill.predict.replica import SimulatedReplica, SimulatedRequest
from tokenmill.predict.step_cost import Curve, MixerCost, StepCost
from tokenmill.scheduler import Sequence

# `benchmarks/prediction.py costs` writes this file.
LINES = Path(__file__).with_name("measured_costs.jsonl").read_text().splitlines()
MEASURED = {row["model"]: row for row in map(json.loads, LINES)}


@dataclass(eq=False)
class Request(SimulatedRequest):
    author = None
    examples = ()

    def forced_tokens(self, room):
        return []


class UnsteadySpeculator(Speculator):
    """Its clock is off by up to a tenth, as a real step's time is."""

    def __init__(self, experts):
        super().__init__(None, experts)
        self._random = Random(0)

    def observe(self, sequences, drafted, accepted, seconds):
        super().observe(sequences, drafted, accepted, seconds * self._random.uniform(0.9, 1.1))


def new_request(random, predictable):
    """Its answer quotes the prompt, and goes on to the next token of the quotation with the given chance."""
    text, source = random.choices(range(50), k=300), 0
    for _ in range(300):
        source = source + 1 if random.random() < predictable else random.randrange(250)
        text.append(text[source])
    return Request(Sequence(text[:300]), text[300:])


def decoding_s(cost, speculator, users, predictable):
    """Gives the time that the users spend from their first token to their last, which leaves their own prompts out."""
    random = Random(1)
    requests = [new_request(random, predictable) for _ in range(users)]

    async def serve():
        replica = SimulatedReplica(ModelSettings(source=""), cache_of(1024)[0], cost, speculator)
        for request in requests:
            replica.submit(request)
        await asyncio.gather(*(request.ended.wait() for request in requests))

    run_simulated(serve())
    stamps = [request.sequence.progress.timeline.tokens for request in requests]
    return sum(each[-1] - each[0] for each in stamps)


def speed_up(model, users, predictable):
    fields, experts = MEASURED[model]["cost"], ExpertLoad(**MEASURED[model]["experts"])
    cost = StepCost(
        Curve(**fields["tokens"]), Curve(**fields["outputs"]), [MixerCost(**each) for each in fields["mixers"]]
    )
    return decoding_s(cost, None, users, predictable) / decoding_s(
        cost, UnsteadySpeculator(experts), users, predictable
    )


@pytest.mark.parametrize("model", MEASURED)
@pytest.mark.parametrize("users", [1, 4, 16])
@pytest.mark.parametrize("predictable", [0, 0.5, 0.8])
def test_no_load_loses_two_percent(model, users, predictable):
    assert speed_up(model, users, predictable) > 0.98


def test_quoting_is_more_than_twice_as_fast_for_one_user_of_a_dense_model():
    assert speed_up("smol360-q8_0", 1, 0.95) > 2
