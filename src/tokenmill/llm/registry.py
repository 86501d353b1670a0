"""The models that are being served, by name."""

import math
import threading
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from concurrent.futures import Future
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from tokenmill.errors import SettingsError
from tokenmill.llm.summary import ModelSummary
from tokenmill.types.observation import Task

if TYPE_CHECKING:
    from tokenmill.llm.served import ServedModel


class ModelEntry:
    """One served name. This kind's model is always loaded, and `llm.keeper` has the kind whose model comes and goes."""

    is_listed = True  # The store's own encoders answer to their names, but show in no list.

    def __init__(self, name: str, task: Task, model: "ServedModel | None", aliases: tuple[str, ...] = ()) -> None:
        self.name = name
        self.task = task
        self.model = model  # It may be unloaded at any moment, unless it is held.
        self.aliases = aliases

    @property
    def summary(self) -> ModelSummary:
        assert self.model is not None
        return ModelSummary.of(self.model)

    @property
    def unload_time(self) -> float:
        """Gives the reading of `now()` at which the model will be unloaded, unless it is used before."""
        return math.inf

    @property
    def request_timeout_s(self) -> float | None:
        """Gives the time for which a request may wait for the model's load, or None if there is no limit."""
        return None

    def hold(self) -> "Future[ServedModel] | None":
        """Keeps the model loaded until `release`. Gives None, and holds nothing, if a reload has replaced it."""
        assert self.model is not None
        ready: Future[ServedModel] = Future()
        ready.set_result(self.model)
        return ready

    def release(self) -> None:
        """Ends one `hold`."""


class ModelRegistry(Mapping[str, "ServedModel"]):
    """The one list of served models. The routes and telemetry read it each time, and none of them keeps a copy.

    As a mapping it has the listed models that are loaded now. Its entries cover the others too.

    Any thread may read it while another changes it. A change swaps in a new dict, so a loop that has begun goes on over
    the models as they were. A request holds on to its own model, and so finishes even if that is removed meanwhile.
    """

    def __init__(self, *models: "ServedModel") -> None:
        self._entries: dict[str, ModelEntry] = {}
        self._lock = threading.Lock()
        for model in models:
            self.add(model)

    def add(self, model: "ServedModel") -> None:
        name = model.info.name
        with self._lock:
            if name in self._entries:
                raise SettingsError(f"A model is served as {name!r} already. Tell them apart with NAME=MODEL.")
            self._entries = {**self._entries, name: ModelEntry(name, model.info.task, model)}

    def remove(self, name: str) -> None:
        """Hides a model from new requests. It does not unload the model."""
        with self._lock:
            self._entries = {other: entry for other, entry in self._entries.items() if other != name}

    def replace(self, entries: Iterable[ModelEntry]) -> None:
        """Serves these from now on, and no others. Of two with one name, the first counts."""
        by_name: dict[str, ModelEntry] = {}
        for entry in entries:
            by_name.setdefault(entry.name, entry)
        with self._lock:
            self._entries = by_name

    def entries(self) -> list[ModelEntry]:
        return list(self._entries.values())

    def listed(self) -> list[ModelEntry]:
        return [entry for entry in self._entries.values() if entry.is_listed]

    def named(self, name: str) -> ModelEntry | None:
        """Finds the entry that has exactly this name or alias."""
        entries = self._entries
        return entries.get(name) or next((entry for entry in entries.values() if name in entry.aliases), None)

    def find(self, name: str) -> ModelEntry | None:
        """Prefers an exact name or alias, and otherwise takes the first entry with a pattern that fits."""
        patterns = ((entry, alias) for entry in self._entries.values() for alias in entry.aliases if "*" in alias)
        return self.named(name) or next((entry for entry, alias in patterns if _fits(name, alias)), None)

    def __getitem__(self, name: str) -> "ServedModel":
        return self._loaded()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded())

    def __len__(self) -> int:
        return len(self._loaded())

    def items(self) -> ItemsView[str, "ServedModel"]:
        """Gives the names and models as they are now."""
        return self._loaded().items()

    def values(self) -> ValuesView["ServedModel"]:
        """Gives a view that follows later changes, which is how telemetry watches the registry."""
        return _CurrentModels(self)

    def _loaded(self) -> dict[str, "ServedModel"]:
        return {entry.name: model for entry in self.listed() if (model := entry.model)}


class _CurrentModels(ValuesView["ServedModel"]):
    """The standard view looks each name up anew, and would fail if a model were removed in the middle of a loop."""

    _mapping: ModelRegistry

    def __iter__(self) -> Iterator["ServedModel"]:
        return (model for _, model in self._mapping.items())


def _fits(name: str, pattern: str) -> bool:
    """Only * is special, since clients send names such as `sonnet[1m]`."""
    return fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))
