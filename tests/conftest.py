import os

# Before NumPy and PyTorch load. Their idle threads spin, which makes the oracles many times slower on a busy machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from functools import cache

import pytest
from hypothesis import settings

from support.models import write_tiny_llama

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    """Gives the folder of one of `support.families.CASES`, and transformers' result for it."""
    from support import families

    @cache
    def built(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, families.build(name, folder)

    return built
