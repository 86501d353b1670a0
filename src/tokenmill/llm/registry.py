"""The models that are being served, by name."""

import threading
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import TYPE_CHECKING

from tokenmill.errors import SettingsError

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel


class ModelRegistry(Mapping[str, "ServedModel"]):
    """The one list of served models. The routes and telemetry read it each time, and none of them keeps a copy.

    Any thread may read it while another changes it. A change swaps in a new dict, so a loop that has begun goes on over
    the models as they were. A request holds on to its own model, and so finishes even if that is removed meanwhile.
    """

    def __init__(self, *models: "ServedModel") -> None:
        self._models: dict[str, ServedModel] = {}
        self._lock = threading.Lock()
        for model in models:
            self.add(model)

    def add(self, model: "ServedModel") -> None:
        name = model.info.name
        with self._lock:
            if name in self._models:
                raise SettingsError(f"A model is served as {name!r} already. Tell them apart with NAME=MODEL.")
            self._models = {**self._models, name: model}

    def remove(self, name: str) -> None:
        """Hides a model from new requests. It does not unload the model."""
        with self._lock:
            self._models = {other: model for other, model in self._models.items() if other != name}

    def __getitem__(self, name: str) -> "ServedModel":
        return self._models[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    def items(self) -> ItemsView[str, "ServedModel"]:
        """Gives the names and models as they are now."""
        return self._models.items()

    def values(self) -> ValuesView["ServedModel"]:
        """Gives a view that follows later changes, which is how telemetry watches the registry."""
        return _CurrentModels(self)


class _CurrentModels(ValuesView["ServedModel"]):
    """The standard view looks each name up anew, and would fail if a model were removed in the middle of a loop."""

    _mapping: ModelRegistry

    def __iter__(self) -> Iterator["ServedModel"]:
        return (model for _, model in self._mapping.items())
