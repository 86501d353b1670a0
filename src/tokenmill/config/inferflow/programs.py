"""Loads the ini files of each of Inferflow's programs.

Each loader raises one SettingsError that lists every error in the files. `devices` is the value of --devices, if that
was given. It decides whether the `device_` or the `host_` data types apply.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.config.inferflow.dialect import IniFile, read_ini
from tokenmill.config.inferflow.engine import EngineIni, read_engine
from tokenmill.config.inferflow.environment import Environment, read_environment
from tokenmill.config.inferflow.keys import warn_of_unknown_keys
from tokenmill.config.inferflow.model import MAX_TEMPERATURE
from tokenmill.config.inferflow.problems import Problems
from tokenmill.config.inferflow.queries import read_queries
from tokenmill.config.inferflow.values import Document
from tokenmill.config.settings import Settings
from tokenmill.types.query import Query

_MAX_TOKENS, _LONG_TEST_TOKENS, _STUDY_TOKENS = 300, 50_000, 3


@dataclass(frozen=True, kw_only=True)
class InferenceIni:
    settings: Settings  # These hold only the first model.
    warnings: list[str]
    queries: list[Query]
    seed: int | None
    temperature: float
    max_tokens: int


@dataclass(frozen=True, kw_only=True)
class PerplexityIni:
    settings: Settings  # These hold only the first model.
    warnings: list[str]
    test_data_file: Path
    max_length: int
    stride: int


def load_service_ini(
    path: str | Path, environment_path: str | Path | None = None, *, devices: str | None = None
) -> EngineIni:
    """Loads `inferflow_service.ini`. The second file, if given, supplies `[app_env.*]` and `${config_dir}`."""
    document, environment = _open(path, "inferflow_service", environment_path)
    engine = read_engine(document, environment, devices)
    main = document.values("main")
    # A file with a query list also serves llm_inference, which does use this key.
    if "temperature" in main and "query_list" not in main:
        main.warn("temperature", "has no effect on a server. Put it in [model.NAME], for requests that give none.")
    server = replace(
        engine.settings.server,
        port=main.integer("http_port", 8080, 0, 65535),
        worker_threads=main.integer("worker_count", engine.settings.server.worker_threads, 1, 1024),
    )
    return replace(engine, settings=replace(engine.settings, server=server), warnings=document.problems.conclude())


def load_inference_ini(path: str | Path, *, devices: str | None = None) -> InferenceIni:
    """Loads `llm_inference.ini` and the engine file that it names."""
    document, environment = _open(path, "llm_inference")
    settings = _read_tool_engine(document, environment, devices)
    main = document.values("main")
    queries = read_queries(document)
    seed = main.integer("query_random_seed", 0, -(2**53), 2**53)
    models_own = settings.models[0].sampling if settings.models else {}
    temperature = main.number("temperature", models_own.get("temperature", 1.0), 0, MAX_TEMPERATURE)
    max_tokens = _LONG_TEST_TOKENS if main.boolean("long_context_test") else _MAX_TOKENS
    warnings = document.problems.conclude()
    return InferenceIni(
        settings=settings,
        warnings=warnings,
        queries=queries,
        seed=seed or None,
        temperature=temperature,
        max_tokens=_STUDY_TOKENS if settings.models[0].study_mode else max_tokens,
    )


def load_perplexity_ini(path: str | Path, *, devices: str | None = None) -> PerplexityIni:
    """Loads `perplexity.ini` and the engine file that it names."""
    document, environment = _open(path, "perplexity")
    settings = _read_tool_engine(document, environment, devices)
    main = document.values("main")
    main.required("test_data_file", "the text to score")
    return PerplexityIni(
        settings=settings,
        test_data_file=main.path("test_data_file", environment.bases) or Path(),
        max_length=main.integer("max_length", 512, 2, 2**24),
        stride=main.integer("stride", 512, 1, 2**24),
        warnings=document.problems.conclude(),
    )


def _open(path: str | Path, app_name: str, environment_path: str | Path | None = None) -> tuple[Document, Environment]:
    problems = Problems()
    ini = _read(path, problems)
    environment = read_environment(_read(environment_path, problems) if environment_path else ini, app_name, problems)
    return Document(ini, environment.macros, problems), environment


def _read(path: str | Path, problems: Problems) -> IniFile:
    ini = read_ini(Path(os.path.normpath(Path(path).absolute())), problems)
    warn_of_unknown_keys(ini, problems)
    return ini


def _read_tool_engine(document: Document, environment: Environment, devices: str | None) -> Settings:
    main, key = document.values("main"), "inference_engine_config"
    if "transformer_engine" not in document.ini.sections:
        main.required(key, "the ini file that has a [transformer_engine] section")
    path = main.path(key, environment.bases) or document.ini.path
    if not os.path.isfile(path):  # noqa: PTH113
        main.error(key, f"{path} is not a file.")
        return Settings(models=())
    engine_document = Document(_read(path, document.problems), environment.macros, document.problems)
    settings = read_engine(engine_document, environment, devices).settings
    return replace(settings, models=settings.models[:1])
