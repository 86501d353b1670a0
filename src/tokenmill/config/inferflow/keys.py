"""Lists every known key, so that a misspelt one is noticed in any section, whether that is used or not."""

import re
from itertools import islice

from tokenmill.config.inferflow.data_types import TENSOR_ROLES
from tokenmill.config.inferflow.dialect import IniFile
from tokenmill.config.inferflow.macros import keys_used_as_macros
from tokenmill.config.inferflow.problems import MAX_REPORTED, Problems, suggestion

_WEIGHT_KEYS = ("device_weight_data_type", "host_weight_data_type")

# A name that ends in a full stop stands for all sections that start with it, and `line1` for any numbered line.
KNOWN_KEYS: dict[str, tuple[str, ...]] = {
    "main": (
        *("http_port", "worker_count", "global_model_dir", "is_study_mode", "default_prompt_template"),
        *("inference_engine_config", "query_list", "query_random_seed", "temperature", "long_context_test"),
        *("test_data_file", "max_length", "stride"),
    ),
    "transformer_engine": (
        *("models", "devices", "cpu_layer_count", "encoder_cpu_layer_count", "decoder_cpu_layer_count"),
        *("cpu_threads", "max_concurrent_queries", "return_output_tensors", "is_study_mode", "show_tensors"),
        "multi_gpu_strategy",
    ),
    "model.": (
        *("model_dir", "model_specification_file", "model_spec_file", *_WEIGHT_KEYS),
        *(f"{key}.{tensor}" for key in _WEIGHT_KEYS for tensor in TENSOR_ROLES),
        *("device_kv_cache_data_type", "host_kv_cache_data_type", "tensor_quant_threshold", "delta_tensor_ratio"),
        *("host_kv_cache_percent", "be_host_embeddings", "devices", "multi_gpu_strategy", "max_context_len"),
        *("decoding_strategy", "encoder_input_template", "decoder_input_template", "prompt_template"),
        "temperature",  # Inferflow has this key only in [main], for llm_inference.
    ),
    "prompt_templates": ("prompt_template_count", "prompt_template1"),
    "prompt_template.": ("line_count", "line1"),
    "query_list": ("query_count", "query1"),
    "query_list.": ("query_count", "query1"),
    "app_env.base": ("data_root_dir", "run_name", "is_daemon", "require_enter_key_to_exit"),
    "app_env.logging": (
        "enable_logging",
        "log_dir",
        "log_name",
        "max_size_per_file",
        "max_file_count",
        "color_console",
    ),
    "app_env.status_manager": ("enable_monitoring", "status_file", "listening_port"),
}

_NUMBERED = re.compile(r"^(prompt_template|line|query)[0-9]+$")


def warn_of_unknown_keys(ini: IniFile, problems: Problems) -> None:
    """Warns of the keys and sections that look like mistakes.

    Keys that a macro refers to are the user's own, and so are sections whose names resemble none of ours.
    """
    own_keys = keys_used_as_macros(ini)
    unknown_sections = []
    unknown_keys = []
    for name, section in ini.sections.items():
        kind = name if name in KNOWN_KEYS else "".join(name.partition(".")[:2])
        if kind not in KNOWN_KEYS:
            unknown_sections.append(name)
            continue
        for key, entry in section.entries.items():
            if _NUMBERED.sub(r"\g<1>1", key) not in KNOWN_KEYS[kind] and key not in own_keys:
                unknown_keys.append((key, kind, entry.place))
    # Finding the nearest name is slow, and only so many warnings are shown.
    for name in islice(unknown_sections, MAX_REPORTED):
        rest = name.partition(".")[2]
        if hint := suggestion(name, (known + rest if known.endswith(".") else known for known in KNOWN_KEYS)):
            problems.warn(ini.sections[name].place, f"this section is unknown and is ignored.{hint}")
    for key, kind, place in islice(unknown_keys, MAX_REPORTED):
        problems.warn(place, f"this key is unknown and is ignored.{_key_hint(key, kind)}")


def _key_hint(key: str, kind: str) -> str:
    if homes := [
        f"[{home}NAME]" if home.endswith(".") else f"[{home}]" for home, keys in KNOWN_KEYS.items() if key in keys
    ]:
        return f" It belongs in {' or '.join(homes)}."
    return suggestion(key, KNOWN_KEYS[kind])
