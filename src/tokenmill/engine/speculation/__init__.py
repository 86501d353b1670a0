"""Guesses the next few tokens, so that one step can check them all. Internal.

A guess never changes an answer: every token is still sampled from the model's own logits, with its position's random
number, and a guess only decides whether the logits after it are of any use.
"""

from tokenmill.engine.speculation.costs import ExpertLoad
from tokenmill.engine.speculation.draft_model import DraftModel
from tokenmill.engine.speculation.mtp import MtpDrafter
from tokenmill.engine.speculation.speculator import Speculator

__all__ = ["DraftModel", "ExpertLoad", "MtpDrafter", "Speculator"]
