"""Says what a prediction has measured and what it assumes."""

from collections.abc import Iterator

from tokenmill.bench.results import Notice, Prediction
from tokenmill.bench.settings import BenchSettings
from tokenmill.config.machine import processor_name
from tokenmill.engine.speculation import ExpertLoad
from tokenmill.predict.calibration import Calibration
from tokenmill.predict.deployment import Deployment
from tokenmill.predict.replica import REQUEST_OVERHEAD_S, STEP_OVERHEAD_S, TOKEN_OVERHEAD_S
from tokenmill.wording import counted

_MOST_UNSTEADINESS = 0.3  # On an idle virtual machine, rounds of timing differ by about a tenth.
_MOST_CONTENTION = 0.1  # This alone would use up the error that a prediction is allowed.


def describe(deployment: Deployment, calibration: Calibration, load: BenchSettings) -> Prediction:
    assumed = [*_of_the_model(deployment, calibration), *_of_the_fleet(deployment), *_of_the_answers(deployment, load)]
    return Prediction(measured=[*_measured(deployment, calibration)], assumed=assumed)


def warnings_of(calibration: Calibration) -> tuple[Notice, ...]:
    if calibration.contention > _MOST_CONTENTION:
        fault = f"Other programs held the cores for {calibration.contention:.0%} of the timing, so the figures are slow"
    elif calibration.unsteadiness > _MOST_UNSTEADINESS:
        fault = (
            f"The machine's speed varied by {calibration.unsteadiness:.0%} while it was timed, so every figure may be "
            "off by as much"
        )
    else:
        return ()
    return (Notice(code="unsteady_machine", message=f"{fault}. Stop the machine's other work, and predict again."),)


def _measured(deployment: Deployment, calibration: Calibration) -> Iterator[str]:
    blueprint, together = deployment.blueprint, deployment.replicas_per_machine
    beside = f", in {together} processes at once" if together > 1 else ""
    yield (
        f"The cost of a step, from {calibration.steps_timed:,} steps of {calibration.layers_timed} of the model's "
        f"{counted(blueprint.graph.num_layers, 'layer')} with random {blueprint.precision.label} weights, on "
        f"{processor_name()} ({calibration.instruction_set}) with {counted(deployment.threads, 'thread')}{beside}."
    )
    yield f"The drift: the slowest round of timing took {calibration.unsteadiness:.0%} longer than the fastest."
    if deployment.draft and deployment.acceptance_rate is not None:
        yield f"The cost of a step of the draft model, {deployment.settings.draft}, in the same way."


def _of_the_model(deployment: Deployment, calibration: Calibration) -> Iterator[str]:
    blueprint = deployment.blueprint
    yield "The machine keeps the speed at which it was timed, and the other layers cost what the timed ones do."
    if blueprint.max_context > calibration.longest_context:
        yield f"Past {calibration.longest_context:,} tokens of context, each key costs attention as much as before."
    if ExpertLoad.of(blueprint.graph).share:
        yield "Tokens spread evenly over the experts. A real text that favours a few of them runs faster."
    yield (
        f"Python and HTTP take {REQUEST_OVERHEAD_S * 1e3:g} ms a request, {STEP_OVERHEAD_S * 1e3:g} ms a step and "
        f"{TOKEN_OVERHEAD_S * 1e3:g} ms a token. The network, penalties and output constraints take no time."
    )
    if deployment.settings.cache_dir:
        yield "No prompt comes back from --cache-dir."


def _of_the_fleet(deployment: Deployment) -> Iterator[str]:
    yield (
        f"A machine has {deployment.memory_bytes / 2**30:,.1f} GiB free, and a replica's KV cache holds "
        f"{deployment.pools.tokens:,} tokens."
    )
    if deployment.replicas > 1:
        yield (
            f"All {deployment.replicas} replicas run from the start, on {counted(deployment.machines, 'machine')} with "
            f"this one's processor. The gateway routes by its {deployment.routing} rule, and takes no time."
        )


def _of_the_answers(deployment: Deployment, load: BenchSettings) -> Iterator[str]:
    settings = deployment.settings
    if load.prompts:
        yield "Every answer runs to its limit of tokens, since only the real model knows where it would end."
    if load.turns and not load.prompts:
        yield "Each turn begins with the very tokens of the last one and its answer. Some chat templates rewrite those."
    if deployment.acceptance_rate is not None:
        yield f"A guess is right with the stated chance of {deployment.acceptance_rate:g}, if those before it are."
        if settings.draft == "mtp":
            yield "The MTP layer costs as much as one of the model's layers and its head."
    elif settings.draft != "none":
        yield f"--draft {settings.draft} gains and costs nothing. Give --acceptance-rate to predict drafts."
