"""Defines the flags that several commands share. Each fills the settings field of its name.

@with_flags(MODEL_FLAGS, SERVER_FLAGS)
def command(models: ModelArguments, flags: Flags) -> None:
    settings = flags.settings(models)
"""

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill.config.settings import (
    KV_CACHE_TYPES,
    WEIGHT_TYPES,
    ModelSettings,
    RetrievalSettings,
    ServerSettings,
    Settings,
    flag_name,
)
from tokenmill.errors import InvalidRequestError, SettingsError
from tokenmill.types.strategy import Strategy

MODEL_HELP = "A Hugging Face name, a folder of safetensors or a GGUF file"
ModelArguments = Annotated[
    list[str],
    typer.Argument(metavar="[NAME=]MODEL", help=f"{MODEL_HELP}. NAME= sets the served name.", show_default=False),
]

_NAMED_MODEL = re.compile(r"([^=]+)=(.+)", re.DOTALL)
_DEFAULTS = {
    field.name: field.default
    for kind in (ModelSettings, ServerSettings, RetrievalSettings, Settings)
    for field in dataclasses.fields(kind)
}


@dataclass(frozen=True)
class Flag:
    field: str
    type: type
    metavar: str | None
    help: str
    unset_means: str | None = None  # --help shows this as the default if the field's own is None.
    repeatable: bool = False  # If set, every value counts, and the field gets a tuple.
    is_list: bool = False  # If set, commas or spaces separate several values of a repeatable flag.

    @property
    def name(self) -> str:
        return flag_name(self.field)

    @property
    def variable(self) -> str:
        return f"TOKENMILL_{self.name.upper().replace('-', '_')}"

    def parameter(self, panel: str) -> inspect.Parameter:
        """Returns a parameter that defaults to None, so that an ini file's value stands unless the flag is given."""
        default = _DEFAULTS[self.field]
        option = typer.Option(
            f"--{self.name}",
            envvar=self.variable,
            callback=_split if self.is_list else self._unsplit if self.repeatable else None,
            metavar=self.metavar,
            help=self.help,
            show_default=self.unset_means or (default not in (None, False, ()) and str(default)),
            rich_help_panel=panel,
        )
        kind = list[self.type] if self.repeatable else self.type  # type: ignore[name-defined]
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        return inspect.Parameter(self.field, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def _unsplit(self, context: typer.Context, values: list[str] | None) -> list[str] | None:
        """Undoes Typer's cutting of a variable at spaces, which would make a key of each word of a passphrase."""
        source = context.get_parameter_source(self.field)
        return [os.environ[self.variable]] if source and source.name == "ENVIRONMENT" else values


def _split(values: list[str] | None) -> list[str]:
    return [item for value in values or () for item in value.replace(",", " ").split()]


FlagGroup = Mapping[str, Sequence[Flag]]  # The keys are the titles of the panels in --help.

MODEL_FLAGS: FlagGroup = {
    "Model": (
        Flag(
            "spec",
            Path,
            "FILE",
            "Describes the network: a family's TOML file, or Inferflow's model_spec.json.",
            "by the model's own config",
        ),
        Flag(
            "weights",
            str,
            "TYPE",
            f"{', '.join(WEIGHT_TYPES)}. auto keeps a quantised file as it is, else means Q8, or 16 bits on a GPU.",
        ),
        Flag("delta_ratio", float, "SHARE", "Share of each quantised matrix that is kept exactly, as outliers.", "0"),
        Flag("kv_cache", str, "TYPE", f"Data type of the KV cache: {', '.join(KV_CACHE_TYPES)}."),
        Flag("kv_cache_tokens", int, "N", "Size of the KV cache.", "what --max-concurrent requests can use"),
        Flag("swap_tokens", int, "N", "Size of the pool that requests move to when the KV cache is full.", "0"),
        Flag("cache_dir", Path, "DIR", "Keep packed weights and cached prompts on disk.", "memory only"),
        Flag("cache_dir_gib", float, "GIB", "Most disk space for the prompts in --cache-dir."),
        Flag("max_context", int, "N", "Most tokens in a prompt and its answer together.", "the model's own"),
        Flag("max_image_tokens", int, "N", "Shrink each image to at most N tokens. 0 takes none.", "the model's own"),
        Flag("mmproj", Path, "FILE", "The vision tower of a GGUF model.", "the mmproj file beside it"),
        Flag("max_concurrent", int, "N", "Requests that run at once, per model."),
        Flag("strategy", str, "NAME", "Decoding strategy for requests that choose none: a name or a JSON object."),
        Flag("ignore_generation_config", bool, None, "Do not apply the sampling settings in the model's own files."),
        Flag("draft", str, "SOURCE", "What guesses tokens for speculative decoding: none, ngram, mtp or a model."),
        Flag("encoder_template", str, "TEXT", "Shapes an encoder's input, as '{__zh__}{query}{</s>}' does for M2M100."),
        Flag("decoder_template", str, "TEXT", "Shapes the decoder's prompt, in place of the model's chat template."),
        Flag("study_mode", bool, None, "Log every step with its time by op."),
        Flag("tensor_dump", Path, "FILE", "With --study, write an excerpt of every op's output here."),
    ),
    "Devices": (
        Flag(
            "devices",
            str,
            "DEVICES",
            "auto (a GPU if there is one), cpu, a GPU's number, '0;1' by layer, '0&1' by tensor, "
            "or 'cpu:0&cpu:1' for CPU workers.",
        ),
        Flag("threads", int, "N", "Threads that compute.", "the cores this process may use"),
        Flag("device_memory_gib", float, "GIB", "Most memory to use on each GPU.", "what is free"),
        Flag("cpu_layers", int, "N", "With a GPU, run the first N layers on the CPU.", "0"),
        Flag("encoder_cpu_layers", int, "N", "The same for an encoder's layers.", "0"),
        Flag("cpu_experts", bool, None, "With a GPU, run the routed experts of an MoE model on the CPU."),
        Flag("host_weights", str, "TYPE", "Data type of the weights of --cpu-layers and --cpu-experts."),
        Flag("host_kv_cache", str, "TYPE", "Data type of the KV cache of --cpu-layers."),
        Flag("host_kv_cache_percent", int, "N", "Share of a GPU's layers that keep their cache in host memory.", "0"),
        Flag("host_embeddings", bool, None, "Keep the token embeddings in host memory rather than on the GPU."),
    ),
}
SERVER_FLAGS: FlagGroup = {
    "Server": (
        Flag("host", str, "ADDRESS", "Address to listen on; 0.0.0.0 for every interface."),
        Flag("port", int, "N", "Port to listen on; 0 for any free one."),
        Flag(
            "api_key",
            str,
            "KEY",
            "Require this bearer token on every route but /health. May be repeated.",
            repeatable=True,
        ),
        Flag(
            "admin_key",
            str,
            "KEY",
            "Require this bearer token to change documents or see single requests. May be repeated.",
            repeatable=True,
        ),
        Flag(
            "cors_origins",
            str,
            "ORIGINS",
            "Let web pages from these origins call the server, as in https://app.example,http://localhost:3000.",
            "none",
            repeatable=True,
            is_list=True,
        ),
        Flag("tls_cert", Path, "FILE", "Serve HTTPS with this PEM certificate chain."),
        Flag("tls_key", Path, "FILE", "Its private key.", "in the --tls-cert file"),
        Flag("max_connections", int, "N", "Connections that may be open. Further ones get 503."),
        Flag("max_queue", int, "N", "Requests that may wait, per model. Further ones get 429."),
        Flag("queue_timeout_s", float, "SECONDS", "Fail a request that has waited this long to start."),
        Flag("request_timeout_s", float, "SECONDS", "Fail a request that has not finished after this long."),
        Flag("shutdown_timeout_s", float, "SECONDS", "Time that running answers get after SIGTERM."),
        Flag("worker_threads", int, "N", "Threads that parse and tokenise requests."),
        Flag("load", str, "WHEN", "at_start, or on_demand to load each model at its first request."),
        Flag("idle_unload_s", float, "SECONDS", "Unload a model that nobody has used for this long.", "never"),
        Flag("allow_logits", bool, None, "Let requests ask for logits."),
    ),
    "Documents": (
        Flag("embedder", str, "MODEL", "Embeds documents and questions. It is loaded on first use."),
        Flag("reranker", str, "MODEL", "A cross-encoder that reorders search results."),
        Flag("store", str, "URL", "Keep documents in this PostgreSQL database.", "SQLite in --data-dir"),
    ),
    "Cluster": (
        Flag("replicas", str, "N|MIN:MAX", "Serve this many replicas on Ray Serve; a range scales with the queue."),
        Flag("ray_address", str, "ADDRESS", "Join this Ray cluster.", "start a local one"),
        Flag("routing", str, "RULE", "prefix sends prompts that start alike to one replica; balanced goes by load."),
    ),
    "Monitoring": (
        Flag("data_dir", Path, "FOLDER", "Keep documents, request records and history here.", "in memory"),
        Flag("retention_days", float, "DAYS", "How long --data-dir keeps records and history."),
        Flag("log_format", str, "FORMAT", "text or json."),
        Flag("log_file", Path, "FILE", "Log to this rotating file.", "standard error"),
        Flag("log_max_mib", float, "MIB", "Size at which --log-file is rotated."),
        Flag("log_backups", int, "N", "Rotated log files to keep."),
        Flag("opensearch", str, "URL", "Ship samples and request records to this OpenSearch cluster."),
    ),
}


@dataclass(frozen=True)
class Flags:
    """Holds what the user gave, on the command line or else in `TOKENMILL_*` variables."""

    given: Mapping[str, Any]

    def settings(self, model_arguments: Sequence[str]) -> Settings:
        return self.over(Settings(models=tuple(_model(argument) for argument in model_arguments)))

    def over(self, base: Settings) -> Settings:
        """Returns `base` with these flags taking precedence. Model flags apply to every model."""
        models = tuple(dataclasses.replace(model, **self._for(ModelSettings)) for model in base.models)
        if "tensor_dump" in self.given and not any(model.study_mode for model in models):
            raise SettingsError("--tensor-dump needs --study.")
        server = dataclasses.replace(base.server, **self._for(ServerSettings))
        retrieval = dataclasses.replace(base.retrieval, **self._for(RetrievalSettings))
        return dataclasses.replace(base, models=models, server=server, retrieval=retrieval, **self._for(Settings))

    def _for(self, kind: type) -> dict[str, Any]:
        values = {field.name: self.given[field.name] for field in dataclasses.fields(kind) if field.name in self.given}
        if "strategy" in values:
            values["strategy"] = _strategy(values["strategy"])
        if kind is ModelSettings and "devices" in values:
            # The flag sets the devices of all models, in place of those that a file gave this one.
            values["devices"] = None
        return values


def with_flags(*groups: FlagGroup) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Shows Typer the groups' flags in place of the command's parameter `flags`, which receives their values."""
    shared = [flag.parameter(panel) for group in groups for panel, flags in group.items() for flag in flags]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            values = {parameter.name: arguments.pop(parameter.name) for parameter in shared}
            values |= {name: tuple(value) or None for name, value in values.items() if isinstance(value, list)}
            command(**arguments, flags=Flags({name: value for name, value in values.items() if value is not None}))

        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [*(parameter for parameter in own if parameter.name != "flags"), *shared]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def is_ini(model_argument: str) -> bool:
    return model_argument.lower().endswith(".ini")


def sole_ini(model_arguments: Sequence[str]) -> str | None:
    """Returns the ini file that stands in place of a list of models, if one does."""
    if not any(map(is_ini, model_arguments)):
        return None
    if len(model_arguments) > 1:
        raise SettingsError("Give either one ini file or a list of models; the file names its own.")
    return model_arguments[0]


def sole_settings_file(model_arguments: Sequence[str]) -> Path | None:
    """Returns the TOML file that stands in place of a list of models, if one does."""
    if not any(argument.lower().endswith(".toml") for argument in model_arguments):
        return None
    if len(model_arguments) > 1:
        raise SettingsError("Give either one settings file or a list of models; the file names its own.")
    return Path(model_arguments[0])


def _model(argument: str) -> ModelSettings:
    named = _NAMED_MODEL.fullmatch(argument)
    if named and not os.path.lexists(argument):  # A path may hold "=" too, as in checkpoints/step=500.
        return ModelSettings(name=named[1], source=named[2])
    return ModelSettings(source=argument)


def _strategy(text: str) -> Strategy:
    try:
        return Strategy.parse(text)
    except InvalidRequestError as error:
        raise SettingsError(f"--strategy: {error}") from None
