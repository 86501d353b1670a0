"""Reads Inferflow's ini files into `Settings`. This package is internal."""

from tokenmill.config.inferflow.engine import EngineIni
from tokenmill.config.inferflow.programs import (
    InferenceIni,
    PerplexityIni,
    load_inference_ini,
    load_perplexity_ini,
    load_service_ini,
)

__all__ = [
    "EngineIni",
    "InferenceIni",
    "PerplexityIni",
    "load_inference_ini",
    "load_perplexity_ini",
    "load_service_ini",
]
