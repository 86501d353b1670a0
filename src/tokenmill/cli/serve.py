"""Defines `tokenmill serve` and `inferflow_service`."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill.cli.options import MODEL_FLAGS, MODEL_HELP, SERVER_FLAGS, Flags, sole_ini, sole_settings_file, with_flags
from tokenmill.cli.output import outlive_full_disk
from tokenmill.cli.startup import begin_startup, describe, end_startup
from tokenmill.config.settings import ModelSettings, ServerSettings, Settings
from tokenmill.errors import SettingsError
from tokenmill.runner.freeing import keep_one_heap
from tokenmill.server.listener import listen, tls_context, url_of

if TYPE_CHECKING:
    from tokenmill.config.inferflow.placement import Placement
    from tokenmill.llm.served import ServedModel
    from tokenmill.server.reload import Reread
    from tokenmill.types.observation import ModelInfo

_Announcer = Callable[[Iterable["ServedModel"], str], None]  # It takes the models of this process and the server's URL.
_Check = Annotated[bool, typer.Option("--check", help="Print the resolved settings and exit, without loading weights.")]


@with_flags(MODEL_FLAGS, SERVER_FLAGS)
def serve(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]MODEL",
            help=f"{MODEL_HELP}; NAME= sets the served name. Or one settings file: FILE.toml, or Inferflow's FILE.ini.",
            show_default=False,
        ),
    ],
    flags: Flags,
    check: _Check = False,
) -> None:
    """Serve models over the OpenAI API, with metrics and a dashboard.

    Example: tokenmill serve HuggingFaceTB/SmolLM2-135M-Instruct
    """
    if ini := sole_ini(models):
        _serve_ini(ini, flags, check=check)
    elif path := sole_settings_file(models):
        _serve_file(path, flags, check=check)
    elif check:
        _check(flags.settings(models))
    else:
        outlive_full_disk()
        settings = flags.settings(models)
        _run(settings, lambda _models, url: _warn_if_open(settings.server, url))


@with_flags(MODEL_FLAGS, SERVER_FLAGS)
def inferflow_service(
    flags: Flags,
    file: Annotated[str, typer.Argument(metavar="FILE.ini", help="The service file.")] = "inferflow_service.ini",
    environment_file: Annotated[
        str | None, typer.Argument(metavar="ENV.ini", help="A file that supplies the app_env sections instead.")
    ] = None,
    check: _Check = False,
) -> None:
    """Inferflow's own command, on Inferflow's own files. It listens on all interfaces unless --host says otherwise."""
    _serve_ini(file, flags, check=check, environment_path=environment_file, every_interface=True)


def _serve_file(path: Path, flags: Flags, *, check: bool) -> None:
    from tokenmill.config.settings_file import read_settings_file

    if check:
        _check(flags.over(read_settings_file(path, partial(_try_model, flags))))
        return

    def read() -> Settings:
        return flags.over(read_settings_file(path))

    outlive_full_disk()
    settings = read()
    _run(settings, lambda _models, url: _warn_if_open(settings.server, url), read)


def _try_model(flags: Flags, model: ModelSettings) -> None:
    """Raises what is wrong with a model whose files are at hand. A check never asks the network."""
    from tokenmill.checkpoint.source import hub_model
    from tokenmill.runner.blueprint import make_blueprint

    if not (on_hub := hub_model(model.source)) or on_hub.cached_path():
        (model,) = flags.over(Settings(models=(model,))).models
        make_blueprint(replace(model, devices=None), weights=False)


def _serve_ini(
    path: str, flags: Flags, *, check: bool, environment_path: str | None = None, every_interface: bool = False
) -> None:
    from tokenmill.cli.inferflow import announce_service, load_service

    if not check:
        outlive_full_disk()
    ini = load_service(path, flags, environment_path=environment_path, every_interface=every_interface)
    if check:
        _check(ini.settings, ini.placements)
    else:
        _run(ini.settings, partial(announce_service, ini))


def _check(settings: Settings, placements: "Mapping[str, Placement] | None" = None) -> None:
    from tokenmill.cli.inferflow import print_check

    _refuse_unusable(settings.server)
    print_check(settings, placements)


def _refuse_unusable(server: ServerSettings) -> None:
    """Refuses settings whose fault would otherwise show only after minutes of loading, or never."""
    for variable, key in (("TOKENMILL_API_KEY", server.api_key), ("TOKENMILL_ADMIN_KEY", server.admin_key)):
        if key is None and os.environ.get(variable) == "":
            raise SettingsError(f"{variable} is empty. Give it a key, or unset it to serve without one.")
    tls_context(server)
    if server.opensearch:
        from tokenmill.telemetry.exporters.opensearch.cluster import Cluster

        Cluster(server.opensearch)


def _try_store(settings: Settings) -> None:
    """Refuses a bad store before the models load, unless it is the machines of a Ray cluster that must reach it."""
    url, data_dir = settings.retrieval.store, settings.server.data_dir
    if (url or data_dir) and not settings.ray_address:
        from tokenmill.rag.store.opening import open_store

        with closing(open_store(url, data_dir)) as store, store.reading() as tables:
            tables.totals()


def _warn_if_open(server: ServerSettings, url: str) -> None:
    from tokenmill.server.access import is_loopback

    if not (server.api_key or server.keys or is_loopback(server.host)):
        logging.getLogger("tokenmill.server").warning("Anyone who can reach %s may use it; --api-key limits that.", url)


def _run(settings: Settings, also_announce: _Announcer, reread: "Reread | None" = None) -> None:
    if reread or any(model.may_be_unloaded for model in settings.models):
        keep_one_heap()
    # Without a file, SIGHUP renews only the certificate, and on a terminal it still means that the window has closed.
    if not (reread or sys.stderr.isatty()):
        reread = partial(replace, settings)
    if reread:  # A signal that comes while the models load is kept until the server can obey it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    with listen(settings.server.host, settings.server.port) as listener:
        begin_startup(settings)
        _refuse_unusable(settings.server)
        _try_store(settings)
        from tokenmill.telemetry.logs import configure_logging

        configure_logging(settings.server)
        url = url_of(listener, tls=bool(settings.server.tls_cert))

        def announce(lines: Iterable[str], loaded_here: Iterable["ServedModel"]) -> None:
            end_startup()
            also_announce(loaded_here, url)
            print(*lines, f"Ready at {url} (API {url}/v1, dashboard {url}/dashboard)", sep="\n", flush=True)

        if settings.replicas or settings.ray_address:
            from tokenmill.cluster import run_cluster

            run_cluster(settings, listener, lambda replicas: announce(_describe_replicas(replicas), ()), reread)
        else:
            _run_here(settings, listener, reread, announce)


def _run_here(
    settings: Settings,
    listener: socket.socket,
    reread: "Reread | None",
    announce: Callable[[Iterable[str], Iterable["ServedModel"]], None],
) -> None:
    from tokenmill.llm.host import ModelHost

    # Loading mostly runs without the GIL, so the web stack is imported meanwhile.
    importer = threading.Thread(target=import_module, args=["tokenmill.server.lifecycle"], daemon=True)
    importer.start()
    with closing(ModelHost(settings, wait_for_quiet=importer.join)) as host:
        from tokenmill.server.lifecycle import run_server

        def on_ready() -> None:
            lines = [
                describe(entry.model.info) if entry.model else f"{entry.name}: loads on demand"
                for entry in host.models.listed()
            ]
            announce(lines, list(host.models.values()))

        run_server(host, settings, listener, on_ready, reread)


def _describe_replicas(replicas: Mapping[str, Iterable["ModelInfo"]]) -> list[str]:
    return [f"Replica {replica}, {describe(info)}" for replica, infos in replicas.items() for info in infos]
