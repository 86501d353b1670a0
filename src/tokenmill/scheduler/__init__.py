"""Decides which tokens each step computes. It knows only integers. Internal."""

from tokenmill.scheduler.pacing import PrefillPacer
from tokenmill.scheduler.scheduler import Chunk, Scheduler, Step
from tokenmill.scheduler.sequence import Sequence

__all__ = ["Chunk", "PrefillPacer", "Scheduler", "Sequence", "Step"]
