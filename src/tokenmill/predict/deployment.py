"""What a prediction is about: a model with its settings, and the machines that serve it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tokenmill.config.devices import HOST, format_groups
from tokenmill.config.machine import available_memory, usable_cores
from tokenmill.config.settings import ModelSettings, Settings, parse_replicas
from tokenmill.errors import SettingsError
from tokenmill.llm.plan import PROCESS_BYTES
from tokenmill.ops.cache import PoolSizes
from tokenmill.runner import budget
from tokenmill.runner.blueprint import Blueprint, make_blueprint
from tokenmill.runner.drafts import draft_blueprint
from tokenmill.runner.remedies import require_fit


@dataclass(frozen=True)
class Deployment:
    """Every machine has this one's processor, and runs as many replicas as it has cores for."""

    blueprint: Blueprint
    draft: Blueprint | None  # This is the model that --draft names.
    cores: int  # This field and the next describe one machine.
    memory_bytes: int
    threads: int  # Each replica has so many.
    replicas: int
    routing: str
    acceptance_rate: float | None  # Without a rate, nothing is drafted.

    @property
    def settings(self) -> ModelSettings:
        return self.blueprint.settings

    @property
    def replicas_per_machine(self) -> int:
        return min(self.replicas, self.cores // self.threads)

    @property
    def machines(self) -> int:
        return math.ceil(self.replicas / self.replicas_per_machine)

    @cached_property
    def pools(self) -> PoolSizes:
        """Sizes a replica's pools as `serve` does, and raises what it would if the model does not fit."""
        blueprints = [self.blueprint, *filter(None, [self.draft])]
        available = {HOST: self.memory_bytes // self.replicas_per_machine - PROCESS_BYTES}
        require_fit(blueprints, available)
        return budget.size_pools(blueprints, available)[0]

    @property
    def max_length(self) -> int:
        """Gives the most tokens that a prompt and its answer can have together."""
        return min(self.blueprint.max_context, self.pools.tokens)

    def with_settings(self, **changes: Any) -> "Deployment":
        return replace(self, blueprint=self.blueprint.with_settings(**changes))


def make_deployment(settings: Settings, memory_bytes: int | None, acceptance_rate: float | None) -> Deployment:
    """Reads only the model's config and its files' headers. A range of replicas counts as its upper end."""
    (model,), cores = settings.models, usable_cores()
    if acceptance_rate is not None and not 0 <= acceptance_rate <= 1:
        raise SettingsError(f"--acceptance-rate must lie between 0 and 1, such as 0.6, not {acceptance_rate}.")
    if acceptance_rate is not None and model.draft == "none":
        raise SettingsError("--acceptance-rate describes drafts, so it does not go with --draft none.")
    if (settings.threads or 0) > cores:
        raise SettingsError(
            f"--threads {settings.threads} cannot be timed on this machine's {cores} cores. "
            "Run predict on a machine of the kind that will serve."
        )
    blueprint = make_blueprint(model, settings.devices, weights=False)
    if blueprint.spec.config.network != "decoder" or blueprint.task != "generate":
        raise SettingsError(f"{blueprint.name} has an encoder, and only decoder-only models can be predicted.")
    if blueprint.groups != ((HOST,),):
        raise SettingsError(
            f"Only a model in one CPU process can be predicted, not one on {format_groups(blueprint.groups)}. "
            "Give --devices cpu, or measure a real server with `tokenmill bench`."
        )
    return Deployment(
        blueprint=blueprint,
        draft=draft_blueprint(blueprint, weights=False),
        cores=cores,
        memory_bytes=memory_bytes or available_memory(),
        threads=settings.threads or cores,
        replicas=parse_replicas(settings.replicas or "1")[1],
        routing=settings.routing,
        acceptance_rate=acceptance_rate,
    )
