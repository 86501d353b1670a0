"""Shows where the time and the memory went, through request records, their history, figures and a diagnosis.

This package is internal.
"""

from tokenmill.telemetry.service import Telemetry

__all__ = ["Telemetry"]
