"""Reads on which devices an ini file wants a model's layers to run."""

from dataclasses import dataclass, replace

from tokenmill.config.devices import HOST, format_groups, parse_devices, read_groups
from tokenmill.config.gpus import find_gpus
from tokenmill.config.inferflow.data_types import DataTypes, read_data_types
from tokenmill.config.inferflow.values import Values
from tokenmill.config.settings import ModelSettings
from tokenmill.errors import SettingsError, quoted

_MAX_LAYERS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Holds what the file asks for, whatever this machine can do. `--check` shows it."""

    devices: str  # This is written as --devices would say it.
    device_groups: tuple[tuple[int, ...], ...]  # These are the GPUs' numbers. No groups means the CPU.
    device_types: DataTypes
    encoder_cpu_layers: int
    decoder_cpu_layers: int
    host_kv_cache_percent: int
    host_embeddings: bool


def read_placement(engine: Values, model: Values) -> Placement:
    cpu_layers = engine.integer("cpu_layer_count", 0, 0, _MAX_LAYERS)
    devices = model.parsed("devices", _read_devices, engine.parsed("devices", _read_devices, "cuda:0"))
    return Placement(
        devices=devices,
        device_groups=_gpu_numbers(devices),
        device_types=read_data_types(model, "device"),
        encoder_cpu_layers=engine.integer("encoder_cpu_layer_count", cpu_layers, 0, _MAX_LAYERS),
        decoder_cpu_layers=engine.integer("decoder_cpu_layer_count", cpu_layers, 0, _MAX_LAYERS),
        host_kv_cache_percent=model.integer("host_kv_cache_percent", 0, 0, 100),
        host_embeddings=model.boolean("be_host_embeddings", default=True),
    )


def why_no_gpu() -> str | None:
    try:
        return "Triton's interpreter runs only with --devices 0." if find_gpus()[0].is_interpreted else None
    except SettingsError as error:
        return str(error)


def place(model: ModelSettings, placement: Placement, ordered: str | None) -> ModelSettings:
    """Puts a model, which comes with the host's data types, on its devices.

    GPUs that only the file names are a wish, and the model runs on the CPU if there are none. Those that are `ordered`
    by --devices must be used.
    """
    devices = ordered or placement.devices
    if devices.strip().lower() == "auto":
        devices, ordered = "cuda:0", None
    if _gpu_numbers(devices) and not ordered and why_no_gpu():
        return replace(model, devices=str(HOST))
    placed = replace(
        model,
        devices=devices,
        cpu_layers=placement.decoder_cpu_layers,
        encoder_cpu_layers=placement.encoder_cpu_layers,
        host_weights=model.weights,
        host_weight_overrides=model.weight_overrides,
        host_kv_cache=model.kv_cache,
    )
    if not _gpu_numbers(devices):
        return placed
    return replace(
        placed,
        weights=placement.device_types.weights,
        weight_overrides=placement.device_types.weight_overrides,
        kv_cache=placement.device_types.kv_cache,
        host_kv_cache_percent=placement.host_kv_cache_percent,
        host_embeddings=placement.host_embeddings,
    )


def _read_devices(text: str) -> str:
    groups = read_groups(text)
    if any(len(set(group)) < len(group) for group in groups):
        raise ValueError(f"a GPU cannot share a tensor with itself, as it does in {quoted(text)}.")
    return format_groups(groups) or "cuda:0"


def _gpu_numbers(devices: str) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(each.index or 0 for each in group) for group in parse_devices(devices) if group[0].is_gpu)
