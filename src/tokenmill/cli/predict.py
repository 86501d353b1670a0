"""Defines `tokenmill predict`. The simulator is imported only when it runs."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tokenmill.cli.bench import OUTPUT, SERVER, Json, Overwrite, exit_for, with_load_flags
from tokenmill.cli.options import MODEL_FLAGS, MODEL_HELP, SERVER_FLAGS, FlagGroup, Flags, with_flags
from tokenmill.cli.plan import parse_size
from tokenmill.errors import SettingsError

if TYPE_CHECKING:
    from tokenmill.bench.settings import BenchSettings

_PREDICTION = "Prediction"
_BY_FIELD = {flag.field: flag for flags in SERVER_FLAGS.values() for flag in flags}
_FLEET_FLAGS: FlagGroup = {
    SERVER: [_BY_FIELD[name] for name in ("max_queue", "queue_timeout_s", "request_timeout_s", "routing")],
    _PREDICTION: [
        replace(_BY_FIELD["replicas"], help="Predict this many replicas. With a range, --tune finds the fewest needed.")
    ],
}


class Protocol(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"


@with_flags(_FLEET_FLAGS, MODEL_FLAGS)
@with_load_flags
def predict(
    model: Annotated[str, Argument(metavar="[NAME=]MODEL", help=f"{MODEL_HELP}. Its config is enough.")],
    *,
    memory: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="The memory of each machine, such as 64GiB.",
            show_default="what is free now",
            rich_help_panel=_PREDICTION,
        ),
    ] = None,
    acceptance_rate: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="The chance that a drafted token is right if those before it are.",
            show_default="nothing is drafted",
            rich_help_panel=_PREDICTION,
        ),
    ] = None,
    tune: Annotated[
        bool,
        Option("--tune", help="Find the settings that serve the most load within --slo.", rich_help_panel=_PREDICTION),
    ] = False,
    protocol: Annotated[
        Protocol | None,
        Option(
            help="Whether prompts go through the chat template.", show_default="as in bench", rich_help_panel=SERVER
        ),
    ] = None,
    load: "BenchSettings",
    out: Annotated[
        Path | None, Option(help="The report's folder. Default: predict-DATE-TIME.", rich_help_panel=OUTPUT)
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    flags: Flags,
) -> None:
    """Predict a load test of a model on this machine, without its weights, and find the best settings.

    Example: tokenmill predict HuggingFaceTB/SmolLM2-360M-Instruct --slo 'ttft.p95<2s,itl.p95<200ms' --tune

    It takes the model flags of serve and the workload flags of bench, and writes the report of bench.
    """
    if tune and load.slo is None:
        raise SettingsError("--tune needs an objective to tune for, such as --slo 'ttft.p95<2s,itl.p95<100ms'.")
    memory_bytes = None if memory is None else parse_size(memory)
    settings, load = flags.settings([model]), replace(load, protocol=protocol and protocol.value)
    from tokenmill.predict.commands import run_prediction, run_tuning
    from tokenmill.predict.deployment import make_deployment

    deployment = make_deployment(settings, memory_bytes, acceptance_rate)
    if tune:
        exit_for(run_tuning(deployment, load, model, flags.given, out, overwrite=overwrite, as_json=as_json))
    else:
        exit_for(run_prediction(deployment, load, out, overwrite=overwrite, as_json=as_json))
