import pytest

from support.predictions import write_config


@pytest.fixture(scope="session")
def config_only(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("models") / "shape")


@pytest.fixture
def no_overheads(monkeypatch):
    for name in ("STEP_OVERHEAD_S", "TOKEN_OVERHEAD_S", "REQUEST_OVERHEAD_S"):
        monkeypatch.setattr(f"tokenmill.predict.replica.{name}", 0.0)
    monkeypatch.setattr("tokenmill.predict.server.REQUEST_OVERHEAD_S", 0.0)
