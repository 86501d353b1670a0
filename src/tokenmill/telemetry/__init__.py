"""Where the time and the memory went: request records, their history, figures and a diagnosis. Internal."""

from tokenmill.telemetry.service import Telemetry

__all__ = ["Telemetry"]
