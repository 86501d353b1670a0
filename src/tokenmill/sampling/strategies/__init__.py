"""Inferflow's nine decoding strategies. They see only the few highest logits, never the vocabulary. Internal."""

from tokenmill.sampling.strategies.sampler import StrategySampler

__all__ = ["StrategySampler"]
