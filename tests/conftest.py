import os

# Before NumPy and PyTorch load. Their idle threads spin, which makes the oracles many times slower on a busy machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from support.interpreted import INTERPRETED_SAMPLE, is_interpreted
from support.models import write_tiny_llama

# Triton reads this once, as it is imported, which transformers may cause.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")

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


@pytest.fixture
def steady_pace(monkeypatch):
    """Who runs beside whom, and so who is preempted, otherwise depends on how fast the machine is."""
    monkeypatch.setattr("tokenmill.scheduler.PrefillPacer.budget", lambda *_: 128)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The interpreter needs minutes for the shared suites, so there all but a sample of their cases are slow."""
    for item in items:
        if is_interpreted(item) and not item.name.startswith(INTERPRETED_SAMPLE):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _draw_only_where_it_is_tested(request, monkeypatch):
    """The other shared suites read only logits, and drawing a token for every row would be most of their time."""
    if is_interpreted(request.node) and "sampling" not in request.node.path.name:
        monkeypatch.setattr("tokenmill.backends.cuda.sampler.draw", lambda *arguments: None)
