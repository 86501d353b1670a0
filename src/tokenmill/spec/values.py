"""Works out the value of each block from its rule, a checkpoint's config and its tensors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from typing import Any

from tokenmill.spec import formula
from tokenmill.spec.kinds import FIELDS, expectation, unknown
from tokenmill.spec.schema import DERIVED, Layers
from tokenmill.types.tensor import StoredTensor

MAX_LAYERS = 1024

# What transformers calls our activations, in every family.
_ALIASES = {"swish": "silu"} | dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


class _UnusableError(Exception):
    """A block has no usable value. The reason is noted once, and not again for the blocks that depend on it."""


class BlockValues:
    def __init__(
        self,
        rules: Mapping[str, Any],
        architecture: str,
        config: Mapping[str, Any],
        tensors: Mapping[str, StoredTensor],
    ) -> None:
        self._rules, self._architecture, self._tensors = rules, architecture, tensors
        self._functions: dict[str, Callable[..., Any]] = {
            "config": self.setting,
            "has": lambda name: name in tensors,
            "lacks": lambda name: bool(tensors) and name not in tensors,  # a config alone says nothing of tensors
            "rows": self._rows,
        }
        self._values: dict[str, Any] = {}
        self._begun: set[str] = set()
        self.problems: list[str] = []
        self.missed_tensors = False  # whether a formula asked for a size that a config alone cannot give
        self._config = self._flattened(config)

    def all(self) -> dict[str, Any]:
        """Complete only if there are no `problems`."""
        for block in FIELDS:
            try:
                self._value(block)
            except _UnusableError:
                self.problems = self.problems or [f"the formula of {block} depends on itself"]
        return self._values

    def setting(self, key: str, default: Any = None) -> Any:
        """GGUF's keys have dots in them; in config.json a dot steps into an object or a list."""
        key = self.spelled(key)
        if key in self._config:
            return self._config[key]
        found: Any = self._config
        for step in key.split("."):
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            if not isinstance(found, Mapping) or step not in found:
                return default
            found = found[step]
        # JSON has no infinity, so transformers writes one in this way.
        return math.inf if isinstance(found, Mapping) and found.get("__float__") == "Infinity" else found

    def spelled(self, key: str) -> str:
        return str(key).replace("{arch}", self._architecture)

    def _rows(self, name: str, axis: int = 0) -> int | None:
        self.missed_tensors |= not self._tensors
        return self._tensors[name].shape[axis] if name in self._tensors else None

    def _flattened(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """Evens out where versions of transformers keep a text model's settings, and those of its rotary positions."""

        def table(parent: Mapping[str, Any], key: str) -> Mapping[str, Any]:
            if isinstance(found := parent.get(key) or {}, Mapping):
                return found
            self.problems.append(f"{key} = {found!r:.80} is not supported (it must be an object)")
            return {}

        config = {**config, **table(config, "text_config")}
        rope = table(config, "rope_parameters")
        rope = {**rope, **table(rope, "full_attention"), **table(config, "rope_scaling")}
        return {
            **config,
            "rope_parameters": rope,
            "special_layers": self._special_layers(table(config, "per_layer_config")),
        }

    def _special_layers(self, by_layer: Mapping[str, Any]) -> Any:
        """Gives the settings in which some layers differ from the rest. Those layers must all be alike."""
        first, *others = [*by_layer.values()] or [{}]
        if any(other != first for other in others):
            self.problems.append("per_layer_config is not supported if its layers differ from each other")
        return first

    def _value(self, block: str) -> Any:
        if block in self._values:
            return self._values[block]
        if block in self._begun:
            raise _UnusableError
        self._begun.add(block)
        origin, value = self._apply(block, self._rules.get(block))
        if value is None and block in DERIVED:
            origin, value = self._apply(block, {"formula": DERIVED[block]})
        if value is None:
            if (value := FIELDS[block].default) is MISSING:
                raise self._problem(f"{origin} is missing")
        elif expected := expectation(block, value):
            raise self._problem(f"{origin} = {value!r:.80} is not supported (it must be {expected})")
        elif isinstance(value, list):
            value = frozenset(value) if FIELDS[block].type == Layers else tuple(value)
        elif block.endswith("layers") and value > MAX_LAYERS:
            raise self._problem(f"{value} layers are more than {MAX_LAYERS}")
        self._values[block] = value
        return value

    def _apply(self, block: str, rule: Any) -> tuple[str, Any]:
        """Where the value comes from, for messages, and the value or None."""
        match rule:
            case {"formula": text} if FIELDS[block].type == Layers:
                return block, [layer for layer in range(self._value("layers")) if self._evaluate(block, text, layer)]
            case {"formula": text}:
                return f"{block} ({text})", self._evaluate(block, text)
            case {"key": keys}:
                keys = [keys] if isinstance(keys, str) else keys
                for key in keys:
                    if (value := self.setting(key)) is not None:
                        return self.spelled(key), (_ALIASES | rule.get("aliases", {})).get(str(value), value)
                return self.spelled(keys[0]), self._apply(block, rule.get("default"))[1]
        return block, rule

    def _evaluate(self, block: str, text: str, layer: int | None = None) -> Any:
        def value_of(name: str) -> Any:
            if name == "layer" and layer is not None:
                return layer
            if name not in FIELDS:
                raise formula.FormulaError(unknown(name, FIELDS))
            return self._value(name)

        try:
            return formula.evaluate(text, value_of, self._functions)
        except formula.FormulaError as error:
            raise self._problem(f"{block} cannot be worked out as {text}: {error}") from error

    def _problem(self, text: str) -> _UnusableError:
        self.problems.append(text)
        return _UnusableError()
