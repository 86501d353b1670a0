import pytest

from support.predictions import write_config


@pytest.fixture(scope="session")
def config_only(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("models") / "shape")


@pytest.fixture
def no_overheads(monkeypatch):
    for name in ("replica.STEP_OVERHEAD_S", "replica.TOKEN_OVERHEAD_S", "server.REQUEST_OVERHEAD_S"):
        monkeypatch.setattr(f"tokenmill.predict.{name}", 0.0)
