"""Decides which tokens each step computes and where their keys and values live. It knows only integers. Internal."""

from tokenmill.scheduler.pacing import PrefillPacer
from tokenmill.scheduler.scheduler import Scheduler, Step
from tokenmill.scheduler.sequence import Sequence

__all__ = ["PrefillPacer", "Scheduler", "Sequence", "Step"]
