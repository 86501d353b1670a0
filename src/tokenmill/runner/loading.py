"""Puts blueprints on a backend."""

import logging

from tokenmill.backends.cpu import CpuBackend
from tokenmill.config.machine import usable_cores
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError
from tokenmill.ops.backend import Backend, KvPool, Stage
from tokenmill.runner.blueprint import Blueprint
from tokenmill.runner.steps import GREEDY, run_encoder, run_step
from tokenmill.scheduler import Scheduler, Sequence
from tokenmill.types.request import EncoderInput

_log = logging.getLogger("tokenmill.engine")


def open_backend(settings: Settings) -> Backend:
    if settings.devices == "reference":
        from tokenmill.backends.reference import ReferenceBackend

        return ReferenceBackend()
    cores = usable_cores()
    if settings.threads and settings.threads > cores:
        _log.warning(
            "%d threads were asked for, but only %d cores are usable; expect it to be slower.", settings.threads, cores
        )
    return CpuBackend(settings.threads or cores)


def load_stage(blueprint: Blueprint, backend: Backend, pool: KvPool) -> Stage:
    _report_departures(blueprint)
    try:
        return backend.load(blueprint.graph, blueprint.precision.encodings, pool)
    except (MemoryError, OSError) as error:
        raise ModelError(
            f"Could not load {blueprint.name}: {str(error) or 'out of memory'}. "
            "If memory is short, choose a narrower --weights or lower --kv-cache-tokens."
        ) from error


def warm_up(blueprint: Blueprint, stage: Stage) -> None:
    """One token through every op, so that the first request does not pay for touching the weights."""
    if blueprint.is_encoder_only:
        run_encoder(stage, [EncoderInput([0], [0])])
        return
    scheduler = Scheduler(blocks=2, swap_blocks=0, max_running=1)
    scheduler.add(Sequence([0], [0] if blueprint.is_encoder_decoder else []))
    run_step(stage, scheduler.schedule(prefill_budget=2), [GREEDY])


def _report_departures(blueprint: Blueprint) -> None:
    """Wherever the model will not be quite what the settings say."""
    settings, precision, name = blueprint.settings, blueprint.precision, blueprint.name
    if precision.below_threshold:
        message = "%s: %d tensors have fewer than %d elements (tensor_quant_threshold) and stay unquantised."
        _log.info(message, name, precision.below_threshold, settings.quant_threshold)
    elif settings.weights not in ("auto", precision.label):
        message = "%s is already quantised and keeps its %s weights; %s applies to checkpoints of floats."
        _log.warning(message, name, precision.label, settings.weights)
    if (settings.max_context or 0) > blueprint.max_context:
        message = "%s was trained on %d tokens, so its context is that and not %d."
        _log.warning(message, name, blueprint.max_context, settings.max_context)
