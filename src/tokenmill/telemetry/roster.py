"""Lists the models that telemetry watches, which are those of this process or those that replicas report."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tokenmill.telemetry.uplink import Dispatch
from tokenmill.types.observation import EngineSnapshot, ModelInfo, ObservedModel
from tokenmill.types.timeline import now

SILENCE_S = 10.0  # A replica reports every second, so one that is silent for this long is taken to be gone.
# The last counts of a replica that is gone stay on /metrics for this long, so that a slow scraper sees them.
KEPT_S = 900.0


@dataclass(frozen=True)
class _ReportedModel:
    info: ModelInfo
    state: EngineSnapshot

    def snapshot(self) -> EngineSnapshot:
        return self.state

    def emptied(self) -> "_ReportedModel":
        """Returns the model as it looks once its replica is gone: its counters stay, and its gauges drop to zero."""
        memory = dict.fromkeys(self.state.memory_bytes, 0)
        state = replace(
            self.state,
            running=0,
            waiting=0,
            swapped=0,
            kv_usage=0.0,
            swap_usage=0.0,
            memory_bytes=memory,
            cache_bytes={},
        )
        return _ReportedModel(self.info, state)


@dataclass
class _Replica:
    models: Sequence[_ReportedModel]
    heard_s: float
    has_left: bool = False

    @property
    def is_live(self) -> bool:
        return not self.has_left and now() - self.heard_s < SILENCE_S


class Roster:
    """Remembers each replica's latest report and when it came. Any thread may call it."""

    def __init__(self, local_models: Collection[ObservedModel]) -> None:
        self._local_models = local_models
        self._replicas: dict[str, _Replica] = {}
        self._lock = threading.Lock()

    def hear(self, dispatch: Dispatch) -> None:
        with self._lock:
            self._replicas[dispatch.replica] = _Replica([_ReportedModel(*model) for model in dispatch.models], now())

    def mark_left(self, name: str) -> None:
        with self._lock:
            if name in self._replicas:
                self._replicas[name].has_left = True

    def expire(self) -> list[str]:
        """Drops the replicas that have been silent for longer than `KEPT_S`, and returns their names."""
        with self._lock:
            expired = [name for name, replica in self._replicas.items() if now() - replica.heard_s > KEPT_S]
            for name in expired:
                del self._replicas[name]
        return expired

    def live(self) -> list[ObservedModel]:
        with self._lock:
            reported = [model for replica in self._replicas.values() if replica.is_live for model in replica.models]
        return [*self._local_models, *reported]

    def recent(self) -> list[ObservedModel]:
        """Returns the live models, and also those of replicas that left lately, with their last counters."""
        with self._lock:
            reported = [
                model if replica.is_live else model.emptied()
                for replica in self._replicas.values()
                for model in replica.models
            ]
        return [*self._local_models, *reported]
