"""Puts blueprints on a backend."""

import logging

from tokenmill.backends.cpu import CpuBackend
from tokenmill.config.machine import usable_cores
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError
from tokenmill.ops.backend import Backend, KvPool, Stage
from tokenmill.runner.blueprint import Blueprint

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
