"""Where a file wants a model's layers to run."""

import re
from dataclasses import dataclass

from tokenmill.config.inferflow.data_types import DataTypes, read_data_types
from tokenmill.config.inferflow.problems import quoted
from tokenmill.config.inferflow.values import Values

DeviceGroups = tuple[tuple[int, ...], ...]  # groups take consecutive layers; the members of one share each tensor

_MAX_LAYERS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Validated, and shown by `--check`. Only a GPU backend can carry it out."""

    device_groups: DeviceGroups  # empty: the CPU
    device_types: DataTypes
    encoder_cpu_layers: int
    decoder_cpu_layers: int
    host_kv_cache_percent: int
    host_embeddings: bool


def read_placement(engine: Values, model: Values) -> Placement:
    cpu_layers = engine.integer("cpu_layer_count", 0, 0, _MAX_LAYERS)
    return Placement(
        device_groups=model.parsed("devices", parse_devices, engine.parsed("devices", parse_devices, ((0,),))),
        device_types=read_data_types(model, "device"),
        encoder_cpu_layers=engine.integer("encoder_cpu_layer_count", cpu_layers, 0, _MAX_LAYERS),
        decoder_cpu_layers=engine.integer("decoder_cpu_layer_count", cpu_layers, 0, _MAX_LAYERS),
        host_kv_cache_percent=model.integer("host_kv_cache_percent", 0, 0, 100),
        host_embeddings=model.boolean("be_host_embeddings", default=True),
    )


def parse_devices(text: str) -> DeviceGroups:
    if text.lower() == "cpu":
        return ()
    written = [re.split("[&|]", group) for group in re.split("[;,]", text) if group.strip()]
    if not written or not all(re.fullmatch("[0-9]{1,4}", member.strip()) for group in written for member in group):
        raise ValueError(
            f"must be cpu or GPU numbers, such as 0, 0;1 (by layer), 0&1 (by tensor) or 0&1;2&3, not {quoted(text)}."
        )
    groups = tuple(tuple(map(int, group)) for group in written)
    if len({len(group) for group in groups}) > 1:
        raise ValueError(f"groups must be of equal size, as in 0&1;2&3, unlike those of {quoted(text)}.")
    if any(len(set(group)) < len(group) for group in groups):
        raise ValueError(f"a GPU cannot share a tensor with itself, as it does in {quoted(text)}.")
    return groups
