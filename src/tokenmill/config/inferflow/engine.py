"""Reads the `[transformer_engine]` section and the models that it lists."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from tokenmill.config.inferflow.environment import Environment
from tokenmill.config.inferflow.model import read_model
from tokenmill.config.inferflow.placement import Placement, place, read_placement, why_no_gpu
from tokenmill.config.inferflow.problems import suggestion
from tokenmill.config.inferflow.templates import read_named_templates
from tokenmill.config.inferflow.values import Document, Values
from tokenmill.config.machine import usable_cores
from tokenmill.config.settings import Settings
from tokenmill.errors import quoted

MAX_MODELS = 256


@dataclass(frozen=True, kw_only=True)
class EngineIni:
    settings: Settings
    placements: dict[str, Placement]  # The keys are the models' names.
    status_file: Path | None
    warnings: list[str] = field(default_factory=list)


def read_engine(document: Document, environment: Environment, devices: str | None) -> EngineIni:
    """Reads the engine's settings. `devices` is the value of --devices, if that was given."""
    engine = document.values("transformer_engine")
    sections = {name: document.values(f"model.{name}") for name in _model_names(document, engine)}
    templates = read_named_templates(document)
    max_concurrent = engine.integer("max_concurrent_queries", 10, 1, 4096)
    allow_logits = engine.boolean("return_output_tensors")
    study_mode = engine.boolean("is_study_mode")
    dumps = _tensor_dumps(engine, environment, list(sections))
    placements = {name: read_placement(engine, section) for name, section in sections.items()}
    models = tuple(
        replace(
            place(read_model(section, name, environment.bases, templates), placements[name], devices),
            max_concurrent=max_concurrent,
            allow_logits=allow_logits,
            study_mode=study_mode,
            tensor_dump=dumps.get(name),
        )
        for name, section in sections.items()
    )
    if not devices and (reason := why_no_gpu()):
        _warn_of_unused_gpus(engine, sections, placements, reason)
    settings = Settings(
        models=models,
        threads=_threads(engine),
        server=replace(environment.logging, data_dir=environment.data_root),
    )
    return EngineIni(settings=settings, placements=placements, status_file=environment.status_file)


def _model_names(document: Document, engine: Values) -> list[str]:
    defined = [
        section.name[len("model.") :] for key, section in document.ini.sections.items() if key.startswith("model.")
    ]
    text = engine.required("models", "the NAME of one or more [model.NAME] sections")
    listed = {name.strip().lower(): name.strip() for name in re.split("[,;]", text) if name.strip()}
    if text and not 0 < len(listed) <= MAX_MODELS:
        engine.error("models", f"must name 1 to {MAX_MODELS} models.")
        return []
    for key, name in listed.items():
        if f"model.{key}" not in document.ini.sections:
            hint = suggestion(name, defined[:MAX_MODELS]) or f" The file defines: {', '.join(defined[:40]) or 'none'}."
            engine.error("models", f"there is no section {quoted(f'[model.{name}]')}.{hint}")
    return [name for key, name in listed.items() if f"model.{key}" in document.ini.sections]


def _threads(engine: Values) -> int | None:
    """Returns `cpu_threads`, lowered to the number of usable cores.

    Inferflow's own files all say 8, and more threads than cores are many times slower.
    """
    asked, cores = engine.integer("cpu_threads", 8, 0, 1024), usable_cores()
    if asked > cores and "cpu_threads" in engine:
        engine.warn("cpu_threads", f"is lowered to {cores}, the cores that this process may use. --threads overrides.")
    return min(asked, cores) or None


def _tensor_dumps(engine: Values, environment: Environment, names: list[str]) -> dict[str, Path]:
    if not engine.boolean("show_tensors"):
        return {}
    if not engine.boolean("is_study_mode"):
        engine.warn("show_tensors", "has an effect only with is_study_mode = true.")
        return {}
    in_data_root = environment.app_name != "inferflow_service"
    folder = environment.data_root if in_data_root and environment.data_root else Path.cwd()
    return {name: folder / f"tensor_dump{f'.{index + 1}' if index else ''}.txt" for index, name in enumerate(names)}


def _warn_of_unused_gpus(
    engine: Values, sections: dict[str, Values], placements: dict[str, Placement], reason: str
) -> None:
    """Warns once for the whole file if it asks for a GPU that cannot be used.

    Inferflow's default device is GPU 0, so a `device_` data type alone also asks for one.
    """
    for name, model in sections.items():
        asking = [(model, "devices"), (engine, "devices")]
        asking += [(model, "device_weight_data_type"), (model, "device_kv_cache_data_type")]
        for values, key in asking:
            if placements[name].device_groups and values.text(key):
                values.warn(
                    key,
                    "no GPU can be used, so every model runs on the CPU with its host_weight_data_type and "
                    f"host_kv_cache_data_type (F16 unless set). The device_ types do not apply. {reason}",
                )
                return
