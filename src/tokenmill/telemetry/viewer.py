"""Says how much of the telemetry one client may see."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Viewer:
    """The default sees everything, as an admin does."""

    key_name: str | None = None  # Only this key's usage is shown.
    sees_others_requests: bool = True  # The figures about requests may cover other keys' too.
    models: tuple[str, ...] | None = None  # Only these are shown.

    def sees_model(self, name: str | None) -> bool:
        return self.models is None or name in self.models


ADMIN = Viewer()
