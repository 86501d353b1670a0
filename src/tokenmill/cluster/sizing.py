"""Works out what each replica asks of the cluster, and which settings it gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.config.devices import parse_devices
from tokenmill.config.settings import DRAFT_METHODS, ModelSettings, Settings, parse_replicas


@dataclass(frozen=True)
class Sizing:
    """Says how many replicas there may be, and how many cores and GPUs each one takes."""

    min_replicas: int
    max_replicas: int
    cores: int
    gpus: int


def sizing_of(settings: Settings, cores_by_node: Sequence[int], *, has_gpus: bool) -> Sizing:
    """Sizes the replicas. Without `--threads`, the nodes' cores are divided among the most that there can be."""
    fewest, most = parse_replicas(settings.replicas or "1")
    nodes = [cores for cores in cores_by_node if cores] or [1]
    cores = settings.threads or max(1, min(nodes) // math.ceil(most / len(nodes)))
    devices = [device for group in parse_devices(settings.devices) for device in group]
    if devices:
        # A replica numbers its own GPUs from 0, so it needs as many as reach the highest number named.
        gpus = max(((device.index or 0) + 1 for device in devices if device.is_gpu), default=0)
    else:
        gpus = 1 if has_gpus else 0
    return Sizing(fewest, most, cores, gpus)


def shares_documents(settings: Settings) -> bool:
    """Returns whether all replicas see one document store. A SQLite file serves only those of one machine."""
    return bool(settings.retrieval.store or (settings.server.data_dir and not settings.ray_address))


def replica_settings(settings: Settings) -> Settings:
    """Drops the settings that only the gateway uses, and makes paths absolute.

    A replica runs in another working directory, where a relative path would mean something else.
    """
    data_dir = None if settings.ray_address else settings.server.data_dir
    server = replace(settings.server, data_dir=data_dir, log_file=None, opensearch=None, tls_cert=None, tls_key=None)
    reranker = settings.retrieval.reranker
    retrieval = replace(
        settings.retrieval, embedder=_located(settings.retrieval.embedder), reranker=reranker and _located(reranker)
    )
    return replace(settings, models=tuple(map(_with_full_paths, settings.models)), server=server, retrieval=retrieval)


def _with_full_paths(model: ModelSettings) -> ModelSettings:
    return replace(
        model,
        source=_located(model.source),
        draft=model.draft if model.draft in DRAFT_METHODS else _located(model.draft),
        model_dir=model.model_dir and model.model_dir.absolute(),
        spec=model.spec and model.spec.absolute(),
    )


def _located(source: str) -> str:
    return str(Path(source).absolute()) if Path(source).exists() else source
