"""Translates Inferflow's names for data types and tensors into ours."""

from dataclasses import dataclass
from functools import partial

from tokenmill.config.inferflow.values import Values
from tokenmill.config.settings import WEIGHT_TYPES
from tokenmill.errors import quoted

TENSOR_ROLES = {
    "attn_wq": "query",
    "attn_wk": "key",
    "attn_wv": "value",
    "attn_wo": "attention_output",
    "ffn_w1": "gate",
    "ffn_w2": "down",
    "ffn_w3": "up",
}

# Each of Inferflow's block layouts means our layout of the same width.
_LAYOUTS = (
    *("Q8_B32T1", "Q8_B32T2", "Q8_GL", "Q8_LOG", "Q6_B64T1", "Q5_B32T1", "Q5_B64T1"),
    *("Q4_B16", "Q4_B32T1", "Q4_B32T1A", "Q4_B32T1B", "Q4_B32T2", "Q4_B64T1", "Q3H_B64T1"),
    *("Q3_B32T1", "Q3_B32T1A", "Q3_B32T1B", "Q2_B32T1", "Q2_B32T1A", "Q2_B32T1B"),
)
_KV_CACHE_TYPES = ("F32", "F16", "Q8")  # Inferflow has no name for the others.
_NAMES = (
    {name.upper(): name for name in WEIGHT_TYPES}
    | {layout: layout.partition("_")[0] for layout in _LAYOUTS}
    | {"FP16": "F16", "FP32": "F32"}
)


@dataclass(frozen=True)
class DataTypes:
    weights: str
    weight_overrides: dict[str, str]
    kv_cache: str


def read_data_types(model: Values, side: str) -> DataTypes:
    """Reads the data types for one side, which is "host" or "device"."""
    key = f"{side}_weight_data_type"
    weight_type = partial(_data_type, accepted=WEIGHT_TYPES)
    overrides = {role: model.parsed(f"{key}.{tensor}", weight_type, "") for tensor, role in TENSOR_ROLES.items()}
    return DataTypes(
        weights=model.parsed(key, weight_type, "F16"),
        weight_overrides={role: dtype for role, dtype in overrides.items() if dtype},
        kv_cache=_read_kv_cache_type(model, f"{side}_kv_cache_data_type"),
    )


def _read_kv_cache_type(model: Values, key: str) -> str:
    dtype = model.parsed(key, partial(_data_type, accepted=_KV_CACHE_TYPES), "F16")
    if dtype in _KV_CACHE_TYPES:
        return dtype
    nearest = "Q8" if dtype.startswith("Q") else "F16"
    model.warn(key, f"the KV cache is one of {', '.join(_KV_CACHE_TYPES)}, so {dtype} becomes {nearest}.")
    return nearest


def _data_type(text: str, accepted: tuple[str, ...]) -> str:
    if text.upper() not in _NAMES:
        raise ValueError(f"must be one of {', '.join(accepted)}, not {quoted(text)}.")
    return _NAMES[text.upper()]
