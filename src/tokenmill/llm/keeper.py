"""Decides which models are loaded: one is loaded when it is asked for, and unloaded when it is idle or in the way."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

from tokenmill.config.devices import Device
from tokenmill.config.settings import ModelSettings
from tokenmill.errors import ModelError, OutOfMemoryError, TokenmillError
from tokenmill.llm.loader import Loader, Resident
from tokenmill.llm.registry import ModelEntry
from tokenmill.llm.served import ServedModel
from tokenmill.llm.summary import ModelSummary
from tokenmill.runner import budget
from tokenmill.runner.blueprint import Blueprint
from tokenmill.runner.drafts import draft_blueprint
from tokenmill.runner.freeing import return_memory
from tokenmill.runner.preflight import fetch_weights, preview
from tokenmill.types.observation import Task
from tokenmill.types.timeline import now

_log = logging.getLogger("tokenmill.engine")

# The engine reads none of these settings, so they change without a new load.
LIGHT_SETTINGS = (
    "aliases",
    "load",
    "idle_unload_s",
    "sampling",
    "strategy",
    "ignore_generation_config",
    "allow_logits",
)
# Idle models give way until a newcomer's KV cache can hold this much, so that it is not left with a useless one.
_DECENT_TOKENS = 8192


class ManagedEntry(ModelEntry):
    """One model's place on the server, whether or not it is loaded. The keeper's lock guards its state."""

    def __init__(
        self, keeper: "Keeper", name: str, task: Task, settings: ModelSettings, devices: Sequence[str]
    ) -> None:
        super().__init__(name, task, None, settings.aliases)
        self.settings = settings
        self.devices = devices  # The model goes onto the first of these that can take it.
        self.published_sampling: Mapping[str, float] = {}  # The model's own files suggest this.
        self.resident: Resident | None = None
        self.loading: Future[ServedModel] | None = None
        self.num_holders = 0
        self.last_used = 0.0
        self.is_retired = False  # It is served no more, and is unloaded once its last request has ended.
        self.is_from_startup = False
        self._keeper = keeper
        self._summary: ModelSummary | None = None

    @property
    def summary(self) -> ModelSummary:
        """Raises LookupError for one of the store's encoders, which is not looked at before its first use."""
        if self._summary is None:
            raise LookupError(self.name)
        return self._summary

    @property
    def request_timeout_s(self) -> float | None:
        return self.settings.request_timeout_s

    def hold(self) -> Future[ServedModel] | None:
        return self._keeper.hold(self)

    def release(self) -> None:
        self._keeper.release(self)

    def describe(self, summary: ModelSummary) -> None:
        self._summary, self.task = summary, summary.info.task

    def apply(self, settings: ModelSettings) -> None:
        """Takes up settings that differ from the present ones only in LIGHT_SETTINGS."""
        self.settings, self.aliases = settings, settings.aliases
        if not self.is_listed:
            return
        info = replace(
            self.summary.info, sampling_defaults={} if settings.overrules_sampling else self.published_sampling
        )
        self._summary = replace(self.summary, info=info, sampling=settings.sampling)
        if model := self.model:
            model.info = info
            model.settings = replace(model.settings, **{name: getattr(settings, name) for name in LIGHT_SETTINGS})

    @property
    def is_idle(self) -> bool:
        return self.resident is not None and not self.num_holders

    @property
    def may_give_way(self) -> bool:
        return self.is_retired or self.settings.may_be_unloaded

    @property
    def unload_time(self) -> float:
        if not self.is_idle:
            return math.inf
        return -math.inf if self.is_retired else self.last_used + (self.settings.idle_unload_s or math.inf)


class Keeper:
    """Any thread may call it. Each load has a thread of its own, so that one model's download delays no other."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._turn = threading.Lock()  # Free memory is measured, taken and given back only with this held.
        self._state = threading.Condition()  # This is never held for long, so the event loop may take it.
        self._loaded: list[ManagedEntry] = []
        self._is_closed = False
        self._janitor = threading.Thread(target=self._unload_when_due, name="tokenmill-unload", daemon=True)
        self._janitor.start()

    def hold(self, entry: ManagedEntry) -> Future[ServedModel] | None:
        with self._state:
            if entry.is_retired:
                return None
            entry.num_holders += 1
            if entry.model:
                return ModelEntry.hold(entry)
            if not entry.loading:
                entry.loading = Future()
                entry.loading.set_running_or_notify_cancel()  # One request's leaving must not cancel it for all.
                threading.Thread(
                    target=self._load_for_holders, args=[entry], name="tokenmill-load", daemon=True
                ).start()
            return entry.loading

    def release(self, entry: ManagedEntry) -> None:
        with self._state:
            entry.num_holders -= 1
            entry.last_used = now()
            if entry.unload_time < math.inf:
                self._state.notify()

    def load_at_startup(
        self, entries: Sequence[ManagedEntry], previews: Sequence[Blueprint], wait_for_quiet: Callable[[], None]
    ) -> None:
        """Loads them together, so that they share the memory evenly."""
        with self._turn:
            for entry, resident in zip(
                entries, self._loader.load(fetch_weights(previews), wait_for_quiet), strict=True
            ):
                entry.is_from_startup = True
                self._settle(entry, resident)

    def load(self, entries: Sequence[ManagedEntry], previews: Sequence[Blueprint]) -> list[ServedModel]:
        """Loads all of them or none. Idle models give way, but only if that makes enough room."""
        blueprints = fetch_weights(previews, self._reclaimable())
        with self._turn:
            self._make_room([*blueprints, *filter(None, map(draft_blueprint, blueprints))])
            residents = self._loader.load(blueprints)
            for entry, resident in zip(entries, residents, strict=True):
                self._settle(entry, resident)
                _log.info(
                    "Loaded %s in %.1f s.", entry.name, resident.model.info.load_s + resident.model.info.warm_up_s
                )
        return [resident.model for resident in residents]

    def change(self, settings: Mapping[ManagedEntry, ModelSettings], retired: Iterable[ManagedEntry]) -> None:
        with self._state:
            for entry, each in settings.items():
                entry.apply(each)
            for entry in retired:
                entry.is_retired = True
            self._state.notify()

    def close(self) -> None:
        with self._state:
            self._is_closed = True
            for entry in self._loaded:
                entry.resident = None
            self._loaded = []
            self._state.notify()

    def _load_for_holders(self, entry: ManagedEntry) -> None:
        loading = entry.loading
        assert loading is not None
        try:
            loading.set_result(self._load_where_it_fits(entry))
            return
        except TokenmillError as error:
            _log.warning("%s could not be loaded. %s", entry.name, error)
            # A new error has no traceback, whose frames would keep half a model in memory.
            failure = type(error)(str(error))
        except Exception:
            _log.exception("%s could not be loaded.", entry.name)
            failure = ModelError("Loading failed; the log says why.")
        with self._state:
            entry.loading = None
        loading.set_exception(failure)
        if not isinstance(failure, OutOfMemoryError):
            return_memory()

    def _load_where_it_fits(self, entry: ManagedEntry) -> ServedModel:
        *preferred, last = entry.devices
        for devices in preferred:
            with suppress(ModelError):
                return self.load([entry], [preview(entry.settings, devices)])[0]
        return self.load([entry], [preview(entry.settings, last)])[0]

    def _settle(self, entry: ManagedEntry, resident: Resident) -> None:
        summary = ModelSummary.of(resident.model)
        with self._state:
            entry.resident, entry.model, entry.loading, entry.last_used = resident, resident.model, None, now()
            entry.describe(summary)
            entry.apply(entry.settings)  # A reload may have changed them during the load.
            self._loaded.append(entry)
            self._state.notify()

    def _make_room(self, blueprints: Sequence[Blueprint]) -> None:
        cap = budget.gpu_cap(blueprints)
        if self._loader.shortfall(budget.least_bytes(blueprints), cap) - self._reclaimable():
            return  # The load will refuse, and say what would fit.
        tokens = [each.settings.kv_cache_tokens or min(each.request_tokens, _DECENT_TOKENS) for each in blueprints]
        # A pool that the user did not size takes only three quarters of what is spare.
        tokens = [
            n if each.settings.kv_cache_tokens else n * 4 // 3 for each, n in zip(blueprints, tokens, strict=True)
        ]
        needed = budget.taken_bytes(blueprints, tokens)
        while short := self._loader.shortfall(needed, cap):
            if not self._unload_first(
                lambda entry: entry.may_give_way and bool(entry.resident and entry.resident.taken & short),
                "to make room",
            ):
                return

    def _reclaimable(self) -> Counter[Device]:
        with self._state:
            idle = [entry.resident for entry in self._loaded if entry.is_idle and entry.may_give_way]
        return sum((each.taken for each in idle if each), Counter[Device]())

    def _unload_first(self, qualifies: Callable[[ManagedEntry], bool], reason: str) -> bool:
        """Unloads the idle model that qualifies and was used longest ago, if there is one. The caller has the turn."""
        with self._state:
            candidates = [entry for entry in self._loaded if entry.is_idle and qualifies(entry)]
            if not candidates:
                return False
            entry = min(candidates, key=lambda each: (not each.is_retired, each.last_used))
            resident, is_from_startup = entry.resident, entry.is_from_startup
            entry.resident, entry.model, entry.is_from_startup = None, None, False
            self._loaded.remove(entry)
        assert resident is not None
        self._loader.unload(resident, is_from_startup=is_from_startup)
        _log.info("Unloaded %s %s.", entry.name, "as it was before the reload" if entry.is_retired else reason)
        return True

    def _unload_when_due(self) -> None:
        while self._wait_until_due():
            try:
                with self._turn:
                    self._unload_first(lambda entry: entry.unload_time <= now(), "because it was idle")
            except Exception:
                _log.exception("A model could not be unloaded.")

    def _wait_until_due(self) -> bool:
        """Gives False once the keeper is closed."""
        with self._state:
            while not self._is_closed:
                wait_s = min((entry.unload_time for entry in self._loaded), default=math.inf) - now()
                if wait_s <= 0:
                    return True
                self._state.wait(wait_s if wait_s < math.inf else None)
        return False
