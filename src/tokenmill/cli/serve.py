"""`tokenmill serve` and `inferflow_service`."""

import threading
from contextlib import closing
from importlib import import_module
from typing import Annotated

import typer

from tokenmill.cli.options import MODEL_FLAGS, MODEL_HELP, SERVER_FLAGS, Flags, with_flags
from tokenmill.cli.startup import begin_startup, describe, end_startup
from tokenmill.config.settings import Settings
from tokenmill.server.listener import listen, url_of

_Check = Annotated[bool, typer.Option("--check", help="Print the resolved settings and exit, without loading weights.")]


@with_flags(MODEL_FLAGS, SERVER_FLAGS)
def serve(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]MODEL...",
            help=f"{MODEL_HELP}; NAME= sets the served name. Or one Inferflow service file, FILE.ini.",
            show_default=False,
        ),
    ],
    flags: Flags,
    check: _Check = False,
) -> None:
    """Serve models over the OpenAI API, with metrics and a dashboard.

    Example: tokenmill serve HuggingFaceTB/SmolLM2-135M-Instruct

    Each model, server and monitoring flag has a variable too: --api-key is TOKENMILL_API_KEY.
    """
    _run(flags.settings(models))


def _run(settings: Settings) -> None:
    listener = listen(settings.server.host, settings.server.port)
    begin_startup(settings)
    from tokenmill.llm.host import ModelHost
    from tokenmill.telemetry.logs import configure_logging

    configure_logging(settings.server)
    # Loading mostly runs without the GIL, so the web stack is imported meanwhile.
    importer = threading.Thread(target=import_module, args=["tokenmill.server.lifecycle"], daemon=True)
    importer.start()
    with listener, closing(ModelHost(settings)) as host:
        importer.join()
        from tokenmill.server.lifecycle import run_server

        def announce() -> None:
            end_startup()
            url = url_of(listener)
            lines = [describe(model.info) for model in host.models.values()]
            print(*lines, f"Ready at {url} (API {url}/v1, dashboard {url}/dashboard)", sep="\n", flush=True)

        run_server(host, settings, listener, announce)
