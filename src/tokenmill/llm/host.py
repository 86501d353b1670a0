"""Several models on one engine, and the changes to that set."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from tokenmill.checkpoint.sampling_defaults import read_sampling_defaults
from tokenmill.config.devices import REFERENCE
from tokenmill.config.settings import ModelSettings, Settings, store_model_name
from tokenmill.errors import ModelError, OutOfMemoryError, SettingsError, TokenmillError
from tokenmill.llm.keeper import LIGHT_SETTINGS, Keeper, ManagedEntry
from tokenmill.llm.loader import Loader, unloaded_model
from tokenmill.llm.registry import ModelRegistry
from tokenmill.llm.served import ServedModel
from tokenmill.llm.summary import ModelSummary
from tokenmill.runner.blueprint import Blueprint
from tokenmill.runner.devices import choose_devices, gpus_among
from tokenmill.runner.preflight import check_models, preview
from tokenmill.types.observation import Task


class ModelHost:
    def __init__(self, settings: Settings, wait_for_quiet: Callable[[], None] = lambda: None) -> None:
        """`wait_for_quiet` returns once the caller's own start-up work, which would spoil a measurement, is done."""
        for model in settings.models:  # A missing GPU is refused before any download.
            gpus_among(choose_devices(model.devices or settings.devices))
        blueprints = [preview(model, settings.devices) for model in settings.models]
        for name, count in Counter(blueprint.name for blueprint in blueprints).items():
            if count > 1:
                raise SettingsError(f"{count} models would be served as {name!r}. Tell them apart with NAME=MODEL.")
        self._devices = settings.devices
        self._first_device = (blueprints[0].groups if blueprints else choose_devices(settings.devices))[0][0]
        self._gpu_cap_gib = settings.models[0].device_memory_gib if blueprints else None
        self._loader = Loader(settings.threads)
        self._keeper = Keeper(self._loader)
        self.models = ModelRegistry()
        encoders: dict[Task, str | None] = {"embed": settings.retrieval.embedder, "rerank": settings.retrieval.reranker}
        self._store_entries = {
            source: self._unlisted_entry(ModelSettings(source=source), task)
            for task, source in encoders.items()
            if source
        }
        try:
            entries = [self._listed_entry(*each) for each in zip(settings.models, blueprints, strict=True)]
            first = {
                entry: each for entry, each in zip(entries, blueprints, strict=True) if _loads_at_start(entry.settings)
            }
            self._keeper.load_at_startup([*first], [*first.values()], wait_for_quiet)
            self.models.replace([*entries, *self._store_entries.values()])
        except BaseException:
            self.close()
            raise

    def add(self, settings: ModelSettings) -> ServedModel:
        """Loads one more model onto the running engine for good, for the caller's own use: `models` does not list it.

        Unless it names its devices, it goes whole onto the first model's first device or, failing that, the CPU.
        """
        is_plain = settings == ModelSettings(source=settings.source)
        shared = self._store_entries.get(settings.source) if is_plain else None  # The routes use the store's own copy.
        entry = shared or self._unlisted_entry(settings, "generate")
        loading = entry.hold()
        assert loading is not None
        try:
            return loading.result()
        except BaseException:
            entry.release()
            raise

    def change(self, models: Sequence[ModelSettings]) -> None:
        """Serves these models from now on, or raises ModelError and serves the present ones. Each must have a name.

        A new version is loaded beside the old one, which is unloaded when its last request has ended. One thread at a
        time may call this.
        """
        present = {entry.name: entry for entry in self.models.listed() if isinstance(entry, ManagedEntry)}
        entries: dict[ManagedEntry, ModelSettings] = {}
        at_start: dict[ManagedEntry, Blueprint] = {}
        in_use: dict[ManagedEntry, Blueprint] = {}
        for model in models:
            if (old := present.get(model.name or "")) and _can_keep(old, model):
                entries[old] = model
                continue
            with _naming(model):
                blueprint = preview(model, self._devices)
                entries[entry := self._listed_entry(model, blueprint)] = model
            if _loads_at_start(model):
                at_start[entry] = blueprint
            elif old and old.model:
                in_use[entry] = blueprint
        self._load_all(at_start, in_use)
        # The old entries retire only once the registry has the new ones, so a request always finds one of the two.
        self.models.replace([*entries, *self._store_entries.values()])
        self._keeper.change(entries, retired=[entry for entry in present.values() if entry not in entries])

    def health(self) -> str | None:
        """Gives None when all is well, and otherwise says what is wrong."""
        return self._loader.health()

    @property
    def has_failed(self) -> bool:
        """The engine or its workers are dead and will not recover, as opposed to stalled."""
        return self._loader.has_failed

    def close(self) -> None:
        """Aborts the requests that are left."""
        self._keeper.close()
        self._loader.close()
        self.models.replace(self.models.listed())

    def _load_all(self, at_start: dict[ManagedEntry, Blueprint], in_use: dict[ManagedEntry, Blueprint]) -> None:
        """A model on demand that is in use is loaded too, to prove its new version, unless there is no room for two."""
        try:
            if at_start:
                with _naming(*(entry.settings for entry in at_start)):
                    self._keeper.load([*at_start], [*at_start.values()])
            for entry, blueprint in in_use.items():
                with _naming(entry.settings), suppress(OutOfMemoryError):
                    self._keeper.load([entry], [blueprint])
        except BaseException:
            self._keeper.change({}, retired=[*at_start, *in_use])
            raise

    def _listed_entry(self, settings: ModelSettings, blueprint: Blueprint) -> ManagedEntry:
        entry = ManagedEntry(self._keeper, blueprint.name, blueprint.task, settings, [self._devices])
        entry.published_sampling = read_sampling_defaults(blueprint.checkpoint)
        if not _loads_at_start(settings):  # What can be refused without its weights is refused now.
            if blueprint.checkpoint.missing_weights:
                raise ModelError(blueprint.checkpoint.missing_weights)
            check_models([blueprint])
            entry.describe(ModelSummary.of(unloaded_model(blueprint)))
        return entry

    def _unlisted_entry(self, settings: ModelSettings, task: Task) -> ManagedEntry:
        devices = ["reference" if self._first_device == REFERENCE else "cpu"]
        if self._first_device.is_gpu and not settings.devices:
            settings = replace(settings, device_memory_gib=self._gpu_cap_gib)
            devices.insert(0, str(self._first_device))
        settings = replace(settings, load="on_demand", aliases=(settings.source,))
        entry = ManagedEntry(self._keeper, store_model_name(settings.source), task, settings, devices)
        entry.is_listed = False
        return entry


def _loads_at_start(settings: ModelSettings) -> bool:
    return settings.load == "at_start"


def _can_keep(entry: ManagedEntry, wanted: ModelSettings) -> bool:
    if wanted == entry.settings:
        return True
    is_light = replace(entry.settings, **{name: getattr(wanted, name) for name in LIGHT_SETTINGS}) == wanted
    return is_light and (entry.model is not None or not _loads_at_start(wanted))


@contextmanager
def _naming(*models: ModelSettings) -> Iterator[None]:
    try:
        yield
    except TokenmillError as error:
        raise ModelError(f"{', '.join(f'models.{model.name}' for model in models)}: {error}") from None
