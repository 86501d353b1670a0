"""Defines the settings, in which flags, `TOKENMILL_*` variables, ini files and the Python API all end up."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tokenmill.config.devices import parse_devices
from tokenmill.config.keys import KeySettings, clashes
from tokenmill.errors import SettingsError
from tokenmill.types.strategy import Strategy

WEIGHT_TYPES = ("auto", "F32", "F16", "BF16", "Q8", "Q6", "Q5", "Q4", "Q3H", "Q3", "Q2")
DRAFT_METHODS = ("none", "ngram", "mtp")  # Any other value of --draft names a model.
KV_CACHE_TYPES = ("auto", "F32", "F16", "Q16", "Q8")
MATRIX_ROLES = ("query", "key", "value", "attention_output", "gate", "up", "down")
LOAD_TIMES = ("at_start", "on_demand")
MAX_DELTA_RATIO = 0.05
MAX_REPLICAS = 1024


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    source: str  # This is a Hugging Face name, a folder or a file.
    name: str | None = None  # The model is served under this name, which is the checkpoint's own by default.
    aliases: tuple[str, ...] = ()  # Requests may use these names too. A * stands for any text.
    load: str = "at_start"
    idle_unload_s: float | None = None  # The model is unloaded once nobody has used it for this long.
    model_dir: Path | None = None  # The files lie here if `source` is an Inferflow model specification.
    spec: Path | None = None  # This is the user's own description of the network, in our form or Inferflow's.
    weights: str = "auto"
    weight_overrides: Mapping[str, str] = field(default_factory=dict)  # This maps a role to a data type.
    quant_threshold: int = 0  # Matrices with fewer elements than this stay F16.
    delta_ratio: float = 0.0  # This fraction of each quantised matrix is kept exactly, as outliers.
    kv_cache: str = "auto"
    kv_cache_tokens: int | None = None  # None means what max_concurrent requests can use, if memory allows.
    swap_tokens: int = 0
    cache_dir: Path | None = None  # The prefix cache goes to disk only if the operator names a folder for it.
    cache_dir_gib: float = 16.0
    devices: str | None = None  # An ini file may give a model its own devices. Otherwise those of the Settings apply.
    cpu_layers: int = 0  # This many of the first layers run on the CPU beside a GPU.
    encoder_cpu_layers: int = 0
    cpu_experts: bool = False  # If set, every layer's routed experts run on the CPU beside a GPU.
    host_weights: str = "auto"  # The host_ data types apply to the layers on the CPU.
    host_weight_overrides: Mapping[str, str] = field(default_factory=dict)
    host_kv_cache: str = "auto"
    host_kv_cache_percent: int = 0  # This part of a GPU's layers keeps its KV cache in host memory.
    host_embeddings: bool = False  # If set, the token embeddings stay in host memory.
    device_memory_gib: float | None = None  # None means all that is free.
    draft: str = "ngram"  # This proposes the tokens to verify, and is "none", "ngram" or a small model.
    max_context: int | None = None  # None means the length that the model was trained for.
    max_image_tokens: int | None = None  # None means the model's own rule, and 0 that it takes no images.
    mmproj: Path | None = None  # This file holds a GGUF model's vision tower. None means the one that lies beside it.
    max_concurrent: int = 16
    max_queue: int = 256  # This many requests may wait beyond max_concurrent.
    queue_timeout_s: float | None = None
    request_timeout_s: float | None = None
    strategy: Strategy | None = None  # This applies to requests that choose no sampling of their own.
    sampling: Mapping[str, float] = field(default_factory=dict)  # These fill in what a request leaves out.
    ignore_generation_config: bool = False  # If set, the sampling settings in the model's own files are left out.
    encoder_template: str | None = None  # Both templates are in Inferflow's syntax.
    decoder_template: str | None = None
    allow_logits: bool = False  # If set, HTTP requests may ask for logits.
    study_mode: bool = False  # Study mode logs every step, with its time by op.
    tensor_dump: Path | None = None  # Study mode writes an excerpt of every op's output here.

    def __post_init__(self) -> None:
        overrides = [*self.weight_overrides.items(), *self.host_weight_overrides.items()]
        problems = [
            _one_of("--load", self.load, LOAD_TIMES),
            _between("--idle-unload", self.idle_unload_s, 0.001, 10**8),
            None if all(self.aliases) else "aliases cannot hold an empty name.",
            _one_of("--weights", self.weights, WEIGHT_TYPES),
            _one_of("--kv-cache", self.kv_cache, KV_CACHE_TYPES),
            *(_one_of("a matrix role", role, MATRIX_ROLES) for role, _ in overrides),
            *(_one_of(f"the type of {role}", dtype, WEIGHT_TYPES) for role, dtype in overrides),
            _between("--delta-ratio", self.delta_ratio, 0, MAX_DELTA_RATIO),
            _between("--kv-cache-tokens", self.kv_cache_tokens, 16, 2**31),
            _between("--swap-tokens", self.swap_tokens, 0, 2**31),
            _between("--cache-dir-gib", self.cache_dir_gib, 0.000001, 10**6),
            _between("--cpu-layers", self.cpu_layers, 0, 1_000_000),
            _between("--encoder-cpu-layers", self.encoder_cpu_layers, 0, 1_000_000),
            _one_of("--host-weights", self.host_weights, WEIGHT_TYPES),
            _one_of("--host-kv-cache", self.host_kv_cache, KV_CACHE_TYPES),
            _between("--host-kv-cache-percent", self.host_kv_cache_percent, 0, 100),
            _between("--device-memory-gib", self.device_memory_gib, 0.000001, 10**6),
            None if self.draft else "--draft must be none, ngram, mtp or a model.",
            _between("--max-context", self.max_context, 2, 2**24),
            _between("--max-image-tokens", self.max_image_tokens, 0, 2**24),
            _between("--max-concurrent", self.max_concurrent, 1, 4096),
            _between("--max-queue", self.max_queue, 0, 1_000_000),
            _between("--queue-timeout", self.queue_timeout_s, 0.001, 10**6),
            _between("--request-timeout", self.request_timeout_s, 0.001, 10**6),
        ]
        _refuse(problems)
        if self.devices is not None:
            parse_devices(self.devices)

    @property
    def may_be_unloaded(self) -> bool:
        """Only a model that the operator wants loaded from the start, and for good, never is."""
        return self.load == "on_demand" or self.idle_unload_s is not None

    @property
    def overrules_sampling(self) -> bool:
        """Says whether the sampling settings in the model's own files are left out."""
        return bool(self.ignore_generation_config or self.strategy or self.sampling)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8080
    api_key: str | tuple[str, ...] | None = field(default=None, repr=False)  # Of several keys, any one is enough.
    admin_key: str | tuple[str, ...] | None = field(default=None, repr=False)
    keys: tuple[KeySettings, ...] = ()
    cors_origins: tuple[str, ...] = ()  # Web pages from these origins may call the server.
    tls_cert: Path | None = None
    tls_key: Path | None = None  # None means that the certificate's file holds the key too.
    max_connections: int = 4096
    worker_threads: int = 4  # These threads parse, template and tokenise requests off the I/O loop.
    shutdown_timeout_s: float = 25.0  # This is under the 30 s that Kubernetes waits before it kills a process.
    data_dir: Path | None = None  # Without a folder, the history lives in memory only.
    retention_days: float = 7.0
    log_format: Literal["text", "json"] = "text"
    log_file: Path | None = None
    log_max_mib: float = 50.0
    log_backups: int = 5
    opensearch: str | None = field(default=None, repr=False)  # The URL may hold a password.

    def __post_init__(self) -> None:
        problems = [
            _between("--port", self.port, 0, 65535),
            "--tls-key needs --tls-cert." if self.tls_key and not self.tls_cert else None,
            _between("--max-connections", self.max_connections, 1, 1_000_000),
            _between("--worker-threads", self.worker_threads, 1, 1024),
            _between("--shutdown-timeout", self.shutdown_timeout_s, 0, 10**6),
            _usable_keys("--api-key", self.api_keys),
            _usable_keys("--admin-key", self.admin_keys),
            *clashes(self.keys, (*self.api_keys, *self.admin_keys)),
            *map(_origin, self.cors_origins),
            _between("--retention-days", self.retention_days, 0.001, 3650),
            _one_of("--log-format", self.log_format, ("text", "json")),
            _between("--log-max-mib", self.log_max_mib, 0.001, 10**6),
            _between("--log-backups", self.log_backups, 1, 1000),
        ]
        _refuse(problems)

    @property
    def api_keys(self) -> tuple[str, ...]:
        return _as_tuple(self.api_key)

    @property
    def admin_keys(self) -> tuple[str, ...]:
        return _as_tuple(self.admin_key)


@dataclass(frozen=True, kw_only=True)
class RetrievalSettings:
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"  # It is loaded on first use.
    reranker: str | None = None
    # This is a PostgreSQL URL, which may hold a password. None means SQLite.
    store: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        is_postgres = self.store is None or self.store.startswith(("postgresql://", "postgres://"))
        problems = [
            None if self.embedder else "--embedder must name a model.",
            None if is_postgres else "--store must look like postgresql://USER:PASSWORD@HOST/DATABASE.",
        ]
        _refuse(problems)


@dataclass(frozen=True, kw_only=True)
class Settings:
    models: tuple[ModelSettings, ...]
    threads: int | None = None  # None means as many as there are cores that this process may use.
    devices: str = "auto"
    server: ServerSettings = field(default_factory=ServerSettings)
    retrieval: RetrievalSettings = field(default_factory=RetrievalSettings)
    # This is "N" or "MIN:MAX". None means one, and without Ray unless there is a ray_address.
    replicas: str | None = None
    ray_address: str | None = None  # Without an address, a local Ray is started.
    routing: str = "prefix"

    def __post_init__(self) -> None:
        problems = [
            _between("--threads", self.threads, 1, 1024),
            _one_of("--routing", self.routing, ("prefix", "balanced")),
        ]
        _refuse(problems)
        parse_devices(self.devices)
        if self.replicas is not None:
            parse_replicas(self.replicas)


def flag_name(field_name: str) -> str:
    """Gives the flag that fills a field, without its dashes in front."""
    return field_name.removesuffix("_s").removesuffix("_mode").replace("_", "-")


def store_model_name(source: str) -> str:
    """Gives the name under which the store's embedder or reranker is served. Clients need not know its path."""
    return Path(source).name if os.path.exists(source) else source  # noqa: PTH110 - Path's raises for overlong names


def parse_replicas(text: str) -> tuple[int, int]:
    """Returns the fewest and the most replicas that `--replicas` allows."""
    if written := re.fullmatch("([0-9]{1,9})(?::([0-9]{1,9}))?", text):
        fewest, most = int(written[1]), int(written[2] or written[1])
        if 1 <= fewest <= most <= MAX_REPLICAS:
            return fewest, most
    raise SettingsError(f"--replicas must be N or MIN:MAX, from 1 to {MAX_REPLICAS}, such as 4 or 1:8, not {text!r}.")


def _one_of(name: str, value: str, accepted: tuple[str, ...]) -> str | None:
    return None if value in accepted else f"{name} must be one of {', '.join(accepted)}, not {value!r}."


def _between(name: str, value: float | None, low: float, high: float) -> str | None:
    return None if value is None or low <= value <= high else f"{name} must lie between {low} and {high}, not {value}."


def _as_tuple(keys: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else keys or ()


def _usable_keys(name: str, keys: tuple[str, ...]) -> str | None:
    """Refuses keys that no header can carry, and empty ones, which would leave the server open.

    An unset shell variable is the usual cause of an empty key.
    """
    if all(re.fullmatch("[!-~]+", key) for key in keys):
        return None
    return f"{name} must be one or more printable ASCII characters, without spaces."


def _origin(origin: str) -> str | None:
    """Browsers send an origin in exactly one form, so any other would silently match nothing."""
    written = re.fullmatch(r"([a-z][a-z0-9+.-]*)://(?:[a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?", origin)
    if origin == "*" or (written and written.groups() not in (("http", "80"), ("https", "443"))):
        return None
    form = "in lower case, without a path or the scheme's default port"
    return f"--cors-origins takes * or origins such as https://app.example, {form}, not {origin!r}."


def _refuse(problems: list[str | None]) -> None:
    if found := [problem for problem in problems if problem]:
        raise SettingsError("\n".join(found))
